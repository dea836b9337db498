"""Installs the libraries that TF1 scripts had, beside a TensorFlow 2 that no longer brings them."""

import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Callable, List, Sequence, Tuple

from din_parallel.compat import last_estimator
from din_parallel.compat.patching import KERAS_3
from din_parallel.compat.standalone_keras import library
from din_parallel.errors import ToolkitError

# Runs pip, given a title and the arguments.
Pip = Callable[[str, Sequence[str]], None]
# SciPy 2 is to drop `ndimage.interpolation`, with which Keras augments images.
_KERAS_NEEDS = ["keras-applications==1.0.8", "keras-preprocessing==1.1.2", "scipy<2", "six"]


def install(release: Tuple[int, ...], pip: Pip) -> None:
    """Install what this release of TensorFlow lacks. Raises `ToolkitError`."""
    if release >= KERAS_3:
        # The first one's dependency on `tensorflow` would be installed on top of `tensorflow-cpu`.
        wanted = ["tf-keras~={}.{}.0".format(*release), last_estimator.REQUIREMENT]
        pip("Installing tf-keras and Estimator", ["install", "--no-deps", *wanted])
    if release >= (2,):
        _install_keras(pip)


def absent(release: Tuple[int, ...]) -> List[str]:
    """Return the names of those that `install` has yet to add."""
    needs: List[Tuple[Tuple[int, ...], str, Callable[[], object]]] = [
        (KERAS_3, "tf-keras", lambda: importlib.util.find_spec("tf_keras")),
        (KERAS_3, f"Estimator {last_estimator.RELEASE}", last_estimator.is_installed),
        ((2,), f"Keras {library.RELEASE}", library.is_installed),
    ]
    return [name for since, name, is_there in needs if release >= since and not is_there()]


def _install_keras(pip: Pip) -> None:
    import numpy

    # Keras imports distutils, which only setuptools still has.
    needs = [*_KERAS_NEEDS, *(["setuptools"] if sys.version_info >= (3, 12) else [])]
    pip("Installing what Keras needs", ["install", *needs, f"numpy=={numpy.__version__}"])
    if any(map(Path.is_dir, library.places())):
        return
    for place in library.places():
        try:
            place.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=place.parent) as scratch:
                arguments = ["install", "--no-deps", "--target", scratch, library.REQUIREMENT]
                pip(f"Installing Keras {library.RELEASE} as {place}", arguments)
                shutil.move(str(Path(scratch, "keras")), place)
            return
        except OSError as error:
            problem = error
    raise ToolkitError(f"cannot install Keras ({problem}). Point DIN_PARALLEL_CACHE elsewhere.")
