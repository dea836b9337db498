"""Where each TensorFlow keeps the functions that replicate mode and `bench` patch.

A target is `module:attribute`. Those that a stack lacks are never imported, and so never patched.
"""

import functools
from typing import Any, Callable, List, Sequence

import wrapt

_PATCHED = "_din_parallel_patched"


def _in(modules: Sequence[str], *attributes: str) -> List[str]:
    return [f"{module}:{attribute}" for module in modules for attribute in attributes]


def _core(*modules: str) -> List[str]:
    return [f"{top}.python.{name}" for name in modules for top in ("tensorflow", "tensorflow_core")]


def _keras(of_tf1: str, of_tf2: str) -> List[str]:
    return [*_core(f"keras.{of_tf1}"), f"keras.src.{of_tf2}", f"tf_keras.src.{of_tf2}"]


_ESTIMATOR = "tensorflow_estimator.python.estimator"
_MANAGEMENT = _core("training.checkpoint_management", "checkpoint.checkpoint_management")
_MODEL = {
    "Network": _core("keras.engine.network"),
    "Model": ["keras.src.engine.training", "tf_keras.src.engine.training"],
}
_SAVING = _keras("saving.save", "saving.saving_api")

# Each with the attributes in which its object remembers what it has written.
RECORD_KEEPERS = [
    *((t, ["_last_checkpoints"]) for t in _in(_core("training.saver"), "Saver.save")),
    *(
        (target, ["_latest_checkpoint", "_maybe_delete"])
        for target in _in(_MANAGEMENT, "CheckpointManager.save")
    ),
]
WRITERS = [
    *_in(_core("framework.graph_io"), "write_graph"),
    *_in(_MANAGEMENT, "remove_checkpoint", "update_checkpoint_state"),
    *_in(_core("training.tracking.util", "checkpoint.checkpoint"), "CheckpointV1.save"),
    *_in(_core("training.tracking.util", "checkpoint.checkpoint"), "CheckpointV1.write"),
    *_in(
        _core("saved_model.builder_impl"),
        *(f"_SavedModelBuilder.{name}" for name in ("__init__", "save")),
        *(f"SavedModelBuilder.add_meta_graph{rest}" for rest in ("", "_and_variables")),
    ),
    *(
        t
        for name, where in _MODEL.items()
        for t in _in(where, f"{name}.save", f"{name}.save_weights")
    ),
    *_in(_SAVING, "save_model"),
    f"{_ESTIMATOR}.estimator:Estimator._export_all_saved_models",
    f"{_ESTIMATOR}.training:_TrainingExecutor._Evaluator._export_eval_result",
]
# Those of TensorFlow 2's own API, which a TF1 script can reach too.
V2_WRITERS = [
    *_in(_MANAGEMENT, "update_checkpoint_state_internal"),
    *_in(_core("training.tracking.util", "checkpoint.checkpoint"), "Checkpoint.save"),
    *_in(_core("training.tracking.util", "checkpoint.checkpoint"), "Checkpoint.write"),
    *_in(_core("saved_model.save"), "save", "save_and_return_nodes"),
    *_in(_core("keras.saving.saved_model_experimental"), "export_saved_model"),
]
GRAPH_EVENT_WRITERS = _in(_core("ops.gen_summary_ops"), "create_summary_file_writer")
CHECKPOINT_EVALUATOR = [
    f"{_ESTIMATOR}.training:_NewCheckpointListenerForEvaluate.{name}"
    for name in ("after_save", "end")
]
READERS = [
    *_in(_MANAGEMENT, "get_checkpoint_state", "latest_checkpoint", "checkpoint_exists_internal"),
    *_in(_MANAGEMENT, "get_checkpoint_mtimes"),
    *_in(_core("training.checkpoint_utils"), "_get_checkpoint_filename"),
    *_in(_core("framework.meta_graph"), "read_meta_graph_file"),
    *_in(_core("saved_model.loader_impl"), "parse_saved_model", "maybe_saved_model_directory"),
    f"{_ESTIMATOR}.early_stopping:read_eval_metrics",
]
CHECKPOINT_OPENERS = _in(
    _core("pywrap_tensorflow", "training.py_checkpoint_reader"), "NewCheckpointReader"
)
# Each with the position of its path among its arguments.
FILE_LOADERS = [
    *((t, 1) for name, where in _MODEL.items() for t in _in(where, f"{name}.load_weights")),
    *((target, 0) for target in _in(_SAVING, "load_model")),
]
LOGGERS = [
    *_in(
        _keras("callbacks", "callbacks"),
        *(f"CSVLogger.on_{event}" for event in ("train_begin", "epoch_end", "train_end")),
    ),
    *_in(_core("training.basic_session_run_hooks"), "ProfilerHook._save"),
    *_in(
        ["tensorboard.plugins.projector", "tensorflow.contrib.tensorboard.plugins.projector"],
        "visualize_embeddings",
    ),
]
EVENT_WRITER = _in(_core("summary.writer.writer"), "EventFileWriter")
KERAS_PROFILER = _in(_keras("callbacks_v1", "callbacks_v1"), "TensorBoard.__init__")
HOOK_CLOCK = _in(_core("training.basic_session_run_hooks"), "time")
KERAS_STEP_COUNTER = _in(
    _keras("engine.training_utils", "engine.training_utils_v1"), "infer_steps_for_dataset"
)


def patch(targets: Any, replace: Callable[[Any], Any], purpose: str = "") -> None:
    """Replace each target as soon as its module has been imported, before others copy it.

    A target is replaced once for each `purpose`.
    """
    for target in [targets] if isinstance(targets, str) else targets:
        module, _, path = target.partition(":")
        wrapt.register_post_import_hook(functools.partial(_apply, path, replace, purpose), module)


def _apply(path: str, replace: Callable[[Any], Any], purpose: str, module: Any) -> None:
    *owners, name = path.split(".")
    owner = functools.reduce(lambda outer, inner: getattr(outer, inner, None), owners, module)
    # TensorFlow 1.15 may show one module under two names, and TensorFlow 2 has empty old ones.
    done = vars(module).setdefault(_PATCHED, set())
    if (path, purpose) not in done and hasattr(owner, name):
        done.add((path, purpose))
        setattr(owner, name, replace(getattr(owner, name)))
