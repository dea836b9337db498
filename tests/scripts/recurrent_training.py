"""Train the named models on fed batches, and print JSON of their losses, weights and guesses."""

import json
import sys

import numpy as np
import tensorflow as tf
from tensorflow.contrib import cudnn_rnn, rnn, seq2seq

WORDS, UNITS, STEPS = 12, 16, 5


def translation(words, lengths, table):
    memory, state = tf.nn.dynamic_rnn(
        rnn.LSTMBlockCell(UNITS), tf.gather(table, words), lengths, dtype=tf.float32
    )
    layer, inner = tf.layers.Dense(WORDS), rnn.LayerNormBasicLSTMCell(UNITS)

    def attending(memory, lengths, state):
        mechanisms = [
            seq2seq.LuongAttention(UNITS, memory, lengths, scale=True),
            seq2seq.BahdanauAttention(UNITS, memory, lengths, normalize=True),
        ]
        cell = seq2seq.AttentionWrapper(inner, mechanisms, [8, 8], alignment_history=True)
        return cell, cell.zero_state(tf.size(lengths), tf.float32).clone(cell_state=state)

    with tf.variable_scope("model"):
        cell, start = attending(memory, lengths, state)
        helper = seq2seq.TrainingHelper(tf.gather(table, words), lengths)
        decoder = seq2seq.BasicDecoder(cell, helper, start, layer)
        logits = seq2seq.dynamic_decode(decoder, impute_finished=True)[0].rnn_output
    with tf.variable_scope("model", reuse=True):
        cell, start = attending(*seq2seq.tile_batch((memory, lengths, state), 2))
        decoder = seq2seq.BeamSearchDecoder(cell, table, words[:, 0], 0, start, 2, layer)
        guesses = seq2seq.dynamic_decode(decoder, maximum_iterations=4)[0].predicted_ids
    return logits, guesses


def scheduled(words, lengths, table):
    given, cell = tf.gather(table, words), rnn.GRUCell(UNITS)
    helper = seq2seq.ScheduledEmbeddingTrainingHelper(given, lengths, table, 0.4, False, 1, 2)
    start = cell.zero_state(tf.size(lengths), tf.float32)
    decoder = seq2seq.BasicDecoder(cell, helper, start, tf.layers.Dense(WORDS))
    return seq2seq.dynamic_decode(decoder, parallel_iterations=1)[0]


def _tagged(by_time, final):
    logits = tf.layers.dense(tf.transpose(by_time + final, [1, 0, 2]), WORDS)
    return logits, tf.argmax(logits, 2)


def fused(words, lengths, table):
    cell = rnn.TimeReversedFusedRNN(rnn.LSTMBlockFusedCell(UNITS))
    outputs, state = cell(tf.gather(table, tf.transpose(words)), None, tf.float32, lengths)
    return _tagged(outputs, state.c)


def cudnn(words, lengths, table):
    layer = cudnn_rnn.CudnnLSTM(2, UNITS, direction="bidirectional", dropout=0.2)
    outputs, (last, _) = layer(tf.gather(table, tf.transpose(words)), sequence_lengths=lengths)
    outputs, _ = cudnn_rnn.CudnnGRU(1, UNITS)(outputs, (last[-1:],))
    return _tagged(outputs, last[0])


def train(model):
    tf.set_random_seed(1)
    words, lengths = tf.placeholder(tf.int32, [None, STEPS]), tf.placeholder(tf.int32, [None])
    logits, guesses = model(words, lengths, tf.get_variable("table", [WORDS, 8]))
    turns = tf.shape(logits)[1]
    mask = tf.sequence_mask(lengths, turns, tf.float32)
    loss = seq2seq.sequence_loss(logits, words[:, :turns], mask)
    weights, random = tf.trainable_variables(), np.random.RandomState(0)
    step = tf.train.MomentumOptimizer(0.05, 0.9).minimize(loss)
    first = [tf.assign(w, random.normal(0, 0.3, w.shape.as_list())) for w in weights]

    def batch():
        # The first rank's rows all end before the longest of the second's.
        sizes = np.sort(random.randint(1, STEPS + 1, 9))
        return {words: random.randint(WORDS, size=(9, STEPS)), lengths: sizes}

    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(first)
        losses = [float(session.run([loss, step], batch())[0]) for _ in range(6)]
        values = session.run([guesses, *weights], batch())
    return [losses, *(value.tolist() for value in values)]


results = {}
for name in sys.argv[1:]:
    with tf.Graph().as_default():
        results[name] = train(globals()[name])
print(json.dumps(results))
