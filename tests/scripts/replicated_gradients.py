"""The ways from a loss to an update. Gradients are averaged by rows before anything uses them."""

import numpy as np
import tensorflow as tf
from harness import STEPS, case, dense, normal, random, squared, start, weights
from in_turn import after, averaging, gated, gradients, step
from wired_models import (
    ROWS,
    WIDTH,
    WORDS,
    descent,
    embedded,
    keras_optimizers,
    lookups,
    penalty,
    regression,
    rows_of,
    sgd,
    train,
    train_clipped,
)


@case
def compute_clip_apply():
    iterator, error = regression()
    loss, optimizer = squared(error), averaging(tf.train.AdamOptimizer(0.01))
    pairs = [(tf.clip_by_value(g, -0.02, 0.02), v) for g, v in optimizer.compute_gradients(loss)]
    return train(iterator, loss, optimizer.apply_gradients(pairs), [g for g, _ in pairs])


@case
def small_table():
    iterator, *lookup = lookups()
    return train_clipped(iterator, squared(embedded(*lookup)))


@case
def small_table_with_momentum():
    iterator, *lookup = lookups()
    loss = 0.5 * tf.reduce_sum(tf.square(embedded(*lookup)))
    return train_clipped(iterator, loss, tf.train.MomentumOptimizer(0.2, 0.9))


@case
def large_table():
    iterator, *lookup = lookups(words=500)
    return train_clipped(iterator, squared(embedded(*lookup)), tf.train.AdagradOptimizer(0.5))


@case
def table_used_twice_and_penalised():
    iterator, table, ids, y = lookups()
    error = embedded(table, ids, y) + embedded(table, ids[:, :1], y)
    return train_clipped(iterator, squared(error) + 10 * penalty())


@case
def table_tied_to_the_output():
    iterator, table, ids, _ = lookups()
    logits = tf.matmul(tf.nn.embedding_lookup(table, ids[:, 0]), table, transpose_b=True)
    return train_clipped(iterator, tf.losses.sparse_softmax_cross_entropy(ids[:, 1], logits))


@case
def rows_clipped_by_value():
    iterator, table, ids, y = lookups()
    loss = squared(embedded(table, ids, y))
    (rows,) = gradients(loss, table)
    rows = tf.IndexedSlices(tf.clip_by_value(rows.values, -0.01, 0.01), rows.indices)
    return train(iterator, loss, descent(1).apply_gradients([(rows, table)]))


@case
def sparse_batches():
    ids = random.randint(WORDS, size=(ROWS, 4)) * (random.rand(ROWS, 4) < 0.6)
    ids[:, 0] = 1
    column = tf.SparseTensor(np.argwhere(ids), ids[ids > 0], ids.shape)
    iterator, (bags, y) = rows_of(column, normal(ROWS, 2))
    pooled = tf.nn.embedding_lookup_sparse(weights(WORDS, 4), bags, None, combiner="mean")
    pooled.set_shape([None, 4])
    loss = 0.5 * tf.reduce_sum(tf.square(dense(pooled, 2) - y))
    return train_clipped(iterator, loss, distinct=True)


@case
def gradients_of_the_input():
    """A penalty on their size, and adversarial rows by their value and by their sign."""
    iterator, (x,) = rows_of(normal(ROWS, WIDTH))
    w = weights(WIDTH, 2)

    def score(rows):
        return tf.tanh(tf.matmul(rows, w))

    (slope,) = tf.gradients(tf.reduce_sum(score(x)), x)
    (push,) = tf.gradients(squared(score(x)), x)
    loss = tf.reduce_mean(score(x)) + squared(tf.reduce_sum(slope**2, 1) - 1)
    loss += squared(score(x + tf.stop_gradient(push))) + squared(score(x + 0.1 * tf.sign(push)))
    return train(iterator, loss)


@case
def penalty_on_a_variables_gradient():
    iterator, error = regression()
    slopes = tf.gradients(squared(error), tf.trainable_variables())
    return train(iterator, squared(error) + 0.3 * tf.add_n([tf.nn.l2_loss(s) for s in slopes]))


@case
def inner_step_on_the_same_batch():
    """As in MAML."""
    iterator, (x, y) = rows_of(normal(ROWS, WIDTH), normal(ROWS, 2))
    w = weights(WIDTH, 2)
    (inner,) = tf.gradients(squared(tf.tanh(tf.matmul(x, w)) - y), w)
    return train(iterator, squared(tf.tanh(tf.matmul(x, w - 0.5 * inner)) - y))


@case
def chained_gradients():
    iterator, (x, y) = rows_of(normal(ROWS, WIDTH), normal(ROWS, 2))
    hidden = dense(x, 6)
    loss, variables = squared(dense(hidden, 2) - y), tf.trainable_variables()
    upper = gradients(loss, variables[2:])
    lower = gradients(hidden, variables[:2], grad_ys=tf.gradients(loss, hidden))
    with after(*lower, *upper):
        update = descent().apply_gradients(zip(lower + upper, variables))
    return train(iterator, loss, update)


@case
def two_optimizers():
    iterator, error = regression()
    first, second = tf.trainable_variables()[:2], tf.trainable_variables()[2:]
    losses = squared(error), 0.1 * tf.nn.l2_loss(error + 1)
    both = gated(gradients(losses[0], first) + gradients(losses[1], second))
    updates = [
        tf.train.RMSPropOptimizer(0.01).apply_gradients(zip(both[:2], first)),
        descent().apply_gradients(zip(both[2:], second)),
    ]
    return train(iterator, losses[0], tf.group(updates))


@case
def update_by_hand_with_noise():
    # On one device, the run that finds the end of the data may still draw.
    iterator, error = regression(baked=True)
    loss, variables = squared(error), tf.trainable_variables()
    rate = tf.placeholder(tf.float32, [])
    updates = [
        tf.assign_sub(v, rate * (g + 0.01 * tf.random_normal(v.shape, seed=seed)))
        for seed, (g, v) in enumerate(zip(gated(gradients(loss, variables)), variables))
    ]
    return train(iterator, loss, tf.group(updates), feeds={rate: 0.1})


@case
def gradients_applied_in_python():
    """A run that fetches a variable's gradient takes N batches, as one that trains does."""
    iterator, error = regression(baked=True)
    loss, variables = squared(error), tf.trainable_variables()
    fetched, update = gradients(loss, variables), sgd(loss)
    with start() as session:
        session.run(iterator.initializer)
        for _ in range(STEPS):
            values = step(session, None, [variables, fetched])
            for variable, value, gradient in zip(variables, *values):
                variable.load(value - 0.1 * gradient, session)
            step(session, update)
        return session.run(variables)


@case
def resource_variables_and_a_keras_optimizer():
    columns = random.randint(WORDS, size=(ROWS, 3)), normal(ROWS, 4)
    iterator, (ids, y) = rows_of(*columns, baked=True)
    table, bias = weights(WORDS, 4, use_resource=True), weights(4, use_resource=True)
    loss = squared(tf.reduce_mean(tf.gather(table, ids), 1) + bias - y)
    optimizer = averaging(keras_optimizers().Adam(0.01))
    return train(iterator, loss, tf.group(optimizer.get_updates(loss, [table, bias])))
