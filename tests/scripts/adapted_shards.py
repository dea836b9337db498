"""Shards of the adapter API. A case that trains returns how often it has used each row."""

import din_parallel as dp

dp.init()

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from harness import case, main, start  # noqa: E402

ROWS = 43


def numbers():
    tf.set_random_seed(None)
    return tf.data.Dataset.range(ROWS)


def uses(dataset):
    ids = tf.data.make_one_shot_iterator(dataset.batch(4)).get_next()
    weights = tf.Variable(tf.zeros([ROWS]))
    optimizer = dp.DistributedOptimizer(tf.train.GradientDescentOptimizer(1.0))
    update = optimizer.minimize(-tf.reduce_mean(tf.gather(weights, ids)))
    counts = np.zeros(ROWS)
    with start() as session:
        try:
            while True:
                before = session.run(weights)
                session.run(update)
                change = session.run(weights) - before
                # A step moves its rows by 1 in all, so one that is there twice stands out.
                counts += np.round(change / change[change > 0].min())
        except tf.errors.OutOfRangeError:
            return counts.tolist()


@case
def shuffled_after_the_shard():
    return uses(dp.shard(numbers()).shuffle(ROWS))


@case
def shuffled_before_the_shard():
    return uses(dp.shard(numbers().shuffle(ROWS)))


@case
def seeded_by_rank_before_the_shard():
    return uses(dp.shard(numbers().shuffle(ROWS, seed=1 + dp.rank())))


@case
def seeded_by_rank_without_a_shard():
    return uses(numbers().shuffle(ROWS, seed=1 + dp.rank()))


@case
def fetched_into_python():
    dataset = dp.shard(numbers().shuffle(ROWS, seed=1 + dp.rank())).batch(7)
    ids, seen = tf.data.make_one_shot_iterator(dataset).get_next(), []
    with start() as session:
        try:
            while True:
                seen += session.run(ids).tolist()
        except tf.errors.OutOfRangeError:
            return seen


@case
def columns_of_one_table():
    words = [str(row % 2) if dp.rank() else "01"[row % 2] for row in range(ROWS)]
    layout = np.asfortranarray if dp.rank() else np.ascontiguousarray
    return dp.shard(words), dp.shard(layout(np.arange(2 * ROWS).reshape(-1, 2))).tolist()


@case
def arrays_after_the_chief_has_looked_for_a_checkpoint():
    if dp.is_chief():
        tf.train.latest_checkpoint(".")
    return [dp.shard(list(range(start, start + 4))) for start in (0, 4)]


@case
def skipped_after_the_shard():
    return uses(dp.shard(numbers()).skip(5))


@case
def array_in_another_order():
    return dp.shard(np.random.RandomState(dp.rank()).permutation(ROWS))


@case
def list_of_other_rows():
    return dp.shard([{"id": row + dp.rank()} for row in range(ROWS)])


if __name__ == "__main__":
    main()
