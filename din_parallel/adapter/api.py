"""The adapter API's functions. Importing this does not import TensorFlow."""

import atexit
import os
import sys
from typing import Any, List, Optional, Sequence, TypeVar

import wrapt

from din_parallel.compat import marks, seam, tf1_names
from din_parallel.config import Options
from din_parallel.errors import EXIT_FAILED, Refusal, UsageError, say
from din_parallel.launch import joining
from din_parallel.launch.report_file import ReportFile
from din_parallel.modes.replicate import lifetime
from din_parallel.modes.replicate.crew import Crew

T = TypeVar("T")

_initialised: List[Optional[Crew]] = []


def init(report: Optional[str] = None) -> None:
    """Join the other ranks, and take this one's GPU or its share of the cores.

    Call it before any graph is built. A process that was started alone is a job of one rank.
    `report` names a file for the closing summary, as `din-parallel run --report` does.
    """
    if _initialised:
        return
    if lifetime.current:
        lifetime.current[0].shards_input = False
    elif not joining.has_joined():
        _begin(report)
    # In split mode the script is the only one, so it acts as a job of one rank.
    _initialised.append(lifetime.current[0] if lifetime.current else None)


def rank() -> int:
    crew = active_crew()
    return crew.rank if crew else 0


def size() -> int:
    crew = active_crew()
    return crew.size if crew else 1


def is_chief() -> bool:
    """Whether this is the rank that should write files."""
    return rank() == 0


def DistributedOptimizer(
    optimizer: T,
    *,
    lr_scale: Optional[str] = None,
    warmup_steps: Optional[int] = None,
    compression: Optional[str] = None,
    accumulate: Optional[int] = None,
) -> T:
    """Have an optimizer apply the gradients of the whole job, and return it.

        optimizer = dp.DistributedOptimizer(tf.train.AdamOptimizer(), accumulate=4)

    They are reduced once, where `tf.gradients` returns them, and so before any clipping. The
    options are those of `din-parallel run --mode replicate`, and take their place.
    """
    wishes = zip(Options._fields, (lr_scale, warmup_steps, compression, accumulate))
    given: Any = {name: value for name, value in wishes if value is not None}
    options = Options(**given).checked()
    if isinstance(optimizer, type) or not hasattr(optimizer, "apply_gradients"):
        raise TypeError(f"DistributedOptimizer takes an optimizer, not {optimizer!r}.")
    crew = active_crew()
    if crew:
        crew.options._replace(**given).checked()
        marks.claim(optimizer, given)
    elif options.changes_rate or options.accumulate > 1:
        raise UsageError("this optimizer's options need `din-parallel run --mode replicate`.")
    return optimizer


def broadcast_variables(session: Any, variables: Optional[Sequence[Any]] = None) -> None:
    """Give all ranks rank 0's variables, by default the global ones. Every rank must call it."""
    ranks = size()
    stand_in: Any = seam.stand_in_of(session)
    if stand_in is None:
        raise UsageError("broadcast_variables takes a tf.Session that was opened after init().")
    if ranks > 1:
        chosen = session.graph.get_collection("variables") if variables is None else variables
        stand_in.broadcast([variable.op.name for variable in chosen])


def latest_checkpoint(directory: Any) -> Optional[str]:
    """`tf.train.latest_checkpoint`, as rank 0 finds it."""
    import tensorflow.compat.v1 as tf

    crew = active_crew()

    def find() -> Optional[str]:
        return tf.train.latest_checkpoint(os.fspath(directory))

    return crew.on_chief("a search for a checkpoint", find, find) if crew else find()


def active_crew() -> Optional[Crew]:
    if not _initialised:
        raise UsageError("call din_parallel.init() first, before the script builds its graph.")
    return _initialised[0]


def _begin(report: Optional[str]) -> None:
    if "tensorflow" not in sys.modules:
        tf1_names.install()
    world, tuning = joining.join_from_script()
    wrapt.register_post_import_hook(tuning.prepare_tensorflow, "tensorflow")
    crew = Crew(world, tuning, Options(), automatic=False)
    report_file = ReportFile(report, sys.argv[0]) if report and not world.rank else None
    if len(set(crew.meet("its start", hash("din-parallel")))) > 1:
        crew.warn_once(
            "Python orders sets of strings differently on each rank, so a vocabulary that is "
            "built from one would differ. Set PYTHONHASHSEED=0 for the launcher."
        )
    lifetime.begin(crew)
    process, failures, show = os.getpid(), [], sys.excepthook

    def note_failure(kind: Any, error: BaseException, trace: Any) -> None:
        if not isinstance(error, Refusal):
            failures.append(error)
            show(kind, error, trace)

    def finish() -> None:
        if os.getpid() != process:
            joining.skip_destructors()
            return
        status = EXIT_FAILED if failures or crew.refusal else 0
        own = lifetime.Ending(status, refusal=None if failures else crew.refusal)
        endings = lifetime.end(crew, own)
        if world.rank == 0 or not endings:
            status = lifetime.conclude(endings or [own], shows_failures=False)
        if world.rank == 0 and world.size > 1:
            say(crew.report.summary())
        if report_file:
            report_file.write(crew.report.to_json())
        if not endings:
            joining.exit_at_once(status or EXIT_FAILED)
        world.leave()
        if status:
            # Were another rank's status the first to arrive, the launcher would report that.
            joining.exit_at_once(0 if world.rank else status)

    sys.excepthook = note_failure
    atexit.register(finish)
