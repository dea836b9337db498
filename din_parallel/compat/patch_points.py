"""Where each version of TensorFlow keeps what din-parallel patches."""

from typing import List, Sequence, Tuple

from din_parallel.compat.patching import KERAS_3, NEWEST, Target, Version, in_core, patch
from din_parallel.compat.standalone_keras.library import PACKAGE as KERAS_2_2

__all__ = ["patch"]


def _core(modules: Sequence[str], *attributes: str, since: Version = ()) -> List[Target]:
    return [Target(in_core(*(f"{m}:{name}" for m in modules)), since) for name in attributes]


def _keras(*places: str, in_keras_too: Sequence[str] = ()) -> List[Target]:
    """Keras has been part of TensorFlow, then the package `keras`, and then `tf_keras`."""

    def under(*prefixes: str) -> Tuple[str, ...]:
        return tuple(f"{prefix}.{place}" for prefix in prefixes for place in places)

    return [
        Target(in_core(*under("keras")), before=(2, 6)),
        Target((*under("keras.src", "keras"), *in_keras_too), (2, 6), KERAS_3, "keras"),
        Target(under("tf_keras.src"), package="tf_keras"),
    ]


def _keras_of_tf2(place: str) -> List[Target]:
    """It is looked for once the package that holds its module has been imported."""
    package = place.partition(":")[0].rpartition(".")[0]
    return [
        Target((f"{keras}.{place}",), before=before, package=f"{keras}.{package}")
        for keras, before in [("keras", KERAS_3), ("tf_keras", NEWEST)]
    ]


def _standalone_keras(*places: str) -> List[Target]:
    """On TensorFlow 1 it is the package `keras`, and on 2 the toolkit's copy of that."""
    return [
        Target(tuple(f"{package}.{place}" for place in places), (), before, package)
        for package, before in [("keras", (2, 0)), (KERAS_2_2, NEWEST)]
    ]


def _keras_model(method: str) -> List[Target]:
    places = f"engine.training:Model.{method}", f"engine.network:Network.{method}"
    return [*_keras(*places), *_standalone_keras(*places, f"engine.topology:Container.{method}")]


def _keras_saving(function: str) -> List[Target]:
    in_2_11 = [f"keras.saving.legacy.save:{function}"]
    return [
        *_keras(f"saving.saving_api:{function}", f"saving.save:{function}", in_keras_too=in_2_11),
        *_standalone_keras(f"engine.saving:{function}", f"models:{function}"),
    ]


def _keras_logger(method: str) -> List[Target]:
    place = f"callbacks:CSVLogger.{method}"
    return [*_keras(place), *_standalone_keras(place)]


def _keras_optimizer(method: str) -> List[Target]:
    folders = ("optimizers.legacy", "optimizers.optimizer_v2", "optimizer_v2")
    return _keras(*(f"{folder}.optimizer_v2:OptimizerV2.{method}" for folder in folders))


def _estimator(*places: str) -> List[Target]:
    package = "tensorflow_estimator"
    return [Target((f"{package}.python.estimator.{p}",), package=package) for p in places]


_MANAGEMENT = ["checkpoint.checkpoint_management", "training.checkpoint_management"]
_TRACKING = ["checkpoint.checkpoint", "training.tracking.util"]
_HOOKS = ["training.basic_session_run_hooks"]
_PROJECTORS = ["tensorboard.plugins.projector", "tensorflow.contrib.tensorboard.plugins.projector"]

DEFAULT_CONFIG = _core(["eager.context"], "Context.config")
# All of `tf.config` asks these, however early the script has imported it.
GPU_LISTS = _core(["eager.context"], "Context.list_physical_devices", "Context.get_visible_devices")
DEVICE_LISTING = _core(["client.device_lib"], "list_local_devices")
GRADIENTS = _core(["ops.gradients_util"], "_GradientsHelper")
APPLY_GRADIENTS = [
    *_core(["training.optimizer"], "Optimizer.apply_gradients"),
    *_keras_optimizer("apply_gradients"),
]
KERAS_LEARNING_RATE = _keras_optimizer("_decayed_lr")

# Each with the attributes in which its object remembers what it has written.
RECORD_KEEPERS = [
    (_core(["training.saver"], "Saver.save")[0], ["_last_checkpoints"]),
    (_core(_MANAGEMENT, "CheckpointManager.save")[0], ["_latest_checkpoint", "_maybe_delete"]),
]
WRITERS = [
    *_core(["framework.graph_io"], "write_graph"),
    *_core(_MANAGEMENT, "remove_checkpoint", "update_checkpoint_state"),
    *_core(_TRACKING, "CheckpointV1.save", "CheckpointV1.write"),
    *_core(
        ["saved_model.builder_impl"],
        "_SavedModelBuilder.__init__",
        "_SavedModelBuilder.save",
        "SavedModelBuilder.add_meta_graph",
        "SavedModelBuilder.add_meta_graph_and_variables",
    ),
    *_keras_model("save"),
    *_keras_model("save_weights"),
    *_keras_saving("save_model"),
    *_estimator(
        "estimator:Estimator._export_all_saved_models",
        "training:_TrainingExecutor._Evaluator._export_eval_result",
    ),
]
READERS = [
    *_core(_MANAGEMENT, "get_checkpoint_state", "latest_checkpoint", "checkpoint_exists_internal"),
    *_core(_MANAGEMENT, "get_checkpoint_mtimes"),
    *_core(["training.checkpoint_utils"], "_get_checkpoint_filename"),
    *_core(["framework.meta_graph"], "read_meta_graph_file"),
    *_core(["saved_model.loader_impl"], "parse_saved_model", "maybe_saved_model_directory"),
    *_estimator("early_stopping:read_eval_metrics"),
]
CHECKPOINT_OPENERS = _core(
    ["training.py_checkpoint_reader", "pywrap_tensorflow"], "NewCheckpointReader"
)
# Each with the position of its path among its arguments.
FILE_LOADERS = [
    *((target, 1) for target in _keras_model("load_weights")),
    *((target, 0) for target in _keras_saving("load_model")),
]
LOGGERS = [
    *_keras_logger("on_train_begin"),
    *_keras_logger("on_epoch_end"),
    *_keras_logger("on_train_end"),
    *_core(_HOOKS, "ProfilerHook._save"),
    *(Target((f"{module}:visualize_embeddings",), package=module) for module in _PROJECTORS),
]
EVENT_WRITER = _core(["summary.writer.writer"], "EventFileWriter")
KERAS_PROFILER = _keras("callbacks_v1:TensorBoard.__init__")
HOOK_CLOCK = _core(_HOOKS, "time")
HOOK_TIMER = _core(_HOOKS, "SecondOrStepTimer.should_trigger_for_step")
KERAS_STEP_COUNTER = _keras(
    "engine.training_utils_v1:infer_steps_for_dataset",
    "engine.training_utils:infer_steps_for_dataset",
)
KERAS_STATE_TUPLE = _keras_of_tf2("src.layers.rnn.legacy_cells:LSTMStateTuple")
KERAS_COSINE_LOSS = _keras_of_tf2("src.losses:cosine_similarity")
KERAS_UTILS = _keras_of_tf2("api._v1.keras.utils")
# The modules that build a recurrent cell in a scope of its own.
KERAS_CELL_BACKENDS = [
    *_keras_of_tf2("src.layers.rnn.base_rnn:backend"),
    *_keras_of_tf2("src.layers.rnn.stacked_rnn_cells:backend"),
]
