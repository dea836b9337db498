"""Decides, once for a process, which Keras the name `keras` stands for.

It is 2.2.4, unless the script's source shows that it cannot have been written for that. Then it is
the Keras behind `tf.keras`. A script that gets 2.2.4 wrongly ends with an error, whereas a later
Keras would train another model, so whatever is doubtful gets 2.2.4.
"""

import ast
import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any, Dict, Iterator, List, Optional, Sequence, Tuple

from din_parallel.compat.patching import KERAS_3, tensorflow_version
from din_parallel.compat.scan.own_modules import source_of
from din_parallel.compat.scan.uses import Scan, Use
from din_parallel.compat.standalone_keras import library
from din_parallel.errors import UsageError, say

VARIABLE = "DIN_PARALLEL_KERAS"
_OLD, _LATER = "2.2", "tf.keras"
# The parts of a model, all of which had to come from one Keras on TensorFlow 1.
_PARTS = {"layers": "layers", "optimizers": "optimizers"}
_PARTS.update(dict.fromkeys(("models", "Model", "Sequential"), "models"))

_chosen: List[str] = []


def package(importer: Optional[str] = None) -> str:
    """Return the package's real name. `importer` is the file that asks. Raises `ToolkitError`."""
    if not _chosen:
        name = _choose(importer)
        if name == library.PACKAGE:
            library.adopt()
        _chosen.append(name)
    return _chosen[0]


def _choose(importer: Optional[str]) -> str:
    wish = os.environ.get(VARIABLE)
    if wish and wish not in (_OLD, _LATER):
        raise UsageError(f"{VARIABLE} is {wish!r}, but must be {_OLD} or {_LATER}.")
    if wish:
        return library.PACKAGE if wish == _OLD else _later()
    entries = [getattr(sys.modules["__main__"], "__file__", None), importer]
    scan = Scan([Path(file).resolve() for file in entries if file], sys.path)
    own = scan.own.find("keras")
    if own and source_of(own):  # The script has a copy, which it may have changed.
        return "keras"
    sign = _sign_of_later_keras(scan.uses)
    if sign:
        version = importlib.import_module(_later()).__version__
        say(
            f"`import keras` gives Keras {version}, as tf.keras does, since {sign}. For Keras "
            f"{library.RELEASE}, whose defaults differ, set {VARIABLE}={_OLD}."
        )
        return _later()
    library.load()
    say(f"`import keras` gives Keras {library.RELEASE}. For a later one, set {VARIABLE}={_LATER}.")
    return library.PACKAGE


def _later() -> str:
    return "keras" if tensorflow_version() < KERAS_3 else "tf_keras"


def _sign_of_later_keras(all_uses: Sequence[Use]) -> Optional[str]:
    uses = [use for use in all_uses if not use.guarded]
    standalone = [use for use in uses if all(name.parts[0] == "keras" for name in use.candidates)]
    own_parts = _model_parts(all_uses, "keras")
    foreign_parts = _model_parts(uses, "tensorflow", "keras")
    signs = [
        f"{_place(use)} takes its {part} from there"
        for part, use in foreign_parts.items()
        if part not in own_parts
    ]
    if signs and not own_parts and not library.is_installed():
        return signs[0]
    library.load()
    for use in standalone:
        is_old, is_later = (_has(name, use) for name in (library.PACKAGE, _later()))
        if is_old and not is_later:
            return None
        if is_later and not is_old:
            signs.append(f"{_place(use)} uses {'.'.join(use.candidates[0].parts)}")
    signs += (f"{_place(use)} passes `learning_rate`" for use in _with_new_keyword(standalone))
    return signs[0] if signs else None


def _model_parts(uses: Sequence[Use], *root: str) -> Dict[str, Use]:
    found: Dict[str, Use] = {}
    for use in uses:
        for name in use.candidates:
            start, rest = name.parts[: len(root)], name.parts[len(root) :]
            if start == root and rest and rest[0] in _PARTS:
                found.setdefault(_PARTS[rest[0]], use)
    return found


def _has(top: str, use: Use) -> bool:
    return any(_exists(top, name.parts[1:]) for name in use.candidates)


@functools.lru_cache(maxsize=None)
def _exists(top: str, parts: Tuple[str, ...]) -> bool:
    value: Any = importlib.import_module(top)
    try:
        for part in parts:
            if not hasattr(value, part) and hasattr(value, "__path__"):
                importlib.import_module(f"{value.__name__}.{part}")
            value = getattr(value, part)
    except (ImportError, AttributeError):
        return False
    return True


def _with_new_keyword(uses: Sequence[Use]) -> Iterator[Use]:
    """The optimizers that are given `learning_rate`, where 2.2.4 takes only `lr`."""
    for use in uses:
        parts = use.candidates[0].parts
        if len(parts) == 3 and parts[1] == "optimizers":
            for call in ast.walk(ast.parse(use.file.read_bytes())):
                if not isinstance(call, ast.Call):
                    continue
                is_imported = getattr(call.func, "id", None) == parts[2]
                is_here = getattr(call.func, "attr", None) == parts[2] and call.lineno == use.line
                if (is_imported or is_here) and "learning_rate" in (k.arg for k in call.keywords):
                    yield use._replace(line=call.lineno)


def _place(use: Use) -> str:
    return f"{use.file.name}:{use.line}"
