"""What plans divide and exchange. Their results are tested in test_conformance.py."""

import cProfile
import pstats
from collections import Counter

import numpy as np
import pytest
import simulation
import tensorflow.compat.v1 as tf
from tensorflow.python.ops.cond_v2 import cond_v2

from din_parallel.graph.effects import Effects
from din_parallel.graph.plan import Share, deal
from din_parallel.graph.planner import make_plan
from din_parallel.graph.subgraph import Subgraph

pytestmark = pytest.mark.every_stack


@pytest.fixture(autouse=True)
def graph():
    with simulation.tf1_graph() as graph:
        yield graph


def plan_for(loss, shapes):
    update = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    feeds = {x.name: np.zeros(shape, x.dtype.as_numpy_dtype) for x, shape in shapes.items()}
    subgraph = Subgraph(loss.graph, [loss.name], [update.name], feeds)
    return make_plan("plan", subgraph, Effects(subgraph), feeds)


def collectives(plan):
    nodes = tf.GraphDef.FromString(plan.graph_def).node
    return dict(Counter(node.op[7:] for node in nodes if node.op.startswith("Horovod")))


def layer(x, units):
    return tf.tanh(tf.matmul(x, tf.Variable(tf.ones([int(x.shape[-1]), units]))))


@pytest.mark.parametrize("rows", [None, 32])
def test_all_gradients_and_the_loss_travel_in_one_collective(rows):
    x = tf.placeholder(tf.float32, [rows, 32])

    plan = plan_for(tf.reduce_mean(layer(layer(x, 32), 4)), {x: (32, 32)})

    assert collectives(plan) == {"Allreduce": 1}
    assert (plan.batch.axes, plan.batch.baked_rows) == ({x.name: 0}, rows)
    assert not plan.whole_inputs


def test_gradients_of_a_loop_are_summed_once_after_it():
    x, w = tf.placeholder(tf.float32, [None, None, 8]), tf.Variable(tf.ones([8, 8]))
    states = tf.scan(lambda state, step: tf.tanh(tf.matmul(state + step, w)), x)

    plan = plan_for(tf.reduce_mean(states), {x: (5, 64, 8)})

    assert collectives(plan) == {"Allreduce": 1}
    assert plan.batch.axes == {x.name: 1}


@pytest.mark.parametrize(
    "vocabulary, expected", [(50, {"Allreduce": 1}), (50000, {"Allreduce": 1, "Allgather": 2})]
)
def test_a_table_travels_dense_only_when_that_is_smaller(vocabulary, expected):
    ids = tf.placeholder(tf.int32, [None])
    rows = tf.gather(tf.Variable(tf.ones([vocabulary, 8])), ids)

    assert collectives(plan_for(tf.reduce_mean(layer(rows, 8)), {ids: (64,)})) == expected


@pytest.mark.parametrize("vocabulary", [50, 50000])
def test_a_clipped_recurrent_model_with_a_table_needs_one_round(vocabulary):
    ids, lengths = tf.placeholder(tf.int32, [None, 5]), tf.placeholder(tf.int32, [None])
    rows = tf.gather(tf.Variable(tf.ones([vocabulary, 8])), ids)
    kernel, gain = tf.Variable(tf.ones([8, 8])), tf.Variable(tf.ones([8]))
    # As dynamic_rnn checks the lengths, and as frozen batch norm uses its gain twice.
    with tf.control_dependencies([tf.assert_equal(tf.size(lengths), tf.shape(rows)[0])]):
        longest = tf.reduce_max(tf.identity(lengths))
    hidden = tf.tensordot(rows[:, :longest], kernel, 1) * gain + tf.square(gain)
    variables = tf.trainable_variables()
    clipped, _ = tf.clip_by_global_norm(tf.gradients(tf.reduce_mean(hidden), variables), 1.0)
    update = tf.train.GradientDescentOptimizer(0.1).apply_gradients(zip(clipped, variables))
    feeds = {ids.name: np.zeros([64, 5], "int32"), lengths.name: np.ones(64, "int32")}
    subgraph = Subgraph(update.graph, [], [update.name], feeds)

    plan = make_plan("plan", subgraph, Effects(subgraph), feeds)

    assert {collective.round for collective in plan.collectives} == {1}


