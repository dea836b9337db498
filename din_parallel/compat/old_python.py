"""Puts back what TF1 scripts use, and TensorFlow 2's Python, NumPy and SciPy have dropped."""

import collections
import collections.abc
import inspect
import time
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
    vars(time).setdefault("clock", time.process_time)
    wrapt.register_post_import_hook(_restore_gcd, "fractions")
    wrapt.register_post_import_hook(_restore_image_functions, "scipy.misc")


def _getargspec(function: Any) -> _ArgSpec:
    return _ArgSpec(*inspect.getfullargspec(function)[:4])


def _gcd(a: Any, b: Any) -> Any:
    """Unlike `math.gcd`, it takes floats, and has the sign of `b`."""
    return _gcd(b, a % b) if b else a


def _restore_numpy_aliases(numpy: Any) -> None:
    # The releases that only deprecate them serve them themselves, with a warning.
    if tuple(map(int, numpy.__version__.split(".")[:2])) >= (1, 24):
        for builtin in _NUMPY_ALIASES:
            vars(numpy).setdefault(builtin.__name__, builtin)


def _restore_gcd(fractions: Any) -> None:
    vars(fractions).setdefault("gcd", _gcd)


def _restore_image_functions(misc: Any) -> None:
    from din_parallel.compat import old_scipy

    for name in old_scipy.NAMES:
        vars(misc).setdefault(name, getattr(old_scipy, name))
