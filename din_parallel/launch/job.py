"""What the user asked to run."""

import base64
import json
from typing import List, NamedTuple, Optional, Sequence

from din_parallel.modes.replicate.options import Options
from din_parallel.runtime.shares import AUTO


class Measure(NamedTuple):
    """What `bench` asks of a run."""

    steps: int
    # Into how many devices a host's cores are divided. Each rank keeps to one.
    devices: int
    # What `{out}` stands for.
    directory: str


class Safeguards(NamedTuple):
    """How a run meets faults."""

    # For how many seconds a rank may be frozen or unreachable. With 0, for ever.
    timeout: float = 300.0
    checkpoint_dir: Optional[str] = None
    checkpoint_every: float = 300.0
    max_restarts: int = 0
    failure_file: Optional[str] = None


class Job(NamedTuple):
    script: str
    arguments: List[str]
    unsplittable: str = "refuse"
    report: Optional[str] = None
    # For `verify` and `explain`, which stop the script once they have their answer.
    steps_to_verify: int = 0
    rtol: float = 1e-3
    explains: bool = False
    # Or "replicate", or "plain".
    mode: str = "split"
    # For replicate mode.
    options: Options = Options()
    measure: Optional[Measure] = None
    safeguards: Safeguards = Safeguards()
    # Directories of which each host has its own part.
    host_sharded: Sequence[str] = ()
    shares: str = AUTO

    def encode(self) -> str:
        """One word for a command line, since mpirun reads meaning into arguments such as `:`."""
        return base64.b64encode(json.dumps(self).encode()).decode()

    @classmethod
    def decode(cls, word: str) -> "Job":
        job = cls(*json.loads(base64.b64decode(word)))
        measure = Measure(*job.measure) if job.measure else None
        return job._replace(
            options=Options(*job.options),
            measure=measure,
            safeguards=Safeguards(*job.safeguards),
            host_sharded=tuple(job.host_sharded),
        )
