"""A queue file as a scheduler's array, in which task K runs the K-th job."""

from typing import List, NamedTuple, Optional

from din_parallel.deploy import pods, shell, slurm
from din_parallel.deploy.pods import Manifest, Needs
from din_parallel.deploy.submission import Submission

# For evictions. A job's own failures are retried as its queue file says.
_POD_RESTARTS = 5


class Array(NamedTuple):
    """`submission.job.script` is the queue file, and `slots` the most devices that a job needs."""

    submission: Submission
    jobs: int
    at_once: Optional[int]

    def words(self) -> List[str]:
        """The task's number goes after these."""
        path = self.submission.job.script
        return ["din-parallel", "queue", f"./{path}" if path.startswith("-") else path, "--task"]


def slurm_script(array: Array, gpus: bool, cpus_per_slot: Optional[int]) -> str:
    slots = array.submission.slots
    directives = {
        "array": f"0-{array.jobs - 1}" + (f"%{array.at_once}" if array.at_once else ""),
        "ntasks": 1,
        "cpus-per-task": slots * (cpus_per_slot or 1),
        "gres": f"gpu:{slots}" if gpus else None,
        "output": "%x-%A_%a.out",
    }
    header = slurm.header(array.submission.name, directives)
    return f'{header}exec {shell.join(array.words())} "$SLURM_ARRAY_TASK_ID"\n'


def indexed_job(array: Array, needs: Needs) -> Manifest:
    container = {
        "name": "job",
        "image": array.submission.required_image(),
        "command": [*pods.literal(array.words()), "$(TASK)"],
        "env": [*pods.environment(needs), pods.index_variable("TASK")],
    }
    return pods.indexed_job(
        array.submission.name,
        array.jobs,
        {**pods.GRACE_PERIOD, **pods.training_pod(container, needs)},
        parallelism=array.at_once or array.jobs,
        # Unlike `backoffLimit`, this lets the other jobs go on.
        backoffLimitPerIndex=_POD_RESTARTS,
    )
