"""The ways in which batches reach a model."""

import itertools
import os
import tempfile

import numpy as np
import tensorflow as tf
from harness import (
    STEPS,
    case,
    dense,
    floats,
    main,
    normal,
    random,
    sgd,
    squared,
    start,
    train,
    weights,
)

WORDS = ["red", "green", "blue", "grey"]


def rows(count=23):
    return tf.data.Dataset.from_tensor_slices((normal(count, 3), normal(count, 2)))


def fit(x, y):
    return squared(dense(dense(x, 8), 2) - y)


def no_feeds(_):
    return {}


def until_the_end(session, fetches, feeds=None):
    results = []
    try:
        while True:
            results.append(session.run(fetches, feeds)[1:])
    except tf.errors.OutOfRangeError:
        return results


@case
def one_shot_iterator_to_the_end_of_the_data():
    x, y = rows().shuffle(9, seed=2).batch(11).repeat(17).make_one_shot_iterator().get_next()
    loss = fit(x, y)
    update = sgd(loss)
    with start() as session:
        return until_the_end(session, [update, loss, x]), session.run(tf.global_variables())


@case
def initializable_iterator_with_drop_remainder():
    data = floats(None, 3)
    dataset = tf.data.Dataset.from_tensor_slices(data).batch(4, drop_remainder=True).prefetch(1)
    iterator = dataset.make_initializable_iterator()
    x = iterator.get_next()
    loss = fit(x, tf.ones([4, 2]))
    update, epochs = sgd(loss), []
    with start() as session:
        for _ in range(10):
            session.run(iterator.initializer, {data: normal(22, 3)})
            epochs.append(until_the_end(session, [update, loss]))
        return epochs, session.run(tf.global_variables())


@case
def reinitializable_iterator_for_training_and_evaluation():
    datasets = rows().batch(5), rows(9).batch(7)
    iterator = tf.data.Iterator.from_structure(datasets[0].output_types, datasets[0].output_shapes)
    loss = fit(*iterator.get_next())
    phases = list(zip(map(iterator.make_initializer, datasets), (sgd(loss), tf.no_op())))
    results = []
    with start() as session:
        for initializer, update in phases * 10:
            session.run(initializer)
            results.append(until_the_end(session, [update, loss]))
        return results, session.run(tf.global_variables())


@case
def feedable_iterator_with_one_output_overridden():
    datasets = [rows().repeat().batch(size) for size in (6, 5)]
    handle = tf.placeholder(tf.string, [])
    iterator = tf.data.Iterator.from_string_handle(
        handle, (tf.float32,) * 2, ([None, 3], [None, 2])
    )
    x, y = iterator.get_next()
    loss = fit(x, y)
    update = sgd(loss)
    with start() as session:
        six, five = session.run([d.make_one_shot_iterator().string_handle() for d in datasets])
        feeds = [{handle: six}, {handle: five}, {handle: six, y: normal(6, 2)}]
        return [session.run([update, loss], feeds[step % 3])[1] for step in range(STEPS)]


def sentences(batching):
    lines = [random.randint(1, 9, size=random.randint(1, 9)) for _ in range(41)]
    dataset = tf.data.Dataset.from_generator(lambda: iter(lines), tf.int32, [None]).repeat()
    ids = batching(dataset).make_one_shot_iterator().get_next()
    mask = tf.cast(ids > 0, tf.float32)
    errors = tf.reduce_sum(tf.square(dense(tf.gather(weights(9, 8), ids), 8) - 0.5), 2)
    return train(tf.reduce_sum(errors * mask) / tf.reduce_sum(mask), no_feeds, [ids])


@case
def padded_batches_from_a_generator():
    return sentences(lambda dataset: dataset.padded_batch(5, [None]))


@case
def bucketed_batches():
    buckets = tf.data.experimental.bucket_by_sequence_length(tf.size, [3, 6], [7, 5, 2])
    return sentences(lambda dataset: dataset.apply(buckets))


def with_queue_runners(loss):
    update = sgd(loss)
    with start() as session:
        coordinator = tf.train.Coordinator()
        threads = tf.train.start_queue_runners(session, coordinator)
        losses = until_the_end(session, [update, loss])
        coordinator.request_stop()
        coordinator.join(threads)
        return losses, session.run(tf.global_variables())


@case
def queue_runners_reading_a_file():
    with tempfile.TemporaryDirectory() as directory:
        path = os.path.join(directory, "rows.csv")
        np.savetxt(path, normal(31, 5), delimiter=",")
        _, line = tf.TextLineReader().read(tf.train.string_input_producer([path], num_epochs=10))
        row = tf.stack(tf.decode_csv(line, [[0.0]] * 5))
        return with_queue_runners(fit(*tf.train.batch([row[:3], row[3:]], 6)))


@case
def queue_of_offsets_into_a_constant():
    step = tf.train.range_input_producer(10, num_epochs=5, shuffle=False).dequeue()
    ids = tf.constant(random.randint(9, size=(5, 20)))[:, 2 * step : 2 * step + 2]
    ids.set_shape([5, 2])
    return with_queue_runners(fit(tf.reshape(tf.gather(weights(9, 4), ids), [5, 8]), 0.5))


@case
def staging_area_filled_by_the_step():
    queue = tf.FIFOQueue(2, tf.float32, [(5, 3)])
    x = floats(5, 3)
    put, loss = queue.enqueue(x), fit(queue.dequeue(), 0.5)
    update = tf.group(sgd(loss), put)
    with start() as session:
        session.run(put, {x: normal(5, 3)})
        return [session.run([update, loss], {x: normal(5, 3)})[1] for _ in range(STEPS)]


