"""Trains until its global step reaches --steps, never saves, and prints its variables.

The global step chooses each batch, so a resumed run must end where an unbroken one does.
All ranks of replicate mode together take the rows that one process takes.
"""

import argparse
import json
import os
import subprocess
import time

import numpy as np
import tensorflow as tf

import din_parallel

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--slow_from", type=int, default=10**9, help="say 'ready' there, and dawdle")
parser.add_argument("--until", default="", help="a file that ends the dawdling")
parser.add_argument("--ballast", type=int, default=1, help="elements of a further variable")
parser.add_argument("--child", action="store_true")
flags = parser.parse_args()
din_parallel.init()
rank, size = din_parallel.rank(), din_parallel.size()

if flags.child:
    subprocess.Popen(["sleep", "600"], preexec_fn=os.getpid)
start = np.random.RandomState(0)
rows = tf.placeholder(tf.float64, [None, 3])
hidden = tf.tanh(tf.matmul(rows, tf.Variable(start.randn(3, 4), name="first")))
output = tf.matmul(hidden, tf.Variable(start.randn(4, 1), name="second", use_resource=True))
ballast = tf.Variable(tf.zeros([flags.ballast]), name="ballast", trainable=False)
step = tf.train.get_or_create_global_step()
train = tf.train.AdamOptimizer(0.01).minimize(tf.reduce_mean(tf.square(output - rows[:, :1])), step)
shown = {v.op.name: v for v in tf.global_variables() if v is not ballast}

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for now in range(int(session.run(step)), flags.steps):
        if now == flags.slow_from:
            print("ready", flush=True)
        if now >= flags.slow_from and not os.path.exists(flags.until):
            time.sleep(0.1)
        session.run(train, {rows: np.random.RandomState(now).randn(8, 3)[rank::size]})
    values = {name: value.tolist() for name, value in session.run(shown).items()}
print(json.dumps({"values": values}))
