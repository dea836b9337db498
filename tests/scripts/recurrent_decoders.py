"""Models of tf.contrib.seq2seq, with the kinds of subclass that scripts write."""

import collections

import numpy as np
import tensorflow as tf
from recurrent_data import LENGTHS, WITH_EMPTY_ROW, apart, ids, numbers, unsized
from tensorflow.contrib import rnn, seq2seq
from tensorflow.contrib.seq2seq.python.ops import attention_wrapper, beam_search_decoder
from tensorflow.contrib.seq2seq.python.ops.decoder import Decoder
from tensorflow.contrib.seq2seq.python.ops.helper import Helper
from tensorflow.python.layers import core
from tensorflow.python.ops import rnn_cell_impl

WORDS, END = 6, 2


def decode(cell, helper, layer=None, state=None, **options):
    state = cell.zero_state(helper.batch_size, tf.float32) if state is None else state
    decoder = seq2seq.BasicDecoder(cell, helper, state, layer)
    return seq2seq.dynamic_decode(decoder, parallel_iterations=1, **options)


def attentive(memory, lengths, **options):
    mechanism = seq2seq.LuongAttention(3, memory, lengths, scale=True)
    return seq2seq.AttentionWrapper(rnn.BasicLSTMCell(3), mechanism, 4, **options)


def training_and_inference():
    """One cell and one layer serve two decoders."""
    table, layer = tf.get_variable("table", [WORDS, 2]), core.Dense(WORDS, name="projection")
    cell = attentive(unsized(numbers(4, 5, 2), 2), unsized(LENGTHS), alignment_history=True)
    encoded = rnn.LSTMStateTuple(unsized(numbers(4, 3)), unsized(numbers(4, 3) / 2))
    lengths = unsized(WITH_EMPTY_ROW)
    helpers = [
        seq2seq.TrainingHelper(unsized(numbers(4, 4, 2), 2), lengths),
        seq2seq.GreedyEmbeddingHelper(table, unsized(ids(WORDS, 4)), END),
    ]
    starts = [
        cell.zero_state(tf.size(lengths), tf.float32).clone(cell_state=encoded) for _ in helpers
    ]
    return [
        decode(cell, helper, layer, start, impute_finished=True, maximum_iterations=6)
        for helper, start in zip(helpers, starts)
    ]


def mechanisms():
    memory = numbers(4, 5, 2)
    noise = {"sigmoid_noise": 1.0, "sigmoid_noise_seed": 3}
    all_kinds = [
        seq2seq.BahdanauAttention(8, memory, LENGTHS, normalize=True),
        seq2seq.BahdanauAttention(2, memory, LENGTHS, False, tf.sigmoid, -1.0),
        seq2seq.LuongAttention(3, memory, probability_fn=seq2seq.hardmax),
        seq2seq.LuongAttention(3, memory, custom_key_value_fn=lambda keys, _: (keys * 2, keys)),
        seq2seq.BahdanauMonotonicAttention(2, memory, LENGTHS, True, score_bias_init=-1.0),
        seq2seq.BahdanauMonotonicAttention(2, memory, mode="hard"),
        seq2seq.LuongMonotonicAttention(3, memory, LENGTHS, True, mode="recursive", **noise),
    ]
    cell = seq2seq.AttentionWrapper(
        rnn.GRUCell(3), all_kinds, alignment_history=True, initial_cell_state=numbers(4, 3)
    )
    helper = seq2seq.TrainingHelper(numbers(5, 4, 2), LENGTHS, time_major=True)
    return decode(cell, helper, output_time_major=True, maximum_iterations=3)


def attention_layers():
    def two_steps(**options):
        pair = [seq2seq.LuongAttention(3, numbers(4, 5, depth)) for depth in (2, 4)]
        cell = seq2seq.AttentionWrapper(rnn.BasicRNNCell(3), pair, **options)
        return rnn.static_rnn(cell, tf.unstack(numbers(2, 4, 3)), dtype=tf.float32)

    return apart(
        lambda: two_steps(attention_layer_size=[2, 3], output_attention=False, name="named"),
        lambda: two_steps(
            attention_layer=[tf.layers.Dense(1), core.Dense(2, tf.tanh)],
            cell_input_fn=lambda inputs, attention: inputs + attention,
        ),
    )


