"""Lets `multi_gpu_model` build its towers on a rank, to which every GPU means its own one."""

import functools
from typing import Any

from din_parallel.compat import seam


def allow(keras: Any) -> None:
    module = keras.utils.multi_gpu_utils
    build = module.multi_gpu_model

    @functools.wraps(build)
    def multi_gpu_model(model: Any, gpus: Any = None, *given: Any, **named: Any) -> Any:
        from unittest import mock

        devices = module._get_available_devices()
        is_rank = seam.stand_in_of(keras.backend.get_session()) is not None
        if gpus and is_rank and any(":GPU:" in name for name in devices):
            numbers = range(gpus) if isinstance(gpus, int) else gpus
            devices += [f"/device:GPU:{number}" for number in numbers]
        with mock.patch.object(module, "_get_available_devices", lambda: devices):
            return build(model, gpus, *given, **named)

    keras.utils.multi_gpu_model = module.multi_gpu_model = multi_gpu_model