def sparse_rows(count, values):
    indices = [
        (row, column) for row in range(count) for column in range(0, 9, random.randint(1, 5))
    ]
    return tf.SparseTensorValue(indices, values(len(indices)), (count, 9))


@case
def sparse_placeholder_of_ids():
    ids, y = tf.sparse_placeholder(tf.int64), floats(None, 2)
    pooled = tf.nn.embedding_lookup_sparse(weights(7, 8), ids, None, combiner="mean")
    pooled.set_shape([None, 8])

    def feeds(n):
        return {ids: sparse_rows(n, lambda size: random.randint(7, size=size)), y: normal(n, 2)}

    return train(fit(pooled, y), feeds)


@case
def sparse_placeholder_times_weights():
    x, y = tf.sparse_placeholder(tf.float32), floats(None, 8)
    out = dense(tf.reshape(tf.sparse_tensor_dense_matmul(x, weights(9, 8)), [-1, 8]), 8)
    sizes = (7, 9, 1, 2)  # With 9 rows the matrix is square, as that of a graph would be.
    return train(
        squared(out - y), lambda n: {x: sparse_rows(n, normal), y: normal(n, 8)}, [out], sizes=sizes
    )


@case
def strings_through_a_lookup_table():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(WORDS[:3], [1, 2, 3]), 0)
    lines = tf.placeholder(tf.string, [None])
    words = tf.sparse_tensor_to_dense(tf.string_split(lines), default_value="")
    loss = fit(tf.reduce_sum(tf.gather(weights(4, 8), table.lookup(words)), 1), 0.5)

    def feeds(n):
        return {lines: [" ".join(random.choice(WORDS, random.randint(1, 4))) for _ in range(n)]}

    return train(loss, feeds, [words])


@case
def serialised_examples():
    examples = tf.placeholder(tf.string, [None])
    parsed = tf.parse_example(examples, {"x": tf.FixedLenFeature([5], tf.float32)})["x"]

    def example():
        feature = tf.train.Feature(float_list=tf.train.FloatList(value=normal(5)))
        return tf.train.Example(features={"feature": {"x": feature}}).SerializeToString()

    loss = fit(parsed[:, :3], parsed[:, 3:])
    return train(loss, lambda n: {examples: [example() for _ in range(n)]})


@case
def python_before_and_after_the_model():
    calls, seen = itertools.count(), []
    x = floats(None, 3)
    shifted = tf.py_func(lambda rows: rows + np.float32(next(calls) / 50), [x], tf.float32)
    shifted.set_shape([None, 3])
    out = dense(dense(shifted, 8), 2)
    loss = squared(out - 0.5)
    median = tf.py_func(np.median, [out], tf.float32)
    with tf.control_dependencies([sgd(loss)]):
        logged = tf.py_func(seen.append, [loss], [])
    _, mean_median = tf.metrics.mean(median)
    return train(loss, lambda n: {x: normal(n, 3)}, [mean_median], logged), next(calls), seen


@case
def python_that_must_see_the_weights_before_their_update():
    x, w = floats(None, 3), weights(3, 8, use_resource=True)
    loss = squared(dense(dense(dense(tf.matmul(x, w), 32), 32), 2) - 0.5)

    def log():
        size = tf.reduce_sum(w)
        return size, tf.py_func(lambda _, size: size, [loss, size], tf.float32)

    size, seen = tf.cond(loss > 0, log, lambda: (0.0, 0.0))
    optimizer = tf.train.GradientDescentOptimizer(0.05)
    pairs = optimizer.compute_gradients(loss)
    with tf.control_dependencies([size]):
        update = optimizer.apply_gradients(pairs)
    return train(loss, lambda n: {x: normal(n, 3)}, [seen], update)


@case
def python_in_a_loop_and_in_a_branch():
    x, flag = floats(None, 3), tf.placeholder(tf.bool, [])
    ordered = tf.map_fn(lambda row: tf.py_func(np.sort, [row], tf.float32), x)
    chosen = tf.cond(flag, lambda: tf.py_func(np.flipud, [ordered], tf.float32), lambda: ordered)
    chosen.set_shape([None, 3])
    return train(fit(chosen, 0.5), lambda n: {x: normal(n, 3), flag: n % 2})


@case
def one_stream_for_every_kind_of_run():
    x, noise = floats(None, 3), tf.random_uniform([8])
    h = tf.nn.dropout(dense(x, 8), 0.7) * noise
    loss = squared(dense(h, 8) - 0.5)
    update = sgd(loss)
    runs = [noise, [loss, update], h, [tf.py_func(np.sum, [noise], tf.float32), h, update]]
    with start() as session:
        results = [session.run(runs[step % 4], {x: normal(5, 3)}) for step in range(2 * STEPS)]
    return [result[:-1] if isinstance(result, list) else result for result in results]


@case
def gradients_changed_in_python():
    x = floats(None, 3)
    loss = fit(x, 0.5)
    optimizer = tf.train.GradientDescentOptimizer(0.1)
    pairs = [
        (tf.reshape(tf.py_func(lambda g: g.clip(-0.1, 0.1), [g], tf.float32), v.shape), v)
        for g, v in optimizer.compute_gradients(loss, gate_gradients=optimizer.GATE_GRAPH)
    ]
    return train(loss, lambda n: {x: normal(n, 3)}, update=optimizer.apply_gradients(pairs))


if __name__ == "__main__":
    main()
