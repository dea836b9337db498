"""Hyperparameters as a script's flags.

AWS's toolkit writes `--name value`. To absl and `tf.flags`, `--shuffle False` means true, and so
it does to argparse's `type=bool`. So a value is joined with `=`, and booleans are spelt as the
script's own declaration needs them.
"""

import ast
import json
from pathlib import Path
from typing import Any, Dict, Iterator, List, Mapping, Set

from din_parallel.sagemaker.settings import decode

_NOT_FOR_THE_SCRIPT = ("sagemaker_", "_tuning_objective_metric")
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
# What follows the flag's name, by the value. Without an entry, the flag is left out.
_STORE_TRUE = {True: ""}
_TYPE_BOOL = {True: "=True", False: "="}


def flag(name: str) -> str:
    if name.startswith("-"):
        return name
    return f"--{name}" if len(name) > 1 else f"-{name}"


def from_hyperparameters(hyperparameters: Mapping[str, Any], script: Path) -> List[str]:
    """`{"note": '"a b"', "shuffle": "false"}` gives `["--note=a b", "--shuffle=False"]`."""
    names = sorted(name for name in hyperparameters if not name.startswith(_NOT_FOR_THE_SCRIPT))
    switches = _switches(script) if names else {}
    words = []
    for name in names:
        text = _text(hyperparameters[name])
        spellings, truth = switches.get(flag(name)), _TRUTHS.get(text.lower())
        if spellings is None or truth is None:
            words.append(f"{flag(name)}={text}")
        elif truth in spellings:
            words.append(flag(name) + spellings[truth])
    return words


def _text(given: Any) -> str:
    value = decode(given)
    if isinstance(value, (str, bool)):
        return str(value)
    if value is None:
        return ""
    # As it was sent, or the version 1.10 would become 1.1.
    return given if isinstance(given, str) else json.dumps(given)


def _switches(script: Path) -> Dict[str, Dict[bool, str]]:
    """The argparse flags that cannot take `=False`, in the script and the files it imports."""
    switches = {}
    for node in _nodes(script, script.parent, set()):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "add_argument":
            keywords = {keyword.arg: keyword.value for keyword in node.keywords}
            is_off = "default" not in keywords or _literal(keywords["default"]) is False
            for name in map(_literal, node.args):
                if _literal(keywords.get("action")) == "store_true" and is_off:
                    switches[str(name)] = _STORE_TRUE
                elif getattr(keywords.get("type"), "id", None) == "bool":
                    switches[str(name)] = _TYPE_BOOL
    return switches


def _nodes(file: Path, root: Path, seen: Set[Path]) -> Iterator[ast.AST]:
    if file in seen:
        return
    seen.add(file)
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return  # A library, or a fault that Python will explain.
    for node in ast.walk(tree):
        yield node
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            level = getattr(node, "level", 0)
            home = file.parent.joinpath(*[".."] * (level - 1)).resolve() if level else root
            package = home.joinpath(*(getattr(node, "module", None) or "").split("."))
            for module in (package, *(package.joinpath(*a.name.split(".")) for a in node.names)):
                for candidate in (Path(f"{module}.py"), module / "__init__.py"):
                    yield from _nodes(candidate, root, seen)


def _literal(node: Any) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        return None
