"""Which losses replicate mode knows that it cannot reproduce. No ranks are needed to tell."""

import numpy as np
import pytest


@pytest.fixture(scope="module")
def tf():
    import tensorflow.compat.v1 as tf

    from din_parallel.compat import marks

    marks.install()
    return tf


def study_of(tf, loss_of, fetch_of=None):
    from din_parallel.graph.replicated.rows import find_rows
    from din_parallel.graph.replicated.study import Study
    from din_parallel.graph.subgraph import Subgraph

    with tf.Graph().as_default() as graph:
        x = tf.placeholder(tf.float32, [None, 3])
        arguments = tf, tf.matmul(x, tf.Variable(tf.ones([3, 4]))), x[:, :1] > 0
        loss = loss_of(*arguments)
        fetches = [fetch_of(*arguments).name] if fetch_of else []
        update = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    feeds = {x.name: np.ones((6, 3), np.float32)}
    step = Subgraph(graph, fetches, [update.name], feeds)
    return Study(step, feeds, find_rows(step, feeds), set(feeds), 6, lambda tensor: None)


def doubts(tf, loss_of):
    return " ".join(study_of(tf, loss_of).doubts().values())


def masked_mean(tf, y, mask):
    weights = tf.cast(mask, tf.float32)
    return tf.reduce_sum(y * weights) / tf.reduce_sum(weights)


def weighted_library_loss(tf, y, mask):
    return tf.losses.mean_squared_error(y, 2 * y, weights=tf.cast(mask, tf.float32))


def mean_of_a_selection(tf, y, mask):
    return tf.reduce_mean(tf.boolean_mask(y, mask[:, 0]))


def moments(tf, y, mask):
    return tf.reduce_mean(tf.square(y - tf.nn.moments(y, [0])[0]))


def fused_batch_norm(tf, y, mask):
    images = tf.reshape(y, [-1, 2, 2, 1])
    return tf.reduce_mean(tf.nn.fused_batch_norm(images, [1.0], [0.0])[0] ** 3)


def root_mean_square(tf, y, mask):
    return tf.sqrt(tf.reduce_mean(y**2))


def in_batch_negatives(tf, y, mask):
    return tf.reduce_mean(tf.reduce_logsumexp(tf.matmul(y, y, transpose_b=True), 1))


def softmax_over_rows(tf, y, mask):
    return tf.reduce_mean(tf.nn.softmax(y[:, 0]) * y[:, 1])


def all_pairs(tf, y, mask):
    return tf.reduce_mean(tf.sigmoid(y[:, None] - y[None]))


def mixup(tf, y, mask):
    return tf.reduce_mean(y * tf.roll(y, 1, 0))


def neighbours(tf, y, mask):
    return tf.reduce_mean(y[0::2] * y[1::2])


def worst_row(tf, y, mask):
    return tf.reduce_max(y)


def first_row(tf, y, mask):
    return y[0, 0]


def scale_of_an_input_gradient(tf, y, mask):
    return tf.reduce_mean((y + tf.stop_gradient(tf.gradients(tf.reduce_mean(y**2), y)[0])) ** 2)


def masked_sum(tf, y, mask):
    return tf.reduce_sum(tf.boolean_mask(y, mask[:, 0]))


def masked_mean_within_each_row(tf, y, mask):
    weights = tf.cast(y > 0, tf.float32)
    return tf.reduce_mean(tf.reduce_sum(y * weights, 1) / tf.reduce_sum(weights, 1))


def layer_norm_and_softmax(tf, y, mask):
    return tf.reduce_mean(tf.nn.softmax(y - tf.nn.moments(y, [1], keep_dims=True)[0]) ** 2)


def sign_of_an_input_gradient(tf, y, mask):
    return tf.reduce_mean((y + tf.sign(tf.gradients(tf.reduce_mean(y**2), y)[0])) ** 2)


@pytest.mark.parametrize(
    "loss, reason",
    [
        (masked_mean, "masked mean"),
        (weighted_library_loss, "masked mean"),
        (mean_of_a_selection, "masked mean"),
        (moments, "statistics of the batch"),
        (fused_batch_norm, "statistics of the batch"),
        (root_mean_square, "not linear"),
        (in_batch_negatives, "see each other"),
        (softmax_over_rows, "see each other"),
        (all_pairs, "see each other"),
        (mixup, "see each other"),
        (neighbours, "by their positions"),
        (worst_row, "extreme"),
        (first_row, "counts as a mean"),
        (scale_of_an_input_gradient, "an input's gradient"),
    ],
)
def test_doubted(tf, loss, reason):
    assert reason in doubts(tf, loss)


@pytest.mark.parametrize(
    "loss",
    [masked_sum, masked_mean_within_each_row, layer_norm_and_softmax, sign_of_an_input_gradient],
)
def test_not_doubted(tf, loss):
    assert doubts(tf, loss) == ""


@pytest.mark.parametrize("fetch", [root_mean_square, masked_mean, first_row])
def test_a_fetch_that_is_only_approximate_is_doubted_apart_from_the_loss(tf, fetch):
    study = study_of(tf, masked_sum, fetch)

    assert study.doubts_of_results() and not study.doubts()


@pytest.mark.parametrize(
    "loss, guess",
    [
        (lambda tf, y, _: tf.reduce_sum(y) / 30, "the number 30"),
        (lambda tf, y, _: tf.reduce_sum(y / 6 * y), "the number 6"),
        (lambda tf, y, _: tf.reduce_mean(y) * 6, "the number 6"),
        (lambda tf, y, _: tf.reduce_sum(y) / 6, "counts as a mean"),
    ],
)
def test_a_number_like_the_batch_size_is_told(tf, loss, guess):
    (told,) = study_of(tf, loss).survey.constants.guesses.values()

    assert guess in told
