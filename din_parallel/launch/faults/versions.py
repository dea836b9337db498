"""Refuses ranks that run different software, before they try to understand each other."""

import hashlib
import importlib.util
import json
import re
import socket
import sys
from pathlib import Path
from typing import Dict

import din_parallel
from din_parallel.errors import ToolkitError
from din_parallel.runtime.world import World

# As in tensorflow_gpu-1.15.5.dist-info or tf_nightly-2.16.0.dev1.dist-info.
_DISTRIBUTIONS = {
    "TensorFlow": ("tensorflow", r"(?:\w+_)?(?:tensorflow|tf_nightly)(?:_[cg]pu|_rocm|_aarch64)?"),
    "Horovod": ("horovod", "horovod"),
}


def require_alike(world: World) -> None:
    """Collective. Raises `ToolkitError` on every rank."""
    if world.size == 1:
        return
    texts = world.allgather_text(json.dumps([socket.gethostname(), _own()]))
    (first_host, first), *others = map(json.loads, texts)
    for rank, (host, versions) in enumerate(others, start=1):
        differences = [
            f"\n  {name}: {first[name]} on rank 0 ({first_host}), but {versions.get(name)} on "
            f"rank {rank} ({host})"
            for name in first
            if versions.get(name) != first[name]
        ]
        if differences:
            raise ToolkitError(
                "the ranks have different versions. Install the same on every host."
                + "".join(differences)
            )


def _own() -> Dict[str, str]:
    return {
        **{name: _installed(*how) for name, how in _DISTRIBUTIONS.items()},
        "din-parallel": f"{din_parallel.__version__} (source {_source_digest()})",
        "Python": "{}.{}".format(*sys.version_info),
    }


def _installed(package: str, distribution: str) -> str:
    """Without importing it: a script may have to set variables before TensorFlow loads."""
    spec = importlib.util.find_spec(package)
    if not spec or not spec.origin:
        return "none"
    pattern = re.compile(rf"{distribution}-(\d[^-+]*).*\.(?:dist|egg)-info")
    neighbours = (pattern.fullmatch(path.name) for path in Path(spec.origin).parents[1].iterdir())
    return " and ".join(sorted({match[1] for match in neighbours if match})) or "unknown"


def _source_digest() -> str:
    """Two checkouts may differ and have one version number."""
    digest = hashlib.sha256()
    for path in sorted(Path(din_parallel.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:8]
