"""Which additions every batch of a replicated step makes, and which are made once a step."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from din_parallel.compat import marks
from din_parallel.graph.replicated.aggregation import MEAN, SUM
from din_parallel.graph.replicated.analysis import Analysis
from din_parallel.graph.replicated.rows import row_counters
from din_parallel.graph.subgraph import Subgraph, Unsplittable

ROWS = 4


def variable(name, local=False, shape=()):
    collections = [tf.GraphKeys.LOCAL_VARIABLES] if local else None
    return tf.Variable(tf.zeros(shape), name=name, trainable=False, collections=collections)


def stored(updates_of):
    """How each variable's addition is combined. One that is made once, as it is, is left out."""
    marks.install()
    with tf.Graph().as_default() as graph:
        x = tf.placeholder(tf.float32, [ROWS, 3])
        weights = tf.Variable(tf.ones([3]))
        losses = tf.square(tf.reduce_sum(x * weights, 1))
        (gradient,) = tf.gradients(tf.reduce_mean(losses), weights)
        run = tf.group(updates_of(losses, weights, gradient))
    step, feeds = Subgraph(graph, [], [run.name], [x.name]), {x.name: np.ones((ROWS, 3), "f")}
    stores = Analysis(step, feeds, row_counters(step, feeds), feeds).stores
    return {name: how for how, name in stores.combined.values()}


def local_metric(losses, weights, gradient):
    total, count = variable("total", local=True), variable("count", local=True)
    return total.assign_add(tf.reduce_mean(losses)), count.assign_add(1.0)


def static_count_of_rows(losses, weights, gradient):
    total, count, steps = map(variable, ["total", "count", "steps"])
    total = total.assign_add(tf.reduce_mean(losses) * ROWS)
    return total, count.assign_add(float(ROWS)), steps.assign_add(1.0)


def total_over_steps(losses, weights, gradient):
    return variable("total").assign_add(tf.reduce_mean(losses)), variable("steps").assign_add(1.0)


def written_with_assign(losses, weights, gradient):
    total = variable("total")
    return total.assign(total + tf.reduce_sum(losses))


def local_sum_of_gradients(losses, weights, gradient):
    held = variable("held", local=True, shape=[3])
    tf.train.GradientDescentOptimizer(0.1).apply_gradients([(held, weights)])
    return held.assign_add(gradient)


def schedule_by_rows(losses, weights, gradient):
    seen = variable("seen")
    return seen.assign_add(float(ROWS)), weights.assign_sub(gradient / (1 + seen))


def running_mean_of_a_static_batch(losses, weights, gradient):
    total, count, seen = map(variable, ["total", "count", "seen"])
    return (
        total.assign_add(tf.reduce_sum(losses)),
        count.assign_add(tf.cast(tf.shape(losses)[0], tf.float32)),
        seen.assign_add(float(ROWS)),
        weights.assign_sub(gradient / (1 + seen)),
        weights.assign_sub(tf.reduce_sum(weights - total / tf.maximum(count, 1.0)) * gradient),
    )


def gradients_over_runs(losses, weights, gradient, amount=1.0):
    held, count = variable("held", shape=[3]), variable("count")
    tf.train.GradientDescentOptimizer(0.1).apply_gradients([(held / count, weights)])
    return held.assign_add(gradient), count.assign_add(amount)


def averages_beside_a_count(losses, weights, gradient):
    mean, shadow = variable("average", local=True), variable("shadow", shape=[3])
    return (
        mean.assign_sub(0.1 * (mean - tf.reduce_mean(losses))),
        shadow.assign_add(weights),
        variable("count").assign_add(float(ROWS)),
    )


@pytest.mark.every_stack
@pytest.mark.parametrize(
    "updates_of, expected",
    [
        (local_metric, {"total": SUM, "count": SUM}),
        (static_count_of_rows, {"total": SUM, "count": SUM}),
        (total_over_steps, {"total": MEAN}),
        (written_with_assign, {"total": SUM}),
        (local_sum_of_gradients, {}),
        (schedule_by_rows, {}),
        (running_mean_of_a_static_batch, {"total": SUM, "count": SUM}),
        (gradients_over_runs, {}),
        (averages_beside_a_count, {"average": MEAN, "count": SUM}),
    ],
)
def test_only_counts_of_the_batches_are_added_up(updates_of, expected):
    assert stored(updates_of) == expected


def test_averaged_gradients_are_not_divided_by_a_count_of_all_the_batches():
    def gradients_over_tokens(losses, weights, gradient):
        return gradients_over_runs(losses, weights, gradient, tf.reduce_sum(tf.sign(losses)))

    with pytest.raises(Unsplittable, match="count, which scales accumulated gradients"):
        stored(gradients_over_tokens)
