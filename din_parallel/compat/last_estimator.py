"""Runs Estimator 2.15, its last release, on the versions of TensorFlow that came after it.

They have lost its names and some private modules that it needs. Those served clusters and TPUs,
and the part that one machine needs is here.
"""

import functools
import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any, Dict, NoReturn

from din_parallel.errors import ToolkitError

RELEASE = "2.15.0"
PACKAGE = "tensorflow_estimator"
REQUIREMENT = f"{PACKAGE}=={RELEASE}"
_EMBEDDING_OPTIMIZERS = (
    "Adagrad Adam Ftrl Momentum ProximalAdagrad RMSProp StochasticGradientDescent"
)


@functools.lru_cache(maxsize=None)
def is_installed() -> bool:
    """An upgrade of TensorFlow may have left an earlier release behind."""
    from importlib import metadata  # TensorFlow 2.16 needs Python 3.9.

    try:
        return metadata.version(PACKAGE) == RELEASE
    except metadata.PackageNotFoundError:
        return False


def restore(tensorflow: Any) -> None:
    """Put `tf.estimator` back. Estimator itself is imported when it is first used."""
    from tensorflow.python.util import lazy_loader

    _restore_api_name()
    _provide(
        "distribute.estimator_training",
        init_run_config=_init_run_config,
        should_run_distribute_coordinator=lambda config: False,
    )
    classes = [f"{name}Parameters" for name in _EMBEDDING_OPTIMIZERS.split()]
    _provide("tpu.tpu_embedding", **{c: type(c, (), {"__init__": _needs_tpu}) for c in classes})
    _provide("tpu.tpu_embedding_gradient")
    _provide("tpu.session_support")
    # It writes the same checkpoints, though not in a thread of its own.
    saver_hook = tensorflow.compat.v1.train.CheckpointSaverHook
    _provide("tpu.async_checkpoint", AsyncCheckpointSaverHook=saver_hook)
    # The first import of one of these by its name makes a new module, in place of the attribute.
    v1, v2 = (importlib.import_module(f"tensorflow.compat.v{version}") for version in (1, 2))
    for owner, version in [(tensorflow, 2), (v2, 2), (v1, 1)]:
        api = f"{PACKAGE}.python.estimator.api._v{version}.estimator"
        owner.estimator = lazy_loader.LazyLoader("estimator", vars(owner), api)
    private = sys.modules["tensorflow.python"]
    folder = real_name("tensorflow.python.estimator")
    vars(private)["estimator"] = lazy_loader.LazyLoader("estimator", vars(private), folder)


def real_name(name: str) -> str:
    """Return where a module is that scripts import from `tensorflow.python.estimator`."""
    return name.replace("tensorflow", PACKAGE, 1)


def _restore_api_name() -> None:
    from tensorflow.python.util import tf_export

    name = vars(tf_export).setdefault("ESTIMATOR_API_NAME", "estimator")
    for table, suffix in [(tf_export.API_ATTRS, ""), (tf_export.API_ATTRS_V1, "_v1")]:
        attributes = (f"_{name}_api_{kind}{suffix}" for kind in ("names", "constants"))
        table.setdefault(name, tf_export._Attributes(*attributes))


def _provide(path: str, **members: Any) -> None:
    name = f"tensorflow.python.{path}"
    if name not in sys.modules and not importlib.util.find_spec(name):
        sys.modules[name] = module = ModuleType(name)
        vars(module).update(members)
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)


def _init_run_config(config: Any, tf_config: Dict[str, Any]) -> None:
    """Finish a `RunConfig` that has a distribution strategy."""
    jobs = tf_config.get("cluster", {})
    if config._experimental_distribute or (
        jobs and "master" not in jobs and config.train_distribute
    ):
        raise ToolkitError(
            "this TensorFlow cannot spread an Estimator's strategy over a cluster. Remove "
            "TF_CONFIG and `experimental_distribute`, and give din-parallel the hosts."
        )
    config._distribute_coordinator_mode = None
    config._init_distributed_setting_from_environment_var(tf_config)
    config._maybe_overwrite_session_config_for_distributed_training()


def _needs_tpu(*_: Any, **__: Any) -> NoReturn:
    raise ToolkitError("this TensorFlow has no TPU embeddings for Estimator.")
