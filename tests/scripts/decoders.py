"""Recurrent models of `tf.contrib`: decoders with attention, and the fused cells."""

import functools

import harness
import numpy as np
import tensorflow as tensorflow_1
import tensorflow.compat.v1 as tf
from harness import case, integers, random, weights

STEPS, WORDS, UNITS, LONGEST = 4, 30, 32, 5
SIZES = (13, 2)
rnn, seq2seq = tensorflow_1.contrib.rnn, tensorflow_1.contrib.seq2seq


class Translation:
    """A batch of sentence pairs, and the encoder's results."""

    def __init__(self, rows=None):
        self.sizes = [rows] if rows else SIZES
        self.source, self.target = integers(rows, None), integers(rows, None)
        self.source_lengths, self.lengths = integers(rows), integers(rows)
        self.rows = rows or tf.shape(self.source)[0]
        self.table = weights(WORDS, UNITS)
        self.words = tf.nn.embedding_lookup(self.table, self.target)

    def encode(self, cell=None):
        words = tf.nn.embedding_lookup(self.table, self.source)
        cell = cell or rnn.GRUCell(UNITS)
        return tf.nn.dynamic_rnn(cell, words, self.source_lengths, dtype=tf.float32)

    def attending(self, kind=None, cell=None, **options):
        """A decoder's cell, and its first state."""
        attention = (kind or seq2seq.LuongAttention)(UNITS, self.encode()[0], self.source_lengths)
        cell = seq2seq.AttentionWrapper(cell or rnn.LSTMCell(UNITS), attention, **options)
        return cell, cell.zero_state(self.rows, tf.float32)

    def decode(self, cell, state, helper=None, **options):
        helper = helper or seq2seq.TrainingHelper(self.words, self.lengths)
        decoder = seq2seq.BasicDecoder(cell, helper, state, tf.layers.Dense(WORDS))
        return seq2seq.dynamic_decode(decoder, **options)

    def feeds(self, rows):
        found = {}
        for words, lengths in ((self.source, self.source_lengths), (self.target, self.lengths)):
            found[lengths] = random.randint(1, LONGEST + 1, size=rows)
            found[words] = random.randint(WORDS, size=(rows, found[lengths].max()))
        return found

    def train(self, logits, fetches=()):
        turns = tf.shape(logits)[1]
        mask = tf.sequence_mask(self.lengths, turns, tf.float32)
        return self.minimise(seq2seq.sequence_loss(logits, self.target[:, :turns], mask), fetches)

    def minimise(self, loss, fetches=()):
        variables = tf.trainable_variables()
        gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 1.0)
        update = tf.train.GradientDescentOptimizer(0.5).apply_gradients(zip(gradients, variables))
        with harness.start() as session:
            steps = [
                session.run([update, loss, fetches], self.feeds(rows))[1:]
                for rows in np.resize(self.sizes, STEPS)
            ]
            return steps, session.run(variables)


@case
def luong_attention_with_time_first():
    model = Translation()
    cell, state = model.attending(attention_layer_size=UNITS)
    words = tf.nn.embedding_lookup(model.table, tf.transpose(model.target))
    helper = seq2seq.TrainingHelper(words, model.lengths, time_major=True)
    logits = model.decode(cell, state, helper, output_time_major=True)[0].rnn_output
    turns = tf.shape(logits)[0]
    labels = tf.transpose(model.target)[:turns]
    each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    mask = tf.transpose(tf.sequence_mask(model.lengths, turns, tf.float32))
    return model.minimise(tf.reduce_sum(each * mask) / tf.cast(model.rows, tf.float32))


@case
def bahdanau_attention_over_two_layers():
    model = Translation()
    layers = [rnn.DropoutWrapper(rnn.LSTMCell(UNITS), output_keep_prob=0.8) for _ in range(2)]
    parts = model.attending(seq2seq.BahdanauAttention, rnn.MultiRNNCell(layers))
    longest = tf.reduce_max(model.lengths)
    outputs, *_ = model.decode(*parts, impute_finished=True, maximum_iterations=longest)
    return model.train(outputs.rnn_output, outputs.sample_id)


@case
def alignment_history_of_a_baked_batch():
    model = Translation(7)
    outputs, state, lengths = model.decode(*model.attending(alignment_history=True))
    return model.train(outputs.rnn_output, [state.alignment_history.stack(), lengths])


@case
def lookups_inside_the_loop():
    model = Translation()
    words = tf.transpose(tf.pad(model.target, [[0, 0], [0, 1]]))

    def given(turn):
        return turn >= model.lengths, tf.nn.embedding_lookup(model.table, words[turn])

    helper = seq2seq.CustomHelper(
        lambda: given(0),
        lambda time, outputs, state: tf.argmax(outputs, 1, output_type=tf.int32),
        lambda time, outputs, state, sample_ids: (*given(time + 1), state),
    )
    return model.train(model.decode(*model.attending(), helper)[0].rnn_output)


@case
def normalised_attention_with_scheduled_outputs():
    model = Translation()
    kind = functools.partial(seq2seq.BahdanauAttention, normalize=True)
    helper = seq2seq.ScheduledOutputTrainingHelper(
        model.words, model.lengths, 0.4, next_inputs_fn=tf.layers.Dense(UNITS, tf.nn.relu)
    )
    outputs, *_ = model.decode(*model.attending(kind), helper, parallel_iterations=1)
    return model.train(outputs.rnn_output, outputs.sample_id)


def tagging(cell):
    model = Translation()
    outputs, _ = tf.nn.dynamic_rnn(cell, model.words, model.lengths, dtype=tf.float32)
    return model.train(tf.layers.dense(outputs, WORDS))


@case
def lstm_block_cell():
    return tagging(rnn.LSTMBlockCell(UNITS, use_peephole=True))


@case
def gru_block_cell():
    return tagging(rnn.GRUBlockCellV2(UNITS))


@case
def fused_lstm():
    model = Translation()
    words = tf.transpose(model.words, [1, 0, 2])
    cell = rnn.LSTMBlockFusedCell(UNITS)
    outputs, last = cell(words, dtype=tf.float32, sequence_length=model.lengths)
    return model.train(tf.layers.dense(tf.transpose(outputs + last.h, [1, 0, 2]), WORDS))
