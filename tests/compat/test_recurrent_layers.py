"""What 1.15 cannot be asked on a CPU: cuDNN's checkpoints and dropout. And our errors."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from simulation import tf1_graph

from din_parallel.compat.contrib.cudnn_rnn import cells, layers
from din_parallel.compat.contrib.rnn import stacks
from din_parallel.compat.contrib.seq2seq import attention, beam_search, decoding, helpers
from din_parallel.compat.contrib.seq2seq.attention_wrapper import AttentionWrapper

INPUTS = np.random.RandomState(0).randn(5, 4, 3).astype(np.float32)
LSTM = layers.CudnnLSTM, cells.CudnnCompatibleLSTMCell
GRU = layers.CudnnGRU, cells.CudnnCompatibleGRUCell


def through_checkpoint(build, path, restore):
    with tf1_graph(), tf.Session() as session:
        outputs, saved = build()
        saver = tf.train.Saver(saved)
        if restore:
            saver.restore(session, path)
        else:
            for variable in tf.global_variables():
                variable.load(np.random.RandomState(1).randn(*variable.shape.as_list()), session)
            saver.save(session, path)
        return session.run(outputs)


@pytest.mark.parametrize(("layer", "cell"), [LSTM, GRU])
def test_layers_and_compatible_cells_read_each_others_checkpoints(layer, cell, tmp_path):
    def fused(canonical_only=False):
        stack = layer(2, 2, direction="bidirectional", name="encoder")
        outputs, _ = stack(tf.constant(INPUTS))
        return outputs, [stack.saveable] if canonical_only else None

    def ordinary():
        ways = ([cell(2), cell(2)] for _ in range(2))
        with tf.variable_scope("encoder"):
            return stacks.stack_bidirectional_dynamic_rnn(
                *ways, tf.constant(INPUTS), dtype=tf.float32, time_major=True
            )[0], None

    path = str(tmp_path / "model")
    expected = through_checkpoint(fused, path, restore=False)
    for build in (fused, ordinary, lambda: fused(canonical_only=True)):
        found = through_checkpoint(build, path, restore=True)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_cudnn_drops_out_only_between_layers_and_in_training():
    with tf1_graph(), tf.Session() as session:
        one, two = (layers.CudnnGRU(depth, 4, dropout=0.5) for depth in (1, 2))
        inputs = tf.constant(INPUTS)
        pairs = [[layer(inputs), layer(inputs, training=False)] for layer in (one, two)]
        session.run(tf.global_variables_initializer())
        shallow, deep = session.run(pairs)
    (trained, (trained_states,)), (plain, (plain_states,)) = deep
    np.testing.assert_array_equal(shallow[0][0], shallow[1][0])
    np.testing.assert_array_equal(trained_states[0], plain_states[0])
    assert not np.allclose(trained, plain)


def test_one_cudnn_layer_takes_the_batch_first():
    with tf1_graph(), tf.Session() as session:
        layer, start = layers.CudnnGRU(1, 3), tf.constant(INPUTS[:1])
        by_time = layer(tf.constant(INPUTS), (start,))
        swapped = [tf.transpose(tensor, [1, 0, 2]) for tensor in (INPUTS, start)]
        by_row = layer(swapped[0], (swapped[1],), time_major=False)
        session.run(tf.global_variables_initializer())
        for expected, found in zip(*map(tf.nest.flatten, session.run([by_time, by_row]))):
            np.testing.assert_allclose(found.swapaxes(0, 1), expected, rtol=1e-4, atol=1e-5)


def test_a_shared_cudnn_variable_is_saved_once():
    with tf1_graph():
        for _ in range(2):
            with tf.variable_scope("tower", reuse=tf.AUTO_REUSE):
                layers.CudnnLSTM(1, 2)(tf.constant(INPUTS))
        assert len(tf.global_variables()) == len(tf.get_collection("saveable_objects")) == 1


def attentive(units=3, lengths=None):
    mechanism = attention.LuongAttention(units, INPUTS, lengths)
    return AttentionWrapper(tf.nn.rnn_cell.BasicRNNCell(3), mechanism)


def one_step(cell):
    return cell(tf.zeros([5, 2]), cell.zero_state(5, tf.float32))


def searched(state_rows, **options):
    cell, state = tf.nn.rnn_cell.BasicRNNCell(3), tf.zeros([state_rows, 3])
    decoder = beam_search.BeamSearchDecoder(cell, INPUTS[0], [0, 0], 1, state, 3, **options)
    return decoding.dynamic_decode(decoder)


MISTAKES = {
    "as wide as its keys": lambda: one_step(attentive(units=2)),
    "greater than zero": lambda: attentive(lengths=[1, 2, 0, 4, 4]),
    "one batch size": lambda: attentive().zero_state(10, tf.float32),
    "clone": lambda: attentive()(tf.zeros([5, 2]), tf.zeros([5, 3])),
    "incompatible": lambda: attentive()
    .zero_state(5, tf.float32)
    .clone(cell_state=tf.zeros([5, 2])),
    "must be a vector": lambda: helpers.TrainingHelper(INPUTS, 4),
    "must be a Layer": lambda: searched(6, output_layer=tf.tanh),
    "tile_batch": lambda: searched(2),
    "unless a cell has attention": lambda: searched(6, coverage_penalty_weight=0.1),
    "skips its input": lambda: layers.CudnnGRU(1, 3, "auto_select")(tf.constant(INPUTS)),
    "several layers": lambda: layers.CudnnGRU(2, 3)(tf.constant(INPUTS), time_major=False),
    "a tuple of 2": lambda: layers.CudnnLSTM(1, 3)(tf.constant(INPUTS), (tf.zeros([1, 4, 3]),)),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_named(words):
    errors = ValueError, TypeError, NotImplementedError, tf.errors.InvalidArgumentError
    with tf1_graph(), pytest.raises(errors, match=words):
        MISTAKES[words]()
