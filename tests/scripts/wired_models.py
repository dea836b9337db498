"""Small models with their tf.data input wired in, which the cases of replicate mode share."""

import contextlib

import tensorflow as tf
from harness import STEPS, dense, normal, random, start, weights
from in_turn import after, averaged, averaging, gradients, rows_along, step

# A pass has 35 batches, of which every seventh is short. Its last step leaves a rank idle, of
# two ranks and of three.
BATCH, ROWS, REPEATS = 4, 27, 5
WIDTH, WORDS = 5, 9


def read(dataset, counted=0, axis=0):
    """Return an iterator and its batch, whose rows lie along `axis` of the column `counted`."""
    iterator = tf.data.make_initializable_iterator(dataset)
    batch = iterator.get_next()
    rows_along(tf.nest.flatten(batch)[counted], axis)
    return iterator, batch


def shuffled(*columns, baked=False):
    """With `baked`, the batch size is static and the data have no end."""
    dataset = tf.data.Dataset.from_tensor_slices(columns).shuffle(ROWS, seed=3)
    if baked:
        return dataset.repeat().batch(BATCH, drop_remainder=True)
    return dataset.batch(BATCH).repeat(REPEATS)


def rows_of(*columns, baked=False):
    return read(shuffled(*columns, baked=baked), counted=-1)


def regression(baked=False):
    iterator, (x, y) = rows_of(normal(ROWS, WIDTH), normal(ROWS, 2), baked=baked)
    return iterator, dense(dense(x, 6), 2) - y


def lookups(words=WORDS, baked=False):
    """Ids repeat within a batch, and some rows of a large table are never looked up."""
    columns = random.randint(min(words, 40), size=(ROWS, 3)), normal(ROWS, 2)
    iterator, (ids, y) = rows_of(*columns, baked=baked)
    return iterator, weights(words, 4), ids, y


def embedded(table, ids, y):
    return dense(tf.reduce_sum(tf.nn.embedding_lookup(table, ids), 1), 2) - y


def penalty():
    return 0.01 * tf.add_n([tf.nn.l2_loss(variable) for variable in tf.trainable_variables()])


def descent(rate=0.05):
    return averaging(tf.train.GradientDescentOptimizer(rate))


def keras_optimizers():
    return getattr(tf.keras.optimizers, "legacy", tf.keras.optimizers)


def sgd(loss):
    optimizer = descent()
    pairs = optimizer.compute_gradients(loss)
    with after(loss):
        return optimizer.apply_gradients(pairs)


def clipped(loss, optimizer, limit=0.05, **how):
    variables = tf.trainable_variables()
    limited, norm = tf.clip_by_global_norm(gradients(loss, variables, **how), limit)
    count = tf.train.get_or_create_global_step()
    with after(loss):
        return optimizer.apply_gradients(zip(limited, variables), count), norm


def all_variables(session):
    return session.run(tf.global_variables() + tf.local_variables())


def train(iterator, loss, update=None, fetches=(), **how):
    """Take `STEPS` steps, pass after pass. A loss that has no mark is averaged."""
    update = sgd(loss) if update is None else update
    fetches, steps = [averaged(loss), fetches], []
    with start() as session:
        while len(steps) < STEPS:
            session.run(iterator.initializer)
            with contextlib.suppress(tf.errors.OutOfRangeError):
                while len(steps) < STEPS:
                    steps.append(step(session, update, fetches, **how))
        return steps, all_variables(session)


def train_clipped(iterator, loss, optimizer=None, **how):
    update, norm = clipped(loss, optimizer or tf.train.GradientDescentOptimizer(0.5), **how)
    return train(iterator, loss, update, norm)
