"""Clears, overwrites and reads back files in every usual way. Usage: OUT CLEARS."""

import multiprocessing
import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import tensorflow as tf

out = sys.argv[1]
if int(sys.argv[2]):
    shutil.rmtree(out)
    assert os.system("rm -rf shell") == 0
    tf.gfile.DeleteRecursively("gfile")
    assert sorted(os.listdir(".")) == ["train.log"]
    subprocess.run(["/bin/sh", "-c", "echo child >> train.log"], env={}, check=True)
    with open("train.log") as log:
        assert log.read() == "the user's train.logchild\n"
    with multiprocessing.Manager() as manager:
        assert list(manager.list([1])) == [1]
os.makedirs(out, exist_ok=True)

rows = np.random.RandomState(0).randn(64, 4).astype("float32")
batch = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices(rows).repeat().batch(8))
weights = tf.get_variable("weights", initializer=np.ones([4, 1], "float32"))
loss = tf.reduce_mean(tf.square(tf.matmul(batch.get_next(), weights)))
train, saver = tf.train.GradientDescentOptimizer(0.01).minimize(loss), tf.train.Saver()

with tf.Session() as session, tf.summary.FileWriter(out, session.graph):
    session.run(weights.initializer)
    while True:
        saver.save(session, f"{out}/model")
        saver.restore(session, tf.train.latest_checkpoint(out))
        own = f"{out}/{os.getpid()}.h5"
        with h5py.File(own, "w") as file:
            file["weights"] = session.run(weights)
        with h5py.File(own, "r") as file:
            assert (file["weights"][:] == tf.train.load_variable(out, "weights")).all()
        print("read back", flush=True)
        session.run(train)
