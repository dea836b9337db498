"""Many steps of a tiny model, with a dense and a sparse gradient.

python long_run.py STEPS STEPS_BETWEEN_LINES [BYTES_TO_LEAK_IN_A_STEP]
"""

import sys

import numpy as np
import tensorflow as tf

steps, steps_between_lines, leak = map(int, [*sys.argv, 0][1:4])
ids = tf.data.make_one_shot_iterator(
    tf.data.Dataset.from_tensor_slices(np.arange(100)).repeat().batch(4)
).get_next()
rate = tf.placeholder(tf.float32, [])
rows = tf.gather(tf.Variable(tf.ones([100, 2])), ids)
loss = tf.reduce_mean(tf.square(tf.matmul(rows, tf.Variable(tf.ones([2, 1]))) - 1))
update = tf.train.GradientDescentOptimizer(rate).minimize(loss, tf.train.create_global_step())
leaked = []
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for step in range(1, steps + 1):
        session.run([update, loss], {rate: 0.01})
        if leak:
            leaked.append(b"x" * leak)
        if step % steps_between_lines == 0:
            print("step", step, flush=True)
