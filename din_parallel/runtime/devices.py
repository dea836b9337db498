"""Give each rank its own GPU, and hold it to that one."""

import os
import socket
from typing import Any, Dict, NamedTuple, Optional

from din_parallel.compat.patching import Target, tensorflow_version, when_imported
from din_parallel.errors import ToolkitError, say
from din_parallel.runtime import gpus
from din_parallel.runtime.world import World

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_ORDER = "CUDA_DEVICE_ORDER"
_OR_THE_CPU = f"To train on the CPU, set {_VISIBLE}= (empty)."


class Device(NamedTuple):
    """What a rank computes on: a GPU as `CUDA_VISIBLE_DEVICES` names it, or None for the CPU."""

    gpu: Optional[str]
    communicates: bool

    def before_session(self) -> None:
        """Fail if the GPU is unusable, where TensorFlow would carry on with the CPU."""
        if self.gpu is None:
            return
        os.environ[_VISIBLE] = self.gpu  # Undoes a direct `os.putenv`.
        require_tensorflow_gpu()
        if self.communicates:
            require_nccl()


def claim(world: World) -> Device:
    """Take the GPU of this local rank. Collective: every rank raises the same error."""
    host = socket.gethostname()
    gpu = failure = None
    try:
        granted = gpus.granted(os.environ)
        if granted:
            gpu = gpus.choose(granted, world.local_rank, world.local_size, host)
    except ToolkitError as error:
        failure = error
    claims = world.allgather((failure, host, gpu))
    for failure, _, _ in claims:
        if failure:
            raise failure
    without = sorted({host for _, host, taken in claims if taken is None})
    if without and any(taken for _, _, taken in claims):
        raise ToolkitError(
            f"some hosts have GPUs, but none is granted on {', '.join(without)}. "
            f"Use hosts of one kind. {_OR_THE_CPU}"
        )
    if gpu is not None:
        # A GPU's number means the same on every rank only while they count in one order.
        _pin_variables({_VISIBLE: gpu, _ORDER: os.environ.get(_ORDER, "FASTEST_FIRST")})
    elif _VISIBLE in os.environ:
        _pin_variables({_VISIBLE: os.environ[_VISIBLE]})
    return Device(gpu, communicates=world.size > 1)


def forbid_tf32() -> None:
    """TF32 rounds as coarsely as the step test allows. This overrules any setting of the script."""
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    when_imported(Target(("tensorflow",)), lambda tensorflow, _: _turn_off_tf32(tensorflow))


def _turn_off_tf32(tensorflow: Any) -> None:
    if tensorflow_version() >= (2, 4):
        tensorflow.config.experimental.enable_tensor_float_32_execution(False)


def require_tensorflow_gpu() -> None:
    import tensorflow as tf

    if tf.config.experimental.list_physical_devices("GPU"):
        return
    cure = (
        "cannot load its CUDA libraries or reach the driver. Install the CUDA and cuDNN that it "
        "was built with"
        if tf.test.is_built_with_cuda()
        else "was built without CUDA. Install `tensorflow[and-cuda]` (for 1.15, `tensorflow-gpu`)"
    )
    raise ToolkitError(
        f"{socket.gethostname()} has a GPU granted, but TensorFlow {tf.__version__} {cure}, "
        f"then run `din-parallel setup`. {_OR_THE_CPU}"
    )


def require_nccl() -> None:
    import horovod.tensorflow as hvd

    if not hvd.nccl_built():
        raise ToolkitError(
            f"{socket.gethostname()} has a GPU granted, but Horovod was built without NCCL. "
            f"Run `din-parallel setup --device gpu`. {_OR_THE_CPU}"
        )


def _pin_variables(settings: Dict[str, str]) -> None:
    """Set variables for good.

    CUDA reads them at its first use, which may be a device listing long before any session,
    so a script's own assignment must never take effect.
    """
    os.environ.update(settings)
    overridden = set()

    class PinnedEnvironment(os._Environ):
        def __setitem__(self, name: Any, value: Any) -> None:
            pinned = settings.get(name, value)
            if name == _VISIBLE and value != pinned and value not in overridden:
                overridden.add(value)
                say(f"the script sets {name}={value}; this rank keeps {name}={pinned}")
            super().__setitem__(name, pinned)

        def __delitem__(self, name: Any) -> None:
            super().__delitem__(name)
            if name in settings:
                os.putenv(name, settings[name])

    os.environ.__class__ = PinnedEnvironment
