"""Neural graph collaborative filtering, each step of which propagates over all users and items."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
import zoo_loop

PAIRS, USERS, ITEMS, WIDTH, LAYERS = 200_000, 6040, 3706, 64, 3
# The paper's own program cuts the matrix into so many.
FOLDS = 100


def folds_of(users: np.ndarray, items: np.ndarray) -> list[tf.SparseTensor]:
    """The adjacency matrix, with each row divided by its sum."""
    nodes = USERS + ITEMS
    pairs = np.stack([users, USERS + items], 1)
    edges = np.unique(np.concatenate([pairs, pairs[:, ::-1]]), axis=0)
    weights = (1 / np.bincount(edges[:, 0])[edges[:, 0]]).astype(np.float32)
    folds = []
    for rows in np.array_split(np.arange(nodes), FOLDS):
        own = (edges[:, 0] >= rows[0]) & (edges[:, 0] <= rows[-1])
        folds.append(tf.SparseTensor(edges[own] - [rows[0], 0], weights[own], [len(rows), nodes]))
    return folds


def build(batch_size: int, random: np.random.RandomState) -> zoo_loop.Step:
    pairs = random.randint(USERS, size=PAIRS), random.randint(ITEMS, size=PAIRS)
    folds = folds_of(*pairs)
    tables = tf.get_variable("users", [USERS, WIDTH]), tf.get_variable("items", [ITEMS, WIDTH])
    own = tf.concat(tables, 0)
    layers = [own]
    for _ in range(LAYERS):
        near = tf.concat([tf.sparse_tensor_dense_matmul(fold, own) for fold in folds], 0)
        messages = (tf.layers.dense(x, WIDTH, tf.nn.leaky_relu) for x in (near, near * own))
        own = tf.nn.dropout(tf.add(*messages), rate=0.1)
        layers.append(tf.nn.l2_normalize(own, 1))
    of_users, of_items = tf.split(tf.concat(layers, 1), [USERS, ITEMS])
    ids = [tf.placeholder(tf.int32, [None]) for _ in ("user", "liked", "other")]
    user, liked, other = map(tf.nn.embedding_lookup, (of_users, of_items, of_items), ids)
    loss = tf.reduce_mean(tf.nn.softplus(tf.reduce_sum(user * (other - liked), 1)))
    loss += 1e-5 * sum(map(tf.nn.l2_loss, (user, liked, other))) / batch_size
    update = tf.train.AdamOptimizer(1e-4).minimize(loss)
    batches = zoo_loop.batches(batch_size, *pairs, random.randint(ITEMS, size=PAIRS))

    def step(session: tf.Session) -> float:
        return session.run([loss, update], dict(zip(ids, next(batches))))[0]

    return step


if __name__ == "__main__":
    zoo_loop.main(build, batch_size=1024)
