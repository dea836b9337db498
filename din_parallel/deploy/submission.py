"""What the user asked to deploy, whatever the platform."""

from typing import List, NamedTuple, Optional

from din_parallel.config import Job
from din_parallel.errors import UsageError


class Submission(NamedTuple):
    name: str
    image: Optional[str]
    hosts: int
    # Ranks on each host.
    slots: int
    job: Job
    # The options of `run` that were given, each one word: `--mode=replicate`.
    run_options: List[str]

    def required_image(self) -> str:
        if not self.image:
            raise UsageError("name the container image to run with --image.")
        if not self.image.isprintable() or " " in self.image:
            raise UsageError(f"--image {self.image!r} is not the name of an image.")
        return self.image
