"""A click model with a table of a million rows, all of which Adam updates in each step."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
import zoo_loop

FIELDS = 20


def build(
    batch_size: int, random: np.random.RandomState, rows: int = 1_000_000, width: int = 32
) -> zoo_loop.Step:
    ids = tf.placeholder(tf.int32, [None, FIELDS])
    clicks = tf.placeholder(tf.float32, [None])
    embedded = tf.nn.embedding_lookup(tf.get_variable("table", [rows, width]), ids)
    features = tf.layers.dense(tf.layers.flatten(embedded), 128, activation=tf.nn.relu)
    loss = tf.losses.sigmoid_cross_entropy(clicks, tf.layers.dense(features, 1)[:, 0])
    update = tf.train.AdamOptimizer().minimize(loss)

    def step(session: tf.Session) -> float:
        drawn = random.zipf(1.1, (batch_size, FIELDS)) % rows
        return session.run([loss, update], {ids: drawn, clicks: random.rand(batch_size) > 0.5})[0]

    return step


if __name__ == "__main__":
    zoo_loop.main(build, batch_size=1024)
