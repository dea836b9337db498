"""The parameters of every name that is mapped from tf.contrib.

On TensorFlow 1.15 these are the originals. A name that cannot be had gives its error instead.
"""

import importlib
import inspect
import types

from tensorflow.python.util import tf_decorator

from din_parallel.compat.contrib.table import MODULES


def describe(value):
    if isinstance(value, types.ModuleType) or not callable(value):
        return []
    value = tf_decorator.unwrap(value)[1]
    if inspect.isclass(value):
        value = value.__new__ if issubclass(value, tuple) else value.__init__
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:
        return []
    kept = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    return [[p.name, default(p.default)] for p in kept if p.name not in ("self", "cls", "_cls")]


def default(value):
    if value is inspect.Parameter.empty:
        return "required"
    return repr(value) if isinstance(value, (int, float, str, type(None))) else "object"


def find(path):
    """Some modules were only attributes of their package, and others only importable."""
    package, _, name = f"tensorflow.contrib.{path}".rpartition(".")
    try:
        parent = importlib.import_module(package)
    except ModuleNotFoundError:
        parent = find(path.rpartition(".")[0])
    found = getattr(parent, name, None)
    if isinstance(found, types.ModuleType):
        return found
    return importlib.import_module(f"{package}.{name}")


def names(path):
    module = find(path)
    listed = {name for source in MODULES[path] for name in source.names}
    whole = any(not source.names for source in MODULES[path])
    for name in listed | {name for name in dir(module) if whole and name[0] != "_"}:
        try:
            yield f"{path}.{name}", describe(getattr(module, name))
        except AttributeError as error:
            yield f"{path}.{name}", str(error)


def survey():
    return dict(pair for path in MODULES for pair in names(path))
