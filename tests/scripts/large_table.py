"""A click model that is mostly one table. It goes on from its own checkpoint, if it has one.

python large_table.py ROWS STEPS [HABIT ...]
"""

import json
import os
import signal
import sys

import numpy as np
import tensorflow as tf

rows, steps, habits = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
tf.set_random_seed(1)
count = tf.train.get_or_create_global_step()
ids = np.random.RandomState(0).zipf(1.1, (4096, 8)) % rows
batch = int(os.environ.get("BATCH", 64))
first = tf.placeholder(tf.int64, [])
iterator = tf.data.make_initializable_iterator(
    tf.data.Dataset.from_tensor_slices(ids).skip(first).batch(batch)
)
features = tf.placeholder_with_default(iterator.get_next(), [None, 8])
table = tf.get_variable("table", [rows, 64], initializer=tf.truncated_normal_initializer(0, 0.1))
weights = tf.get_variable("weights", [8 * 64, 1])
scores = tf.matmul(tf.reshape(tf.nn.embedding_lookup(table, features), [-1, 8 * 64]), weights)
if "pools" in habits:
    places = tf.where(tf.ones_like(features, tf.bool))
    bags = tf.SparseTensor(
        places, tf.reshape(features, [-1]), tf.shape(features, out_type=tf.int64)
    )
    scores = tf.matmul(tf.nn.embedding_lookup_sparse(table, bags, None), weights[:64])
loss = tf.reduce_mean(tf.square(scores - 1))
optimizer = (
    tf.train.AdamOptimizer(0.01, epsilon=1e-4)
    if "adam" in habits
    else tf.train.AdagradOptimizer(0.1)
)
update = optimizer.minimize(loss, count)
if "averages" in habits:
    with tf.control_dependencies([update]):
        update = tf.train.ExponentialMovingAverage(0.5).apply([table])
saver = tf.train.Saver()

with tf.Session() as session:
    if "saves" in habits and tf.train.latest_checkpoint("out"):
        saver.restore(session, tf.train.latest_checkpoint("out"))
    else:
        session.run(tf.global_variables_initializer())
    session.run(iterator.initializer, {first: 64 * session.run(count)})
    losses = []
    for step in range(steps):
        losses.append(float(session.run([loss, update])[0]))
        if os.environ.get("KILL_AFTER") == str(step):
            os.kill(os.getpid(), signal.SIGKILL)
    found = {"losses": losses, "scores": session.run(scores, {features: ids[:3]}).ravel().tolist()}
    found["rows"] = session.run(tf.gather(table, [0, 1, rows - 1])).ravel().tolist()
    if "saves" in habits:
        saver.save(session, "out/model", count)
    if "reads" in habits:
        session.run(tf.global_variables())
print(json.dumps(found))