def scheduled_helpers():
    table, inputs = tf.get_variable("table", [WORDS, 2]), numbers(4, 5, 2)
    by_output = seq2seq.ScheduledOutputTrainingHelper
    helpers = [
        (seq2seq.ScheduledEmbeddingTrainingHelper(inputs, LENGTHS, table, 0.5, False, 1, 2), WORDS),
        (by_output(inputs, LENGTHS, 0.5, seed=3, auxiliary_inputs=numbers(4, 5, 1)), 2),
        (by_output(inputs, LENGTHS, 0.5, seed=4, next_inputs_fn=lambda rows: rows[:, 1:]), 3),
    ]
    return [decode(rnn.BasicRNNCell(units), helper) for helper, units in helpers]


def inference_helpers():
    table, first = tf.get_variable("table", [WORDS, 2]), numbers(4, 2)
    helpers = [
        (seq2seq.SampleEmbeddingHelper(table, ids(WORDS, 4), END, 0.5, seed=1), WORDS),
        (
            seq2seq.InferenceHelper(
                tf.sin, [2], tf.float32, first, lambda x: x[:, 0] > 0.3, tf.exp
            ),
            2,
        ),
    ]
    custom = seq2seq.CustomHelper(
        lambda: (tf.zeros([4], tf.bool), first),
        lambda time, outputs, state: tf.argmax(outputs, 1, output_type=tf.int32),
        lambda time, outputs, state, sample_ids: (time + 1 >= LENGTHS, outputs, state / 2),
    )
    limited = [decode(rnn.BasicRNNCell(n), helper, maximum_iterations=4) for helper, n in helpers]
    return limited, decode(rnn.BasicRNNCell(2), custom, state=first)


def changed_endings():
    """The lengths that a TrainingHelper was given do not always decide the number of steps."""

    class Impatient(seq2seq.TrainingHelper):
        def next_inputs(self, time, outputs, state, **others):
            finished, *rest = super().next_inputs(time, outputs, state, **others)
            return (finished | (time > 0), *rest)

    class Shortened(seq2seq.TrainingHelper):
        def __init__(self, inputs, lengths):
            super().__init__(inputs, lengths)
            self._sequence_length -= 1

    class Hasty(seq2seq.BasicDecoder):
        def step(self, time, inputs, state, name=None):
            *rest, finished = super().step(time, inputs, state)
            return (*rest, finished | (time > 1))

    cell, inputs = rnn.BasicRNNCell(2), numbers(4, 5, 2)
    hasty = Hasty(cell, seq2seq.TrainingHelper(inputs, LENGTHS), numbers(4, 2))
    helpers = Impatient(inputs, LENGTHS), Shortened(inputs, LENGTHS)
    return [seq2seq.dynamic_decode(hasty), *(decode(cell, helper) for helper in helpers)]


