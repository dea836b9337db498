"""Says, no later than at the first checkpoint, in what a resumed run could differ."""

from typing import TYPE_CHECKING, Dict

from din_parallel.checkpoints.recorder import Recorder
from din_parallel.errors import docs_page, say

if TYPE_CHECKING:
    from din_parallel.checkpoints.kinds import Kind

# A journal that grows more slowly lasts for hundreds of thousands of steps.
_MANY_BYTES_A_STEP = 4 << 10
_STEPS_TO_JUDGE = 10


class Caveats:
    def __init__(self, is_chief: bool) -> None:
        self._is_chief = is_chief
        # By topic. Those that have been said are empty.
        self._notes: Dict[str, str] = {}

    def of_call(self, kind: "Kind") -> None:
        if not kind.is_ordered and "order" not in self._notes:
            self._notes["order"] = (
                f"'{kind.reads.nodes[0].name}' reads from a queue or a parallel map, whose order "
                "or random draws may vary on one device too. A resumed run takes as many batches "
                "from it, which are the same only as far as those of two plain runs would be."
            )
        if kind.advance.lost and "lost" not in self._notes:
            self._notes["lost"] = (
                f"'{kind.advance.lost[0]}' has state of its own, and is tied to the model in a way "
                "that a replay cannot repeat. In a resumed run it starts from the beginning, so "
                "the result may differ from an unbroken run's."
            )

    def at_checkpoint(self, has_loaders: bool, recorder: Recorder, steps: int) -> None:
        if has_loaders and "order" not in self._notes:
            self._notes.setdefault(
                "loaders",
                "the script has threads or processes of its own. If they make its batches in no "
                "fixed order, a resumed run takes the same steps with other batches.",
            )
        rate = sum(recorder.sizes.values()) / max(1, steps)
        if steps >= _STEPS_TO_JUDGE and rate > _MANY_BYTES_A_STEP and not recorder.is_broken:
            last = steps + int((recorder.limit - recorder.size) / rate)
            self._notes.setdefault(
                "size",
                f"the journal grows by {rate / 1024:.0f} KiB a step, most of it for "
                f"{recorder.sizes.most_common(1)[0][0]}. It will reach --journal-limit at about "
                f"step {max(steps, last)}, and a later fault would go back to that step.",
            )
        for topic, note in self._notes.items():
            if note and self._is_chief:
                say(f"note: {note} See {docs_page('resuming.md')}.")
            self._notes[topic] = ""
