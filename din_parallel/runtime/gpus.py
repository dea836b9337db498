"""Which GPUs this process may use, found without touching CUDA."""

import shutil
import subprocess
from typing import List, Mapping, NamedTuple

from din_parallel.errors import ToolkitError, UsageError


class Gpu(NamedTuple):
    number: str
    uuid: str


def installed() -> List[Gpu]:
    """The GPUs that the NVIDIA driver shows; none on a machine without the driver."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60)
    except subprocess.TimeoutExpired:
        raise ToolkitError("nvidia-smi hangs: the NVIDIA driver needs attention.") from None
    if listing.returncode != 0:
        return []
    rows = [line.split(",") for line in listing.stdout.splitlines() if "," in line]
    return [Gpu(row[0].strip(), row[1].strip()) for row in rows]


def granted(environment: Mapping[str, str]) -> List[str]:
    """The GPUs that the user or the scheduler allows, as `CUDA_VISIBLE_DEVICES` names them."""
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in (visible or "").split(",")]
    if visible is not None and names[0] in ("", "-1"):
        return []
    gpus = installed()
    if visible is None or not gpus:
        return [gpu.number for gpu in gpus]
    usable = []
    for name in names:
        known = any(name == gpu.number or (name and gpu.uuid.startswith(name)) for gpu in gpus)
        if not known and not name.startswith("MIG-"):
            break  # CUDA too ignores everything from the first name that it does not know.
        usable.append(name)
    return usable


def choose(gpus: List[str], local_rank: int, local_size: int, host: str) -> str:
    """The one GPU of `gpus` that a rank takes."""
    if local_size > len(gpus):
        raise UsageError(
            f"{local_size} ranks were started on {host}, which has {len(gpus)} GPU(s) granted "
            f"({', '.join(gpus)}). Start at most {len(gpus)} there, or set "
            "CUDA_VISIBLE_DEVICES= (empty) to train on the CPU."
        )
    return gpus[local_rank]
