"""A regression that runs up to a global step: deployed.py STEPS BATCH [ANYTHING...]"""

import json
import os
import sys
import time

import numpy as np
import tensorflow as tf

steps, batch = map(int, sys.argv[1:3])
rows = np.random.RandomState(0).normal(size=(48, 4)).astype(np.float32)
dataset = tf.data.Dataset.from_tensor_slices(rows).repeat().batch(batch)
table = tf.data.make_one_shot_iterator(dataset).get_next()
weights = tf.get_variable("weights", initializer=[[0.5], [-0.5], [1.0]])
loss = tf.reduce_mean(tf.square(tf.matmul(table[:, :3], weights) - table[:, 3:]))
global_step = tf.train.get_or_create_global_step()
train = tf.train.MomentumOptimizer(0.05, 0.9).minimize(loss, global_step)

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    while session.run(global_step) < steps:
        session.run(train)
        print(f"step {session.run(global_step)}", flush=True)
        time.sleep(0.02)
    result = {
        "weights": session.run(weights).ravel().tolist(),
        "arguments": sys.argv[3:],
        "cwd": os.getcwd(),
        "greeting": os.environ.get("GREETING"),
    }
print("result", json.dumps(result))
