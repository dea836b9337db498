"""Horovod's ways to choose a GPU, on ranks whose TensorFlow believes that it has one."""

import launching
import pytest

CHOOSES = """
import json, os
import horovod.tensorflow as hvd, tensorflow as tf
from mpi4py import MPI
from tensorflow.python.eager import context

cuda = getattr(context, "pywrap_tfe", None) or context.pywrap_tensorflow
cuda.TF_ListPhysicalDevices = lambda: [b"/physical_device:CPU:0", b"/physical_device:GPU:0"]
devices = tf.config.experimental
gpus = devices.list_physical_devices("GPU")
hvd.init()
own = hvd.local_rank()

os.environ["CUDA_VISIBLE_DEVICES"] = str(own)
for gpu in gpus:
    devices.set_memory_growth(gpu, True)
defaults = []
for choice in (gpus[own], gpus[own : own + 1], devices.get_visible_devices("GPU")[own]):
    devices.set_visible_devices(choice, "GPU")
    default = context.context().config
    defaults.append([default.device_count["GPU"], default.gpu_options.visible_device_list])

config = tf.ConfigProto()
config.gpu_options.visible_device_list = str(own)
weight = tf.Variable(0.0)
descent = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.5))
update = descent.minimize((weight - own) ** 2)
with tf.Session(config=config) as session:
    session.run(weight.initializer)
    session.run(update)
    found = {
        "weight": float(session.run(weight)),
        "count": len(gpus),
        "defaults": defaults,
        "session": session._config.gpu_options.visible_device_list,
        "variable": os.environ["CUDA_VISIBLE_DEVICES"],
    }
print(json.dumps(MPI.COMM_WORLD.allgather(found)))
"""


@pytest.mark.every_stack
def test_a_gpu_that_is_chosen_by_the_local_rank_is_the_ranks_own(forked, pretended_gpus, tmp_path):
    script = launching.write(tmp_path / "chooses.py", CHOOSES)
    env = {**pretended_gpus, "CUDA_VISIBLE_DEVICES": "2,0"}

    outcome = launching.run_forked(forked, script, options=["--mode=replicate"], env=env)

    alike = {"weight": 0.5, "count": 1, "defaults": [[1, "0"]] * 3, "session": "0"}
    assert outcome.succeeded().json() == [{**alike, "variable": number} for number in "20"]
