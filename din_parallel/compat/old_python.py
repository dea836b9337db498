"""Puts back the aliases that TF1 scripts use, and that TensorFlow 2's Python and NumPy dropped."""

import collections
import collections.abc
import inspect
from typing import Any

import wrapt

_ArgSpec = collections.namedtuple("_ArgSpec", "args varargs keywords defaults")
_NUMPY_ALIASES = (bool, complex, float, int, object, str)


def install() -> None:
    for name in collections.abc.__all__:
        vars(collections).setdefault(name, getattr(collections.abc, name))
    vars(inspect).setdefault("ArgSpec", _ArgSpec)
    vars(inspect).setdefault("getargspec", _getargspec)
    wrapt.register_post_import_hook(_restore_numpy_aliases, "numpy")


def _getargspec(function: Any) -> _ArgSpec:
    return _ArgSpec(*inspect.getfullargspec(function)[:4])


def _restore_numpy_aliases(numpy: Any) -> None:
    # The releases that only deprecate them serve them themselves, with a warning.
    if tuple(map(int, numpy.__version__.split(".")[:2])) >= (1, 24):
        for builtin in _NUMPY_ALIASES:
            vars(numpy).setdefault(builtin.__name__, builtin)
