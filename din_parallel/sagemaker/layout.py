"""Where things are in the container, and what SageMaker says about the job."""

import json
import os
from pathlib import Path
from typing import Any, Dict, List, NamedTuple

from din_parallel.errors import UsageError

CONTAINER_BASE = "/opt/ml"
BASE_VARIABLE = "SAGEMAKER_BASE_DIR"


class Layout(NamedTuple):
    base: Path

    @classmethod
    def from_environment(cls) -> "Layout":
        return cls(Path(os.environ.get(BASE_VARIABLE, CONTAINER_BASE)).absolute())

    @property
    def is_rehearsal(self) -> bool:
        """Whether this is somebody's own machine, where only `base` may be changed."""
        return self.base != Path(CONTAINER_BASE)

    @property
    def code(self) -> Path:
        return self.base / "code"

    @property
    def model(self) -> Path:
        return self.base / "model"

    @property
    def checkpoints(self) -> Path:
        return self.base / "checkpoints"

    @property
    def output_data(self) -> Path:
        return self.base / "output/data"

    @property
    def failure(self) -> Path:
        return self.base / "output/failure"

    @property
    def scratch(self) -> Path:
        """For what the toolkit's processes on one host tell each other. Never uploaded."""
        return self.base / "din-parallel"

    @property
    def cause(self) -> Path:
        """Why the latest attempt failed. `failure` would get AWS's text, which has no cause."""
        return self.scratch / "cause"

    @property
    def rank_0_pid(self) -> Path:
        return self.scratch / "rank-0.pid"

    @property
    def host_environment(self) -> Path:
        return self.scratch / "environment.json"

    def channel(self, name: str) -> Path:
        return self.base / "input/data" / name

    def config(self, name: str) -> Path:
        return self.base / "input/config" / f"{name}.json"

    def read(self, name: str) -> Dict[str, Any]:
        path = self.config(name)
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
        except FileNotFoundError:
            raise UsageError(
                f"{path} is missing, so this is no SageMaker training job. To try one on this "
                "machine, use `din-parallel deploy sagemaker --local`."
            ) from None
        except ValueError as error:
            raise UsageError(f"{path} is not JSON: {error}.") from None
        if not isinstance(content, dict):
            raise UsageError(f"{path} must hold a JSON object.")
        return content


class Cluster(NamedTuple):
    host: str
    # Rank 0 is on the first, which leads.
    hosts: List[str]

    @classmethod
    def read(cls, layout: Layout) -> "Cluster":
        resources = layout.read("resourceconfig")
        cluster = cls(resources.get("current_host", ""), resources.get("hosts", []))
        if cluster.host not in cluster.hosts:
            raise UsageError(f"{layout.config('resourceconfig')} has no current_host among hosts.")
        if len(resources.get("instance_groups") or ()) > 1:
            raise UsageError("the job has several instance groups. Use hosts of one type.")
        return cluster

    @property
    def leads(self) -> bool:
        return self.host == self.hosts[0]
