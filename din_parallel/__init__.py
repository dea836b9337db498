"""Train an unmodified TensorFlow 1 script on N devices, with the result of one.

A script need not import this package. One that prefers a few explicit lines gets the adapter API
from here; see the page adapter-api.md of the docs, which are installed with the package.
`attach` and `declare_rowwise` are for split mode, and have the pages starting.md and custom-ops.md.
"""

import importlib
from typing import Any, List

__version__ = "0.1.0"

# Imported on first use, since the command line must start without NumPy and TensorFlow.
_MODULES = {
    "api": "init rank size is_chief DistributedOptimizer broadcast_variables latest_checkpoint",
    "classes": "BroadcastHook FileWriter Saver",
    "metrics": "auc gather mean top_k_accuracy",
    "notebook": "attach",
    "rowwise": "declare_rowwise",
    "shards": "shard",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.adapter.{_HOMES[name]}"), name)


def __dir__() -> List[str]:
    return sorted([*globals(), *_HOMES])
