"""Replaces parts of TensorFlow as they are imported, and ends the process if one is missing.

A patch that was skipped in silence would mean wrong training. So each `Target` says which versions
of TensorFlow have it, and is looked for as soon as its package has been imported. An exception
would not do: a script may catch it and import again, and the second import runs no hooks.

    patch(Target(("tensorflow.python.training.saver:Saver.save",)), save_on_rank_0)
"""

import contextlib
import functools
import importlib
import sys
from types import ModuleType
from typing import Any, Callable, Iterable, NamedTuple, Set, Tuple, Union

import wrapt

from din_parallel.errors import ToolkitError, exit_with

Version = Tuple[int, ...]
NEWEST: Version = (sys.maxsize,)
# From this version on, TensorFlow brings no Estimator, and its `keras` has no graph mode.
KERAS_3: Version = (2, 16)

_installed: Set[Tuple[Any, str, Any]] = set()


class Target(NamedTuple):
    """Something to patch, which TensorFlow has in the versions `since <= version < before`."""

    # Where one version or another keeps it, as `module:attribute` or just `module`. It is patched
    # in every place that has it, and one must.
    places: Tuple[str, ...]
    since: Version = ()
    before: Version = NEWEST
    # A script that does not import this package has no need of the target.
    package: str = "tensorflow"


def in_core(*places: str) -> Tuple[str, ...]:
    """Return the full names of places under `tensorflow.python`, of which 1.15 has two each."""
    return tuple(f"{top}.python.{p}" for p in places for top in ("tensorflow", "tensorflow_core"))


def patch(targets: Union[Target, Iterable[Target]], replace: Callable[[Any], Any]) -> None:
    """Put `replace(original)` in the place of each target, before other modules can copy it.

    A place is replaced once by each function, however often that is asked for.
    """
    function = replace.func if isinstance(replace, functools.partial) else replace
    # Each evaluation of a lambda gives a new function, but the same code.
    author = getattr(function, "__code__", function)

    def replace_once(module: ModuleType, path: str) -> None:
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, module)
        if (owner, name, author) not in _installed:
            _installed.add((owner, name, author))
            setattr(owner, name, replace(getattr(owner, name)))

    for target in [targets] if isinstance(targets, Target) else targets:
        when_imported(target, replace_once)


def when_imported(target: Target, apply: Callable[[ModuleType, str], Any]) -> None:
    """Call `apply` with the module and the attribute's path, for each place that has the target."""
    found = []

    def visit(place: str, module: ModuleType) -> None:
        path = place.partition(":")[2]
        if _has(module, path):
            found.append(place)
            try:
                apply(module, path)
            except Exception as error:
                exit_with(_unsupported(f"{place} cannot be patched ({error!r})"))

    def require(_: ModuleType) -> None:
        if not target.since <= tensorflow_version() < target.before:
            return
        for place in target.places:
            if not found:
                with contextlib.suppress(ImportError):
                    importlib.import_module(place.partition(":")[0])
        if not found:
            exit_with(_unsupported(f"din-parallel patches {target.places[0]}, which is missing"))

    for place in target.places:
        wrapt.register_post_import_hook(functools.partial(visit, place), place.partition(":")[0])
    wrapt.register_post_import_hook(
        lambda _: wrapt.register_post_import_hook(require, "tensorflow"), target.package
    )


def tensorflow_version() -> Version:
    """Return the major and minor version. This works while TensorFlow imports Keras, too."""
    version = importlib.import_module("tensorflow.python.framework.versions").VERSION
    return tuple(int(part) for part in version.split(".")[:2])


def _has(module: ModuleType, path: str) -> bool:
    """Not by `getattr`: a module that has moved forwards to its new place, and a class inherits."""
    value: Any = module
    for name in filter(None, path.split(".")):
        if name not in vars(value):
            return False
        value = vars(value)[name]
    return True


def _unsupported(problem: str) -> ToolkitError:
    return ToolkitError(
        f"this TensorFlow is not supported: {problem}. Training could go wrong without that "
        "patch. Use TensorFlow 1.15, 2.15 or 2.21."
    )
