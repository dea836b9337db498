"""Prints the sizes and the cores of the thread pools that sessions start."""

import json
import os
import time

import tensorflow as tf


def threads():
    return {int(task): os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")}


# Makes TensorFlow set up its devices before any session.
tf.data.make_one_shot_iterator(tf.data.Dataset.range(3).map(lambda x: x + 1))
result = {}
for name, wish in [
    ("default", {}),
    ("own", {"intra_op_parallelism_threads": 3, "inter_op_parallelism_threads": 5}),
]:
    before = threads()
    session = tf.Session(config=tf.ConfigProto(**wish))
    session.run(tf.constant(1))
    time.sleep(0.5)  # Now and then there is also a thread that ends by itself, and is no pool's.
    started = [sorted(cores) for task, cores in threads().items() if task not in before]
    config = session._config
    sizes = [config.intra_op_parallelism_threads, config.inter_op_parallelism_threads]
    result[name] = [*sizes, started]
print(json.dumps({**result, "script": sorted(os.sched_getaffinity(0))}))
