"""What `setup` adds to each TensorFlow. Here pip only notes its arguments."""

from pathlib import Path

import numpy as np
import pytest
from launching import write

from din_parallel.compat.standalone_keras import library
from din_parallel.errors import ToolkitError
from din_parallel.install import tf1_libraries


@pytest.fixture
def install(monkeypatch):
    def run(release, *places):
        asked = []

        def pip(title, arguments):
            asked.extend(arguments)
            if "--target" in arguments:
                write(Path(arguments[arguments.index("--target") + 1], "keras/__init__.py"), "")

        monkeypatch.setattr(library, "places", lambda: list(places))
        tf1_libraries.install(release, pip)
        return asked

    return run


def test_tensorflow_1_gets_nothing(install, tmp_path):
    assert install((1, 15), tmp_path / "keras_2_2") == []
    assert tf1_libraries.absent((1, 15)) == []


@pytest.mark.parametrize("release, has_lost_estimator", [((2, 15), False), ((2, 21), True)])
def test_tensorflow_2_gets_keras_under_its_own_name_and_keeps_its_numpy(
    install, tmp_path, release, has_lost_estimator
):
    asked = install(release, tmp_path / "site/keras_2_2")

    assert {"keras==2.2.4", f"numpy=={np.__version__}"} <= set(asked)
    assert ("tensorflow_estimator==2.15.0" in asked) == has_lost_estimator
    assert ("tf-keras~=2.21.0" in asked) == has_lost_estimator
    assert [*tmp_path.rglob("*.py")] == [tmp_path / "site/keras_2_2/__init__.py"]
    assert "keras==2.2.4" not in install(release, tmp_path / "site/keras_2_2")


def test_environment_that_cannot_be_written_leaves_keras_to_the_cache(install, tmp_path):
    blocked = write(tmp_path / "a file", "") / "keras_2_2"

    with pytest.raises(ToolkitError, match="DIN_PARALLEL_CACHE"):
        install((2, 15), blocked)
    assert tf1_libraries.absent((2, 15)) == ["Keras 2.2.4"]
    install((2, 15), blocked, tmp_path / "cache/keras_2_2")
    assert (tmp_path / "cache/keras_2_2/__init__.py").exists()
