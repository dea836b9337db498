"""A regression that reads ../data/part-* and writes saved/, wherever it is started."""

import argparse
import glob
import json
import os
import signal
import socket
import time

import numpy as np
import tensorflow as tf

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--batch", type=int, required=True)
parser.add_argument("--steps", type=int, help="default: one pass")
parser.add_argument("--note")
parser.add_argument("--extra_dir")
parser.add_argument("--negate", action="store_true")
parser.add_argument("--double", type=bool, default=True)
parser.add_argument("--die_on", help="a host, whose rank is killed once")
flags, others = parser.parse_known_args()
host = os.environ.get("SM_CURRENT_HOST")

lines = tf.data.TextLineDataset(sorted(glob.glob("../data/part-*")))
rows = lines.map(lambda line: tf.stack(tf.decode_csv(line, [[0.0]] * 3)))
batches = rows.repeat(None if flags.steps else 1).batch(flags.batch)
table = tf.data.make_one_shot_iterator(batches).get_next()
scale = (-1.0 if flags.negate else 1.0) * (2.0 if flags.double else 1.0)
weights = tf.get_variable("weights", initializer=[[0.5], [-0.5]])
loss = tf.reduce_mean(tf.square(tf.matmul(table[:, :2], weights) - scale * table[:, 2:]))
global_step = tf.train.get_or_create_global_step()
train = tf.train.MomentumOptimizer(0.05, 0.9).minimize(loss, global_step)

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    step = session.run(global_step)
    while step < (flags.steps or np.inf):
        try:
            session.run(train)
        except tf.errors.OutOfRangeError:
            break
        step = session.run(global_step)
        print(f"step {step}", flush=True)
        if step == 3 and host and host == flags.die_on and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.02)
    os.makedirs("saved", exist_ok=True)
    tf.train.Saver().save(session, "saved/model")
    with open("saved/result.json", "w") as file:
        result = {
            "weights": session.run(weights).ravel().tolist(),
            "steps": int(step),
            "flags": vars(flags),
            "others": others,
            "names": [host, socket.gethostname(), os.environ.get("OF_THE_CONTAINER")],
        }
        json.dump(result, file)
