"""Writes short scripts that every rank runs, and collects what each rank has to tell."""

import json
import textwrap

import launching

# Only rank 0 is heard, so `tell` leaves each rank's results in a file.
_PRELUDE = """
import gc, json, os, sys, time
import numpy as np
from mpi4py import MPI

RANK = MPI.COMM_WORLD.rank

def tell(value):
    with open(f"{RANK}.json", "w") as file:
        json.dump(value, file)
"""
# The first step reads the rows 0 to 3, the second 4 to 7, and so on. Rank 1 gets the last two.
MODEL = """
import tensorflow as tf

rows = tf.data.Dataset.range(40).batch(2).repeat()
row = tf.data.make_one_shot_iterator(rows).get_next()
w = tf.Variable(0.0, name="weight")
loss = tf.reduce_mean(tf.square(w - tf.cast(row, tf.float32)))
update = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
session = tf.Session()
session.run(w.initializer)
"""


def script(directory, body, model=MODEL, first=""):
    source = first + _PRELUDE + model + textwrap.dedent(body)
    return launching.write(directory / "train.py", source)


def replicate(path, launch=launching.run, options=(), **how):
    return launch(path, options=["--mode", "replicate", *options], cwd=path.parent, **how)


def told(directory):
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in (0, 1)]