def test_a_plan_serves_other_batch_sizes_but_not_feeds_that_disagree():
    x, y = tf.placeholder(tf.float32, [None, 8]), tf.placeholder(tf.float32, [None, 8])
    batch = plan_for(tf.reduce_mean(layer(x, 8) * y), {x: (64, 8), y: (64, 8)}).batch

    assert batch.rows({x.name: np.zeros((3, 8)), y.name: np.zeros((3, 8))}) == 3
    assert batch.rows({x.name: np.zeros((3, 8)), y.name: np.zeros((1, 8))}) is None


def test_the_work_of_a_convolution_is_that_of_its_output():
    x = tf.placeholder(tf.float32, [None, 20, 64, 1])
    out = tf.nn.conv2d(x, tf.Variable(tf.ones([3, 64, 1, 32])), [1] * 4, "VALID")

    work = plan_for(tf.reduce_mean(out), {x: (10, 20, 64, 1)}).work

    # Forward, and for each of the two gradients.
    assert work.divided == pytest.approx(3 * 2 * (10 * 18) * (3 * 64 * 32), rel=0.01)


def test_a_gather_in_the_midst_of_a_step_counts_against_its_gain():
    x = tf.placeholder(tf.float32, [None, 32])
    hidden = layer(x, 32)
    along_units, along_rows = (tf.cumsum(hidden, axis) for axis in (1, 0))

    apart, mixed = (
        plan_for(tf.reduce_mean(layer(y, 32)), {x: (4096, 32)}) for y in (along_units, along_rows)
    )

    assert collectives(apart) == {"Allreduce": 1} and apart.divided_share > 0.99
    # The two cumulative sums are under 1% of the arithmetic.
    assert collectives(mixed)["Allgather"] == 2 and mixed.divided_share < 0.85
    assert along_rows.op.name in dict(mixed.work.largest_repeated[:2])


def test_gathering_a_tables_gradient_does_not():
    ids = tf.placeholder(tf.int32, [None])
    table = tf.Variable(tf.ones([50000, 32]))
    rows = tf.gather(table, ids)
    (slope,) = tf.gradients(tf.reduce_mean(layer(rows, 32)), rows)
    update = tf.scatter_update(table, ids, rows - 0.1 * slope).op
    feeds = {ids.name: np.zeros(4096, "int32")}
    subgraph = Subgraph(update.graph, [], [update.name], feeds)

    plan = make_plan("plan", subgraph, Effects(subgraph), feeds)

    assert "Allgather" in collectives(plan) and plan.divided_share > 0.95


def test_a_loop_counts_for_as_many_turns_as_it_takes():
    x = tf.placeholder(tf.float32, [None, 50, 16])
    kernel = tf.Variable(tf.ones([16, 16]))
    by_row = tf.map_fn(lambda row: tf.matmul(row, kernel), x)

    work = plan_for(tf.reduce_mean(by_row), {x: (512, 50, 16)}).work

    assert work.total == pytest.approx(3 * 2 * 512 * 50 * 16 * 16, rel=0.1)


def test_heads_stacked_on_the_batch_axis_and_dropout_need_no_gathering():
    x = tf.placeholder(tf.float32, [None, 16])
    heads = tf.nn.dropout(layer(tf.concat(tf.split(layer(x, 16), 4, 1), 0), 4), rate=0.5)
    out = tf.concat(tf.split(heads * tf.ones_like(heads[0]), 4), 1)

    assert collectives(plan_for(tf.reduce_mean(out), {x: (64, 16)})) == {"Allreduce": 1}


def test_rows_are_dealt_in_order_and_spare_ranks_stand_in():
    assert [share[:4] for share in deal(7, 3)] == [
        (0, 3, 7, True),
        (3, 2, 7, False),
        (5, 2, 7, False),
    ]
    assert deal(1, 2) == [Share(0, 1, 1, True, True, 0, 2), Share(0, 1, 1, False, False, 1, 2)]


def test_calls_grow_linearly_with_the_rounds_of_collectives():
    def calls(depth):
        with tf.Graph().as_default():
            state = x = tf.placeholder(tf.float32, [None, 8])
            for _ in range(depth):
                state = layer(state - tf.reduce_mean(state, 0), 8)
            profile = cProfile.Profile()
            plan = profile.runcall(plan_for, tf.reduce_mean(state), {x: (4096, 8)})
        assert len(plan.collectives) >= depth
        entries = pstats.Stats(profile).stats.items()
        return sum(sum(c[0] for f, c in v[4].items() if "exchange.py" in f[0]) for _, v in entries)

    assert calls(40) < 4.4 * calls(10)