def speech():
    """A mechanism, a cell, a helper and a decoder of the script's own, on private names."""
    frames = numbers(4, 3, 2)
    output = collections.namedtuple("Output", "frame stop")

    class Cumulative(attention_wrapper.BahdanauAttention):
        def __call__(self, query, state):
            with tf.variable_scope(None, "cumulative", [query]):
                direction = tf.get_variable("direction", [self._num_units])
                keys = self.keys + state[:, :, None]
                score = attention_wrapper._bahdanau_score(self.query_layer(query), keys, direction)
            alignments = self._probability_fn(score, state)
            return alignments, alignments + state

    class Cell(rnn_cell_impl.RNNCell):
        output_size, state_size = 2, (3, 5)

        def __init__(self, mechanism):
            super().__init__()
            self.mechanism, self.inner = mechanism, rnn.GRUCell(3)

        def __call__(self, inputs, state):
            query, inner = self.inner(inputs, state[0])
            found = attention_wrapper._compute_attention(self.mechanism, query, state[1], None)
            return found[0], (inner, found[2])

    class Frames(Helper):
        batch_size, sample_ids_shape, sample_ids_dtype = 4, tf.TensorShape([]), np.int32

        def initialize(self, name=None):
            return tf.tile([False], [4]), tf.zeros([4, 2])

        def sample(self, time, outputs, state, name=None):
            return tf.tile([0], [4])

        def next_inputs(self, time, outputs, state, sample_ids, name=None):
            return time + 1 >= 3, frames[:, time], state

    class Stopping(Decoder):
        batch_size, output_size = 4, output(2, tf.TensorShape([1]))
        output_dtype = output(tf.float32, tf.float32)

        def initialize(self, name=None):
            return (*Frames().initialize(), cell.zero_state(4, tf.float32))

        def step(self, time, inputs, state, name=None):
            frame, state = cell(inputs, state)
            finished, inputs, state = Frames().next_inputs(time, frame, state, None)
            return output(frame, tf.layers.dense(frame, 1)), state, inputs, finished

    cell = Cell(Cumulative(3, numbers(4, 5, 2), LENGTHS))
    stack = rnn.OutputProjectionWrapper(rnn.MultiRNNCell([attentive(frames, None)]), 2)
    return seq2seq.dynamic_decode(Stopping(), impute_finished=True), decode(stack, Frames())


def search(cell, start_tokens, state, **options):
    table = tf.get_variable("table", [WORDS, 2])
    decoder = seq2seq.BeamSearchDecoder(
        cell, table, start_tokens, END, state, 3, core.Dense(WORDS), **options
    )
    return seq2seq.dynamic_decode(decoder, maximum_iterations=6)


def beam_search():
    def plain():
        start = seq2seq.tile_batch(numbers(4, 3), 3)
        return search(rnn.GRUCell(3), ids(WORDS, 4), start)

    def with_history(size):
        tiled = seq2seq.tile_batch((size(numbers(4, 5, 2)), size(LENGTHS)), 3)
        cell, first = attentive(*tiled, alignment_history=True), size(ids(WORDS, 4))
        state = cell.zero_state(tf.size(first) * 3, tf.float32)
        return search(cell, first, state, length_penalty_weight=0.7)

    return apart(plain, lambda: with_history(unsized), lambda: with_history(tf.identity))


def stacked_translation():
    """The bottom layer attends, and those above read its attention, with both penalties."""

    class Stack(rnn.MultiRNNCell):
        def __call__(self, inputs, state, scope=None):
            with tf.variable_scope(scope or "multi_rnn_cell"):
                with tf.variable_scope("cell_0_attention"):
                    hidden, bottom = self._cells[0](inputs, state[0])
                with tf.variable_scope("cell_1"):
                    hidden, top = self._cells[1](hidden + bottom.attention[:, :3], state[1])
            return hidden, (bottom, top)

    memory = seq2seq.tile_batch(unsized(numbers(4, 5, 2), 2), 3)
    bottom = attentive(memory, seq2seq.tile_batch(unsized(LENGTHS), 3), output_attention=False)
    top = rnn.DeviceWrapper(rnn.ResidualWrapper(rnn.DropoutWrapper(rnn.NASCell(3))), "/cpu:0")
    cell, first = Stack([bottom, top]), unsized(ids(WORDS, 4))
    state = cell.zero_state(tf.size(first) * 3, tf.float32)
    return search(cell, first, state, length_penalty_weight=1.0, coverage_penalty_weight=0.3)


def beam_trees():
    steps, parents = ids(WORDS, 5, 4, 3), ids(3, 5, 4, 3)
    recorded = tf.get_variable("recorded", [5, 12, 2])
    return [
        seq2seq.gather_tree(steps, parents, [7, 3, 0, 1], END),
        seq2seq.gather_tree(unsized(steps[:0], 3), unsized(parents[:0], 3), [0] * 4, END),
        beam_search_decoder.gather_tree_from_array(recorded, parents, ids(6, 4, 3)),
    ]


MODELS = [
    training_and_inference,
    mechanisms,
    attention_layers,
    scheduled_helpers,
    inference_helpers,
    changed_endings,
    speech,
    beam_trees,
]
# Scripts do not train through these.
SEARCHES = [beam_search, stacked_translation]
