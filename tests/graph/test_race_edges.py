"""What keeps an order through TensorFlow's own optimiser, and graphs that grow in any order."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from din_parallel.compat.private_graph import PrivateGraph
from din_parallel.graph.effects import Effects
from din_parallel.graph.races import find_races, settle
from din_parallel.graph.subgraph import Subgraph

pytestmark = pytest.mark.every_stack


def test_penalty_is_computed_before_its_weights_are_updated():
    with tf.Graph().as_default() as graph:
        x, factor = tf.placeholder(tf.float32, [None, 2]), tf.Variable(1.0, trainable=False)
        weights = [tf.Variable(np.eye(2, dtype="float32"), use_resource=False) for _ in "ab"]
        penalties = [*map(tf.nn.l2_loss, weights)]
        loss = tf.reduce_mean(x @ weights[0] @ weights[1]) + factor * tf.add_n(penalties) * 0.1
        train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
        step = Subgraph(graph, [loss.name], [train.name], [x.name])
        settle(step, find_races(step, Effects(step)))
        update = [node for node in step if node.rule.optimizer][-1]
        for name in update.controls:
            update.operation._add_control_input(graph.get_operation_by_name(name))
        ran = tf.RunMetadata()
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            options = tf.RunOptions(output_partition_graphs=True)
            session.run([loss, train], {x: [[1, 2]]}, options, ran)

    optimised = tf.graph_util.extract_sub_graph(ran.partition_graphs[0], [update.name])
    assert {penalty.op.name for penalty in penalties} <= {node.name for node in optimised.node}


def test_op_may_come_after_those_in_its_scope():
    private = PrivateGraph()
    with tf.Graph().as_default() as graph:
        with tf.name_scope("late") as scope:
            value = tf.constant(3.0)
        private.add(graph.as_graph_def())
        variable = tf.raw_ops.VariableV2(shape=[], dtype=tf.float32, name=scope)
        store = tf.assign(variable, value)
        private.add(graph.as_graph_def())
        same = tf.raw_ops.VariableV2(shape=[], dtype=tf.float32, shared_name="late")
        total = same + variable
        private.add(graph.as_graph_def())

    with tf.Session(graph=private.graph) as session:
        private.run(session, [], [store.op.name], {})
        assert private.run(session, [total.name], [], {}) == [6]