def test_calls_grow_linearly_with_the_exchanges_that_follow_from_feeds_alone():
    def calls(depth):
        with tf.Graph().as_default():
            state = x = tf.placeholder(tf.float32, [None, 8])
            means = []
            for _ in range(depth):
                state = tf.sin(state)
                means.append(tf.square(tf.reduce_mean(state)))
            loss = tf.reduce_mean(layer(x * tf.add_n(means), 512))
            profile = cProfile.Profile()
            profile.runcall(plan_for, loss, {x: (4096, 8)})
        entries = pstats.Stats(profile).stats.items()
        return sum(sum(c[0] for f, c in v[4].items() if "cost.py" in f[0]) for _, v in entries)

    assert calls(120) < 4.4 * calls(30)


def test_subgraphs_of_one_graph_do_not_share_their_edges():
    first, second = tf.no_op(), tf.no_op()
    ordered = Subgraph(first.graph, [], [first.name, second.name], [])
    ordered.add_controls(ordered.nodes[second.name], {first.name})

    assert [*Subgraph(first.graph, [], [second.name], []).nodes] == [second.name]


def test_a_subgraph_has_the_outputs_that_a_gradient_has_since_added_to_an_op():
    x = tf.placeholder(tf.float32, [])
    y = cond_v2(x > 0, lambda: tf.sin(tf.sin(x)), lambda: x)
    branch = y.op.inputs[0].op

    def outputs():
        return Subgraph(x.graph, [y.name], [], [x.name]).nodes[branch.name].outputs

    before = outputs()
    tf.gradients(y, x)

    assert before != outputs() == [tensor.name for tensor in branch.outputs]


def test_a_long_chain_of_cheap_ops_is_repeated_rather_than_exchanged():
    with tf.Graph().as_default():
        chain = x = tf.placeholder(tf.float32, [None, 8])
        for _ in range(400):
            chain = -chain
        loss = tf.reduce_mean(layer(x * tf.reduce_mean(tf.cumsum(chain)), 64))

        assert collectives(plan_for(loss, {x: (16, 8)})) == {"Allreduce": 1}


def test_feeds_that_are_equally_long_share_a_length_for_as_long_as_they_are():
    """A graph network whose node count is read from one feed, and reshapes another."""
    nodes, edges = (tf.placeholder(tf.float32, [8, None, size]) for size in (32, None))
    inner = tf.reshape(layer(tf.reshape(nodes, [-1, 32]), 32), [8, -1, 32])
    heard, state = (tf.reshape(x, [-1, 32]) for x in (tf.matmul(edges, inner), nodes))
    _, state = tf.nn.dynamic_rnn(tf.nn.rnn_cell.GRUCell(32), heard[:, None], initial_state=state)
    loss = tf.reduce_mean(layer(tf.reduce_sum(tf.reshape(state, [8, -1, 32]), 1), 2048))

    plan = plan_for(loss, {nodes: (8, 11, 32), edges: (8, 11, 11)})

    assert plan.divided_share > 0.9
    for count, rows in [(11, 8), (5, 8), (7, None)]:
        length = 11 if rows is None else count
        feeds = {nodes.name: np.zeros((8, count, 32)), edges.name: np.zeros((8, length, count))}
        assert plan.batch.rows(feeds) == rows


def test_time_is_not_taken_for_a_baked_batch():
    """The tokens are batch-major and the memory is time-major. Time could be divided in part."""
    x, memory = tf.placeholder(tf.float32, [4, 16, 64]), tf.placeholder(tf.float32, [16, 4, 64])

    def dense(x):
        return tf.tanh(tf.tensordot(x, tf.Variable(tf.ones([int(x.shape[-1]), 64])), 1))

    wide = dense(dense(tf.einsum("ibd,jbd->ibj", tf.transpose(x, [1, 0, 2]), dense(memory))))

    plan = plan_for(tf.reduce_mean(wide), {x: (4, 16, 64), memory: (16, 4, 64)})

    assert plan.batch.axes == {x.name: 0, memory.name: 1}
