"""Every target exists on this stack, and one that is missing ends the run before it trains."""

from importlib.util import find_spec

import launching
import pytest
from launching import write

EVERY_TARGET = """
    import importlib, json, sys
    from din_parallel.compat import patch_points, patching, tf1_names

    def targets(value):
        if isinstance(value, patching.Target):
            return [value]
        return [t for item in value for t in targets(item)] if type(value) in (list, tuple) else []

    declared = targets([value for name, value in vars(patch_points).items() if name.isupper()])
    found = set()
    tf1_names.install()
    for target in declared:
        patching.when_imported(target, lambda *_, target=target: found.add(target))
    import keras, tensorflow as tf

    tf.keras.layers, tf.estimator.Estimator
    if importlib.util.find_spec("tensorboard"):
        importlib.import_module("tensorboard.plugins.projector")
    version = patching.tensorflow_version()
    if version < (2, 0):
        tf.contrib.tensorboard
    due = [t for t in declared if t.since <= version < t.before and t.package in sys.modules]
    missing = [t.places for t in due if t not in found]
    print(json.dumps([missing, sorted({t.package for t in due}), tf.keras.Model.__module__]))
"""
STUBBORN = """
    for attempt in range(2):
        try:
            import tensorflow
        except BaseException:
            pass
    print("trains")
"""


@pytest.mark.every_stack
def test_every_target_that_this_stack_should_have_is_found(tmp_path):
    missing, packages, keras = launching.python(write(tmp_path / "a.py", EVERY_TARGET)).json()

    assert missing == []
    assert {"tensorflow", "tensorflow_estimator", keras.split(".")[0]} <= set(packages)
    assert ("keras" if launching.ON_TF1 else "keras_2_2") in packages
    assert ("tensorboard.plugins.projector" in packages) == bool(find_spec("tensorboard"))


@pytest.mark.every_stack
@pytest.mark.parametrize(
    "mode, module, owner, name",
    [
        ("split", "client.session", "BaseSession", "_call_tf_sessionrun"),
        ("replicate", "training.optimizer", "Optimizer", "apply_gradients"),
    ],
)
def test_missing_method_ends_the_run_whatever_the_script_catches(
    tmp_path, mode, module, owner, name
):
    removal = f"""
        import wrapt

        def remove(module):
            if "{name}" in vars(module.{owner}):
                del module.{owner}.{name}

        for top in ("tensorflow", "tensorflow_core"):
            wrapt.register_post_import_hook(remove, top + ".python.{module}")
    """
    site = write(tmp_path / "site/sitecustomize.py", removal).parent
    script = write(tmp_path / "a.py", STUBBORN)
    options = ["--mode", mode, "--failure-file", tmp_path / "failure"]

    outcome = launching.run(script, options=options, env={"PYTHONPATH": site})

    assert (outcome.status, outcome.stdout) == (1, "")
    assert "error: this TensorFlow is not supported" in outcome.stderr and name in outcome.stderr
    assert "Traceback" not in outcome.stderr
    if mode == "split":  # Among replicas, any rank may be the first to find it.
        assert name in (tmp_path / "failure").read_text()


@pytest.fixture
def patch_fake(tmp_path):
    """Patches a TensorFlow made of the given modules, and prints what its `save` then returns."""

    def run(version, modules, target="Target(PLACES)", early=""):
        package = tmp_path / "tensorflow"
        for folder in ("", "python", "python/framework"):
            write(package / folder / "__init__.py", "")
        write(package / "python/framework/versions.py", f"VERSION = {version!r}")
        for name, source in modules.items():
            write(package / f"python/{name}.py", source)
        script = f"""
            from din_parallel.compat.patching import Target, in_core, patch
            {early}
            PLACES = in_core("new:save", "old:save")
            for _ in range(2):
                patch({target}, lambda save: lambda: save() + " first")
                patch({target}, lambda save: lambda: save() + " second")
            try:
                import tensorflow
            except BaseException:
                pass
            from tensorflow.python.{next(iter(modules))} import save
            print(save())
        """
        return launching.python(write(tmp_path / "a.py", script))

    return run


SAVE = "def save(): return 'saved'"
FORWARDS = "def __getattr__(name): from . import elsewhere; return getattr(elsewhere, name)"


@pytest.mark.parametrize("early", ["", "import tensorflow"])
@pytest.mark.parametrize("module", ["new", "old"])
def test_each_patch_applies_once_wherever_an_untested_version_has_it(patch_fake, module, early):
    outcome = patch_fake("2.8.0rc1", {module: SAVE}, early=early)

    assert outcome.succeeded().stdout == "saved first second\n"


@pytest.mark.parametrize("others", [{}, {"new": ""}, {"old": FORWARDS}])
def test_function_that_has_moved_ends_the_process(patch_fake, others):
    outcome = patch_fake("2.30.0", {"elsewhere": SAVE, **others})

    assert (outcome.status, outcome.stdout) == (1, "")
    assert "patches tensorflow.python.new:save, which is missing" in outcome.stderr


@pytest.mark.parametrize(
    "limits, status",
    [
        ("since=(2, 9)", 0),
        ("before=(2, 8)", 0),
        ("package='keras'", 0),
        ("since=(2, 8), before=(2, 9)", 1),
    ],
)
def test_target_is_needed_only_in_its_versions_and_with_its_package(patch_fake, limits, status):
    outcome = patch_fake("2.8.4", {"elsewhere": SAVE}, f"Target(PLACES, {limits})")

    assert (outcome.status, outcome.stdout) == (status, "" if status else "saved\n")
