"""What scripts do with whole variables between their steps. They may be in shards by then."""

import glob
import itertools
import os
import re
import tempfile
import threading

import numpy as np
import sharded_models
import tensorflow as tf
from harness import (
    case,
    dense,
    floats,
    integers,
    main,
    normal,
    random,
    squared,
    start,
    train,
    weights,
)
from sharded_models import WORDS, adam, skewed
from wired_models import keras_optimizers


class Model:
    def __init__(self, optimizer=None, table=None, look_up=tf.nn.embedding_lookup, **options):
        self.ids = integers(None, 2)
        self.table = weights(WORDS, 3, name="table", **options) if table is None else table
        self.out = dense(look_up(self.table, self.ids, name="lookup"), 4)
        self.loss = squared(self.out - 0.5)
        self.update = (optimizer or adam()).minimize(self.loss)

    def steps(self, session, count=3):
        runs = (
            session.run([self.loss, self.update], {self.ids: skewed(7, 2)}) for _ in range(count)
        )
        return [loss for loss, _ in runs]


def pool(table, ids, name):
    segments = tf.range(tf.size(ids)) // 2
    return tf.sparse_segment_mean(table, tf.reshape(ids, [-1]), segments, name=name)


def contents(prefix):
    reader = tf.train.load_checkpoint(prefix)
    files = sorted(os.path.basename(path) for path in glob.glob(f"{prefix}*"))
    return files, {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


@case
def reads_of_whole_variables():
    model = Model()
    histogram = tf.summary.histogram("table", model.table)
    nearest = tf.argmax(tf.matmul(model.table, model.table, transpose_b=True))
    reads = [
        lambda: session.run(model.table),
        lambda: session.run([nearest, tf.shape(model.table, out_type=tf.int64)]),
        lambda: tf.Summary.FromString(session.run(histogram)).value[0].histo.sum,
        lambda: session.run(model.out, {model.ids: skewed(1, 2)}),
        lambda: session.run([model.update, model.table], {model.ids: skewed(5, 2)})[1],
        lambda: session.run(tf.report_uninitialized_variables()).size,
        lambda: session.run(tf.py_func(np.sum, [model.table], tf.float32)),
    ]
    with start() as session:
        return [(model.steps(session), read()) for read in reads]


@case
def lookups_that_one_rank_makes_alone():
    model = Model()
    table, counter = model.table, tf.Variable(0, use_resource=True)
    stream = tf.data.make_one_shot_iterator(tf.data.Dataset.range(WORDS).batch(2)).get_next()
    drawn = tf.random_uniform([3], 0, WORDS, tf.int32, seed=1)
    with tf.control_dependencies([counter.assign_add(1)]):
        counted = tf.gather(table, tf.identity(counter))
    reads = [
        tf.gather(table, 3),
        tf.gather(tf.gather(table, 3), 1),
        [tf.gather(table, stream), stream],
        [tf.gather(table, drawn), drawn + 1],
        tf.gather(table, tf.argmax(tf.gather(table, stream), 1)),
        [tf.gather(table, [1]), tf.reduce_sum(table)],
        counted,
        pool(table, tf.cast(stream, tf.int32), "pooled"),
        tf.sparse_segment_sum(table, [5, 5, 2], [0, 2, 2], num_segments=4),
    ]
    with start() as session:
        found = [(model.steps(session, 1), session.run(read)) for read in reads * 2]
        wrong = error_of(lambda: session.run(tf.gather(table, [[0, WORDS]], name="wrong")))
        return found, wrong, [session.run(reads[0]) for _ in range(30)], session.run(counter)


@case
def an_export_and_a_frozen_graph():
    model = Model(use_resource=True)
    with start() as session, tempfile.TemporaryDirectory() as directory:
        model.steps(session)
        tf.saved_model.simple_save(
            session, f"{directory}/export", {"ids": model.ids}, {"out": model.out}
        )
        model.steps(session)
        graph_def = session.graph.as_graph_def()
        frozen = tf.graph_util.convert_variables_to_constants(
            session, graph_def, ["table/Read/ReadVariableOp"]
        )
        (table,) = (
            tf.make_ndarray(n.attr["value"].tensor) for n in frozen.node if n.name == "table"
        )
        return table, contents(f"{directory}/export/variables/variables")


def saves_and_restores(table=None, **options):
    model, saver, found = Model(table=table), tf.train.Saver(**options), []
    with start() as session, tempfile.TemporaryDirectory() as directory:
        for step in range(3):
            found.append(model.steps(session))
            prefix = saver.save(session, f"{directory}/model", step)
            found += [contents(prefix), model.steps(session)]
            saver.restore(session, prefix)
        return found, model.steps(session), len(os.listdir(directory))


@case
def checkpoints():
    return saves_and_restores(max_to_keep=2)


@case
def checkpoints_of_a_partitioned_table_by_a_sharded_saver():
    return saves_and_restores(sharded_models.partitioned("parts", 3), sharded=True)


@case
def a_partitioned_table_that_is_joined_after_training():
    model = Model(table=sharded_models.partitioned("parts", 3))
    with start() as session:
        model.steps(session)
        joined = tf.convert_to_tensor(model.table)
        return session.run(joined), session.run(2 * joined, {joined: normal(WORDS, 3)})


@case
def a_checkpoint_in_other_partitions_or_damaged():
    with tempfile.TemporaryDirectory() as directory:
        with tf.Graph().as_default():
            model = Model(table=sharded_models.partitioned("parts", 3, 2))
            with start() as session:
                model.steps(session)
                prefix = tf.train.Saver().save(session, f"{directory}/model")
        table = sharded_models.partitioned("parts", 3, 3)
        saver, other = tf.train.Saver(list(table)), tf.train.Saver({"absent": weights(4, 2)})
        with start() as session:
            saver.restore(session, prefix)
            found = [session.run(list(table))]
            saver.save(session, prefix)
            with open(f"{prefix}.data-00000-of-00001", "r+b") as data:
                data.write(b"damaged")
            found += [error_of(lambda s=s: s.restore(session, prefix))[0] for s in (saver, other)]
            return found


@case
def initialisers_of_every_kind():
    given, fed = normal(WORDS, 5), floats(WORDS, 5)
    starts = [
        tf.glorot_uniform_initializer(),
        tf.truncated_normal_initializer(1, 2),
        tf.random_normal_initializer(),
        tf.constant_initializer(0.25),
        tf.constant_initializer(given),
        tf.orthogonal_initializer(),
    ]
    variables = [tf.get_variable(f"v{n}", [WORDS, 5], initializer=i) for n, i in enumerate(starts)]
    twins = tf.random_uniform([WORDS, 5], dtype=tf.float64)
    variables += [tf.Variable(value) for value in (2 * fed, twins, twins, tf.random_uniform([7]))]
    everything = tf.global_variables_initializer()
    follower = tf.Variable(variables[0].initialized_value() + 1)
    with tf.Session() as session:
        found = []
        for initialiser in (everything, follower.initializer, everything, variables[1].initializer):
            session.run(initialiser, {fed: given})
            found.append(session.run(variables))
        return found, session.run(follower)


@case
def moving_averages_start_with_their_variables():
    starts = tf.truncated_normal_initializer(), tf.orthogonal_initializer()
    variables = [
        tf.get_variable(f"v{number}", [WORDS, 5], initializer=start, use_resource=resource)
        for number, (start, resource) in enumerate(itertools.product(starts, (False, True)))
    ]
    for name in ("fast", "slow"):
        tf.train.ExponentialMovingAverage(0.5, name=name).apply(variables)
    with start() as session:
        first = session.run(tf.global_variables())
        session.run(tf.variables_initializer(variables))
        return first, session.run(tf.global_variables())


def error_of(call):
    try:
        call()
    except tf.errors.OpError as error:
        told = re.search(
            r"= -?\d+ (is not in|out of range) \[0, \d+\)|unfit.* values", error.message
        )
        return type(error).__name__, told and told[0], error.op and error.op.name


def ids_out_of_range(**options):
    model, found = Model(**options), []
    with start() as session:
        # The first is in the step that a plan is made for.
        for row, wrong in ((6, WORDS), (0, -1), (6, WORDS + 1), (3, 2**31 - 1)):
            ids = skewed(7, 2)
            ids[row, 1] = wrong
            found.append(error_of(lambda ids=ids: session.run(model.loss, {model.ids: ids})))
            found.append(error_of(lambda ids=ids: session.run(model.update, {model.ids: ids})))
            found.append(model.steps(session))
        return found


@case
def ids_out_of_range_of_a_reference_variable():
    return ids_out_of_range(optimizer=tf.train.GradientDescentOptimizer(0.1))


@case
def ids_out_of_range_of_a_resource_variable():
    return ids_out_of_range(optimizer=tf.train.AdagradOptimizer(0.1), use_resource=True)


@case
def ids_out_of_range_that_are_pooled():
    return ids_out_of_range(optimizer=tf.train.GradientDescentOptimizer(0.1), look_up=pool)


@case
def a_failed_check_of_one_ranks_rows_stops_every_update():
    ids, y, table = integers(None), floats(None, 3), weights(WORDS, 3)
    loss = squared(dense(tf.gather(table, ids), 3) - y) + tf.nn.l2_loss(table) / 100
    optimizer, count = adam(), tf.train.get_or_create_global_step()
    pairs = optimizer.compute_gradients(loss)
    checked = tf.tuple([tf.check_numerics(gradient, "unfit") for gradient, _ in pairs])
    update = optimizer.apply_gradients(zip(checked, (variable for _, variable in pairs)), count)
    poison, found = floats(WORDS, 1), []
    # No other gradient is at fault here.
    alone = tf.check_numerics(tf.gradients(loss, table)[0] + poison, "unfit", name="check")
    descend = table.assign_sub(alone / 10).op
    with start() as session:
        for row, wrong in enumerate([0, np.nan, 0, np.inf, -np.inf, 0]):
            feeds = {ids: skewed(7), y: normal(7, 3), poison: np.zeros([WORDS, 1])}
            feeds[poison][row] = wrong
            found.append(error_of(lambda feeds=feeds: session.run(descend, feeds)))
            feeds[y][row] = wrong
            found.append(bool(error_of(lambda feeds=feeds: session.run(update, feeds))))
            found.append(session.run(tf.global_variables()))
        return found


@case
def saves_from_another_thread():
    """Each update adds the same to every element, so a mixture of two steps would show."""
    x, w = floats(None, 40), tf.Variable(tf.zeros([40, 3]))
    update = tf.train.GradientDescentOptimizer(1.0).minimize(-tf.reduce_sum(tf.matmul(x, w)))
    doubled = 2 * w
    saver, seen, is_over = tf.train.Saver(), [], threading.Event()

    def keep_reading():
        while not is_over.wait(0.001):
            seen.append(
                session.run(doubled)
                if len(seen) % 2
                else contents(saver.save(session, f"{directory}/m"))[1]["Variable"]
            )

    with start() as session, tempfile.TemporaryDirectory() as directory:
        reader = threading.Thread(target=keep_reading)
        reader.start()
        steps = 0
        while steps < 40 or (len(seen) < 6 and reader.is_alive()):
            session.run(update, {x: np.ones((4, 40))})
            steps += 1
        is_over.set()
        reader.join()
        return len(seen) >= 6, {value.shape for value in seen} == {(40, 3)}, session.run(w) / steps


@case
def keras_optimizers_with_clipping():
    ids, keras = integers(None, 3), keras_optimizers()
    losses, updates = [], []
    for kind in (
        keras.Adam,
        keras.Adamax,
        keras.Nadam,
        keras.RMSprop,
        keras.Adadelta,
        keras.Adagrad,
    ):
        variables = [weights(*shape, use_resource=True) for shape in ((WORDS, 4), (4, 4))]
        losses.append(squared(tf.tensordot(tf.gather(variables[0], ids), variables[1], 1) - 1))
        updates += kind(0.01, epsilon=1e-3, clipnorm=0.5).get_updates(losses[-1], variables)
    return train(tf.stack(losses), lambda n: {ids: skewed(n, 3)}, (), tf.group(*updates))


@case
def feature_columns():
    column = tf.feature_column
    words, kind = (
        tf.sparse_placeholder(tf.string, [None, None]),
        tf.placeholder(tf.int64, [None, 1]),
    )
    hashed = column.categorical_column_with_hash_bucket("words", 50)
    counted = column.categorical_column_with_identity("kind", WORDS)
    features, y = {"words": words, "kind": kind}, floats(None, 1)
    embedded = [column.embedding_column(hashed, 32), column.embedding_column(counted, 32)]
    with tf.variable_scope("parts", partitioner=tf.fixed_size_partitioner(2)):
        deep = dense(dense(column.input_layer(features, embedded), 8), 1)
    loss = squared(deep + column.linear_model(features, [hashed, counted]) - y)

    def feeds(n):
        indices, shape = sharded_models.bags(n, 0)
        texts = [b"%d" % random.randint(99) for _ in indices]
        return {words: (indices, texts, shape), kind: skewed(n, 1), y: normal(n, 1)}

    return train(loss, feeds, (), tf.train.FtrlOptimizer(0.1).minimize(loss), (32, 5, 17))


if __name__ == "__main__":
    main()
