"""The process in which AWS's training toolkit runs. No other file imports that toolkit."""

import json
import os
import shlex
import signal
import sys
import time
import traceback
from types import SimpleNamespace
from typing import Any, Dict, List

from sagemaker_training import entry_point, environment, errors, files, mpi, params, trainer

from din_parallel import processes
from din_parallel.errors import EXIT_FAILED, ToolkitError, UsageError, say
from din_parallel.files import write_atomically
from din_parallel.native import build
from din_parallel.sagemaker import places, plan, rank
from din_parallel.sagemaker.layout import Cluster, Layout

# `trainer.train` makes every failure's status 1.
_statuses: List[int] = []


def main() -> int:
    signal.signal(signal.SIGTERM, _end_with_mpirun)
    os.environ[params.FRAMEWORK_TRAINING_MODULE_ENV] = f"{__name__}:{train.__name__}"
    try:
        trainer.train()
    except SystemExit:
        return _statuses[0] if _statuses else EXIT_FAILED
    return EXIT_FAILED


def train() -> None:
    """What AWS's trainer calls, as it would a framework's container."""
    layout = Layout.from_environment()
    try:
        _prepare(layout).run()
    except errors.ExecuteUserScriptError as error:
        status = processes.shell_status(int(error.return_code))
        _statuses.append(status or EXIT_FAILED)
        raise errors.ClientError(f"mpirun ended with status {status}.") from None
    except ToolkitError as error:
        _statuses.append(error.status)
        write_atomically(layout.cause, str(error))
        raise errors.ClientError(str(error)) from None
    except Exception as error:
        cause = f"cannot start the job: {type(error).__name__}: {error}\n{traceback.format_exc()}"
        write_atomically(layout.cause, cause)
        raise
    _statuses.append(0)


def _prepare(layout: Layout) -> Any:
    cluster, facts = Cluster.read(layout), environment.Environment()
    job = plan.read(layout, len(cluster.hosts))
    _fetch_source(job.script, facts.module_dir, layout)
    for channel in job.sharded_channels:
        if not any(names for _, _, names in os.walk(channel)):
            raise UsageError(
                f"{cluster.host} got no file of the channel {channel.name}, which is "
                "ShardedByS3Key. Use more files than hosts, or make it FullyReplicated."
            )
    places.link(job.links, layout)
    variables: Dict[str, str] = facts.to_env_vars()
    environment.write_env_vars(variables)
    words = job.run_words(layout)
    # With a setup.py in the source, the runner takes its entry point for a module's name.
    program = rank.__name__ if (layout.code / "setup.py").exists() else rank.__file__
    slots = job.slots or facts.num_gpus or 1
    shared = (program, [rank.encode(layout, words)], variables, slots, cluster.hosts[0])
    if not cluster.leads:
        write_atomically(layout.host_environment, json.dumps(dict(os.environ)))
        return mpi.WorkerRunner(*shared, cluster.host)
    say(f"every rank runs: din-parallel run {' '.join(map(shlex.quote, words))}")
    # The runner would sleep 30 s for the other hosts to notice the end. Our supervisor tells them.
    mpi.time = SimpleNamespace(sleep=lambda seconds: time.sleep(0 if seconds >= 30 else seconds))
    return (mpi.MasterRunner if len(cluster.hosts) > 1 else _LoneRunner)(
        *shared,
        cluster.hosts,
        facts.additional_framework_parameters.get(params.MPI_CUSTOM_OPTIONS) or "",
        facts.network_interface_name,
        num_processes=job.ranks,
        instance_type=facts.current_instance_type,
    )


def _fetch_source(script: str, source: str, layout: Layout) -> None:
    files.download_and_extract(source, str(layout.code))
    if not (layout.code / script).is_file():
        raise UsageError(f"the script {script} is not in the job's source, {source}.")
    if not layout.is_rehearsal:
        entry_point.install("script.py", str(layout.code))  # The name only tells the language.
        return
    sys.path.insert(0, str(layout.code))
    for name in ("requirements.txt", "setup.py"):
        if (layout.code / name).exists():
            say(f"SageMaker would install the source's {name}. A rehearsal installs nothing.")


class _LoneRunner(mpi.MasterRunner):
    def _setup(self) -> None:
        """A single host needs no SSH server, and no other port. The runner sets the ranks' own."""
        os.environ[build.PRELOAD] = build.preloading(build.LOOPBACK, os.environ)


def _end_with_mpirun(*_: Any) -> None:
    """Only the supervisor's death sends this signal."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.killpg(0, signal.SIGTERM)
