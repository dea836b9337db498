"""What a replicated step takes for its rows, its gradients and its batch's random numbers."""

import cProfile
import pstats

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from din_parallel.compat import marks
from din_parallel.graph.replicated.aggregation import MEAN, ROWS
from din_parallel.graph.replicated.analysis import Analysis, fetches_gradients
from din_parallel.graph.replicated.rows import find_rows, row_counters
from din_parallel.graph.subgraph import Subgraph

pytestmark = pytest.mark.every_stack

BATCH = 4
LENGTHS = [3, 1, 2, 5]


@pytest.fixture(autouse=True)
def graph():
    marks.install()
    with tf.Graph().as_default() as graph:
        yield graph


def analysed(update, feeds, fetches=()):
    feeds = {tensor.name: value for tensor, value in feeds.items()}
    names = [tensor.name for tensor in fetches]
    step = Subgraph(update.graph, names, [update.name], feeds)
    return Analysis(step, feeds, row_counters(step, feeds), feeds)


def fed(rows=None, width=3):
    x = tf.placeholder(tf.float32, [rows, width])
    return x, {x: np.ones((BATCH, width), "f")}


def layer(x, units, **options):
    return tf.matmul(x, tf.Variable(tf.ones([int(x.shape[-1]), units]), **options))


def applied(gradients):
    pairs = zip(gradients, tf.trainable_variables())
    return tf.train.GradientDescentOptimizer(0.1).apply_gradients(pairs)


def averaged(analysis):
    return [reduction.gradient.values for reduction in analysis.reductions]


def counted_rows(make_batch, use):
    """Count the rows of a wired batch, whose rows have `LENGTHS` entries."""
    mask = tf.data.Dataset.from_tensors(LENGTHS).map(
        lambda lengths: make_batch(tf.placeholder_with_default(lengths, [None]))
    )
    batch = tf.data.make_one_shot_iterator(mask).get_next()
    result = use(*batch)
    parts = tf.nest.flatten(batch, expand_composites=True)
    sources = {t for part in parts for t in _unwrapped(part).op.outputs if t.dtype != tf.variant}
    with tf.Session() as session:
        feeds = session.run({tensor.name: tensor for tensor in sources})
    return find_rows(Subgraph(result.graph, [result.name], [], feeds), feeds).rows(feeds)


def _unwrapped(tensor):
    return _unwrapped(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor


def entries(lengths):
    return tf.where(tf.sequence_mask(lengths))


def test_ids_with_their_segments_are_not_rows():
    def batch(lengths):
        return entries(lengths)[:, 1], entries(lengths)[:, 0], lengths

    assert counted_rows(batch, lambda ids, segments, _: tf.segment_sum(ids, segments)) == BATCH


def test_the_parts_of_a_sparse_matrix_are_not_rows():
    def batch(lengths):
        shape = tf.shape(tf.sequence_mask(lengths), out_type=tf.int64)
        return entries(lengths), entries(lengths)[:, 1], shape, lengths

    assert counted_rows(batch, lambda *parts: tf.sparse.to_dense(tf.SparseTensor(*parts[:3]))) == 4


@pytest.mark.parametrize("columns", [1, 2])
def test_the_values_of_a_ragged_batch_are_not_rows(columns):
    def batch(lengths):
        ragged = tf.RaggedTensor.from_row_lengths(entries(lengths)[:, 1], tf.to_int64(lengths))
        return (ragged, lengths)[:columns]

    assert counted_rows(batch, lambda ragged, *_: ragged.to_tensor()) == BATCH


def test_labels_that_are_segment_ids_are_rows():
    def batch(lengths):
        return lengths, tf.to_float(lengths), tf.ones([7])

    assert counted_rows(batch, lambda ids, x, _: tf.unsorted_segment_sum(x, ids, 7)) == BATCH


@pytest.mark.parametrize("kind", ["dense", "sparse", "made dense"])
def test_a_gradient_is_averaged_after_its_division_by_the_rows(kind):
    x, feeds = fed()
    rows = tf.to_float(tf.shape(x)[0])
    table = tf.Variable(tf.ones([3, 2]))
    outputs = tf.matmul(x, table) if kind == "dense" else tf.gather(table, tf.to_int32(x))
    (gradient,) = tf.gradients(tf.reduce_sum(tf.square(outputs)), table)
    scaled = gradient.values / rows if kind == "sparse" else tf.convert_to_tensor(gradient) / rows
    update = applied([tf.IndexedSlices(scaled, gradient.indices) if kind == "sparse" else scaled])

    assert averaged(analysed(update, feeds)) == [scaled.name]


def test_a_gradient_is_averaged_before_it_is_clipped_though_another_waits_for_that():
    x, feeds = fed()
    loss = tf.reduce_mean(layer(layer(x, 2), 1))
    first, second = tf.trainable_variables()
    early = tf.gradients(loss, first)
    clipped, _ = tf.clip_by_global_norm(early, 1.0)
    with tf.control_dependencies(clipped):
        late = tf.gradients(loss, second)

    assert averaged(analysed(applied(clipped + late), feeds)) == [t.name for t in early + late]


def test_a_clipped_gradient_is_a_gradient_to_fetch_and_its_norm_is_not(graph):
    x, _ = fed()
    outputs = layer(x, 2)
    gradients = tf.gradients(tf.square(outputs), tf.trainable_variables())
    clipped, norm = tf.clip_by_global_norm(gradients, 1.0)

    found = [
        fetches_gradients(Subgraph(graph, [tensor.name], [], [x.name]))
        for tensor in (*gradients, *clipped, norm, outputs)
    ]

    assert found == [True, True, False, False]


@pytest.mark.parametrize("rows", [None, BATCH])
def test_statistics_of_as_many_channels_as_rows_are_averaged(rows):
    x, feeds = fed(rows)
    unknown = tf.reshape(tf.py_func(lambda rows: rows, [x], tf.float32), [rows or -1, 3])
    hidden = layer(tf.concat([unknown, x], 0), BATCH)
    of_channels, of_rows = tf.reduce_mean(hidden, 0), tf.reduce_mean(layer(unknown, BATCH), 1)
    update = applied(tf.gradients(hidden, tf.trainable_variables()))

    aggregations = analysed(update, feeds, [of_channels, of_rows]).aggregations

    assert (aggregations.of(of_channels.name), aggregations.of(of_rows.name)) == (MEAN, ROWS)


def test_noise_before_a_function_that_reads_variables_is_the_batchs_own():
    x, feeds = fed(BATCH)
    weights = tf.Variable(tf.ones([3, 3]), use_resource=True)
    noise = tf.random_normal([BATCH, 3])
    outputs = tf.function(lambda rows: tf.matmul(rows, weights), autograph=False)(x + noise)
    update = applied(tf.gradients(tf.square(outputs), weights))

    assert analysed(update, feeds).dependence.is_own(noise.name)


def test_calls_grow_linearly_with_the_clipped_gradients():
    def calls(depth):
        with tf.Graph().as_default():
            state, feeds = fed()
            for _ in range(depth):
                state = layer(state, 3)
            gradients = tf.gradients(tf.reduce_mean(state), tf.trainable_variables())
            profile = cProfile.Profile()
            profile.runcall(analysed, applied(tf.clip_by_global_norm(gradients, 1.0)[0]), feeds)
        return pstats.Stats(profile).total_calls

    assert calls(80) < 4.4 * calls(20)
