"""Python imports this as it starts. It loads the toolkit only if the script imports TensorFlow.

It must cost the other Pythons nothing, and may meet one that is old or lacks the toolkit. So it
imports only what Python has loaded anyway, and repeats the few names that it needs of `protocol`.
"""

import builtins
import os
import sys

_SETTINGS = "DIN_PARALLEL_WRAPPER"
# Whichever of them comes first, the toolkit must come before it.
_LIBRARIES = ("tensorflow", "keras", "horovod", "mpi4py")
# Scripts use these with names that TensorFlow 2's Python and NumPy have dropped.
_CHANGED = {
    "collections": "Iterable Mapping MutableMapping Sequence",
    "fractions": "gcd",
    "inspect": "getargspec",
    "time": "clock",
}


class _Watcher:
    """Sees an `import` statement before it is carried out, and any other import as a finder."""

    def __init__(self) -> None:
        self._is_waiting = self._lacks_aliases = True
        self._import, builtins.__import__ = builtins.__import__, self.import_module
        sys.meta_path.insert(0, self)  # type: ignore[arg-type]

    def import_module(self, name, globals=None, locals=None, fromlist=(), level=0):  # type: ignore[no-untyped-def]
        if self._is_waiting and not level and self._note(name, fromlist or ()):
            return builtins.__import__(name, globals, locals, fromlist, level)
        try:
            return self._import(name, globals, locals, fromlist, level)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    def find_spec(self, name: str, *_: object) -> object:
        if not (self._is_waiting and self._note(name, ())):
            return None
        # Again from the start, where the toolkit has just put a finder of its own.
        import importlib.util

        return importlib.util.find_spec(name)

    def _note(self, name: str, items: tuple) -> bool:
        """Return whether this import has ended the wait."""
        package = str(name).partition(".")[0]
        if package in _LIBRARIES:
            self._is_waiting = False
            if builtins.__import__ == self.import_module:
                builtins.__import__ = self._import
            # The toolkit's own processes, and scripts that use its adapter, need no help.
            if "din_parallel.processes" not in sys.modules:
                _past_the_scripts_files(_attach)
            return True
        needs_aliases = package == "numpy" or set(_CHANGED.get(name, "").split()) & set(items)
        if needs_aliases and self._lacks_aliases and sys.version_info >= (3, 10):
            self._lacks_aliases = False
            _past_the_scripts_files(_restore_aliases)
        return False


def _past_the_scripts_files(load) -> None:  # type: ignore[no-untyped-def]
    """The toolkit needs Python's `statistics`, even if the script has a file of that name."""
    home = os.path.dirname(os.__file__)
    standard = [home, os.path.join(home, "lib-dynload")]
    sys.path[:0] = standard
    try:
        load()
    finally:
        del sys.path[: len(standard)]


def _attach() -> None:
    try:
        from din_parallel.launch.wrapper import interpreter
    except (ImportError, SyntaxError):
        _report_foreign()
    else:
        interpreter.attach()


def _restore_aliases() -> None:
    try:
        from din_parallel.compat import old_python
    except (ImportError, SyntaxError):
        return
    old_python.install()


def _report_foreign() -> None:
    import contextlib
    import json
    import socket

    with socket.socket(socket.AF_UNIX) as runner, contextlib.suppress(OSError):
        runner.connect("\0" + json.loads(os.environ[_SETTINGS])[0])
        runner.sendall(json.dumps(["foreign", sys.executable]).encode() + b"\n")


def _import_the_hidden_one() -> None:
    """The system or the user may have a module of this name too."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


try:
    _import_the_hidden_one()
finally:
    if _SETTINGS in os.environ:
        _Watcher()
