"""The script behind the checkpoints and the run reports in tests/fixtures/v1. Usage: STEPS.

It has what a manifest records: a partitioned variable, optimizer state, weights that are loaded
from Python, and a run between the steps. The fixtures fit it only as long as it is not changed.
"""

import json
import sys

import numpy as np
import tensorflow as tf

ids = np.array([0, 3, 1, 2, 2, 0, 3, 1])
dataset = tf.data.Dataset.from_tensor_slices((ids, np.float32(ids % 3))).repeat().batch(8)
rows, labels = tf.data.make_one_shot_iterator(dataset).get_next()
halves = tf.fixed_size_partitioner(2)
kernel = tf.get_variable("kernel", [2, 1], initializer=tf.ones_initializer(), partitioner=halves)
table = tf.Variable(tf.zeros([4, 2]), name="table")
bias = tf.Variable([0.0], name="bias", use_resource=True)
rate = tf.Variable(0.1, trainable=False, name="rate")
step = tf.train.get_or_create_global_step()
scores = tf.matmul(tf.gather(table, rows), kernel) + bias
loss = tf.reduce_mean(tf.square(scores[:, 0] - labels))
train = tf.train.AdamOptimizer(rate).minimize(loss, step)
decay = tf.assign(rate, rate * 0.9, name="decay")

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    table.load(np.arange(8).reshape(4, 2) / 8, session)
    first = int(session.run(step))
    for _ in range(first, int(sys.argv[1])):
        session.run(train)
        session.run(decay)
    values = session.run({variable.op.name: variable for variable in tf.global_variables()})
print(json.dumps({"first": first, "values": {n: v.tolist() for n, v in values.items()}}))
