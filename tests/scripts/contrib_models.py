"""Models built from tf.contrib: their variables, and their outputs around a training step."""

import itertools
import os

import numpy as np
import tensorflow as tf
import tensorflow.contrib.slim as slim
from tensorflow.contrib import crf, legacy_seq2seq, rnn
from tensorflow.contrib.layers.python.layers import batch_norm
from tensorflow.contrib.rnn.python.ops.core_rnn_cell import _linear

LENGTHS = np.array([5, 3, 1, 0], np.int32)


def numbers(*shape):
    return tf.constant(np.random.RandomState(sum(shape)).randn(*shape), tf.float32)


def ids(limit, *shape):
    return tf.constant(np.random.RandomState(sum(shape)).randint(limit, size=shape), tf.int32)


def layers():
    contrib = tf.contrib.layers
    with slim.arg_scope([slim.conv2d], weights_regularizer=contrib.l2_regularizer(0.1)):
        images = slim.conv2d(numbers(4, 6, 6, 8), 8, 3, normalizer_fn=slim.batch_norm)
    images = batch_norm(slim.max_pool2d(images, 2), fused=False, updates_collections=None)
    rows = contrib.layer_norm(contrib.fully_connected(contrib.flatten(images), 4))
    words = contrib.embed_sequence(ids(30, 4, 5), 30, 10, scope="words")
    again = contrib.embed_sequence(ids(30, 4, 6), unique=True, scope="words", reuse=True)
    return [rows, words, again, tf.losses.get_regularization_loss()]


def core_layers():
    images = tf.layers.conv2d(numbers(4, 6, 6, 8), 8, 3, use_bias=False)
    images = tf.layers.batch_normalization(images, training=True)
    rows = tf.layers.dense(tf.layers.flatten(images), 4)
    return [tf.layers.dense(slim.fully_connected(rows, 3), 2)]


def keras_layers():
    words = tf.keras.layers.Embedding(30, 10)(ids(30, 4, 5))
    stack = tf.keras.layers.RNN([tf.keras.layers.GRUCell(2), tf.keras.layers.SimpleRNNCell(2)])
    return [tf.keras.layers.Dense(3)(tf.keras.layers.LSTM(8)(words)), stack(words)]


def cells():
    stack = rnn.MultiRNNCell([rnn.DropoutWrapper(rnn.LSTMCell(8)), rnn.GRUCell(8)])
    cell = rnn.OutputProjectionWrapper(stack, 3, tf.tanh)
    return tf.nn.dynamic_rnn(cell, numbers(4, 5, 8), LENGTHS, dtype=tf.float32)


def own_cell():
    class Cell(rnn.RNNCell):
        state_size = output_size = 3

        def call(self, inputs, state):
            return (tf.tanh(_linear([inputs, state], 3, True)),) * 2

    return rnn.static_rnn(Cell(), tf.unstack(numbers(5, 4, 2)), dtype=tf.float32)


def bidirectional():
    forward, backward = ([rnn.BasicRNNCell(3), rnn.BasicLSTMCell(2)] for _ in range(2))
    return rnn.stack_bidirectional_dynamic_rnn(
        forward, backward, numbers(4, 5, 2), dtype=tf.float32, sequence_length=LENGTHS
    )


def decoder():
    cell, steps = rnn.BasicLSTMCell(3), tf.unstack(numbers(5, 4, 3))
    start = cell.zero_state(4, tf.float32)
    logits, state = legacy_seq2seq.rnn_decoder(steps, start, cell)
    looped = legacy_seq2seq.rnn_decoder(steps, start, cell, lambda last, step: last * step)
    given = logits, tf.unstack(ids(3, 5, 4)), tf.unstack(tf.transpose(weights()))
    losses = [legacy_seq2seq.sequence_loss(*given, *flags) for flags in switches(2)]
    by_row = [legacy_seq2seq.sequence_loss_by_example(*given, *flags) for flags in switches(1)]
    return [logits, state, looped, losses, by_row]


def sequence_loss():
    given = tf.get_variable("logits", [4, 5, 3]), ids(3, 4, 5), weights()
    allowed = [f for f in switches(4) if not (f[0] and f[2]) and not (f[1] and f[3])]
    return [tf.contrib.seq2seq.sequence_loss(*given, *flags) for flags in allowed]


def random_field():
    scores = tf.get_variable("scores", [4, 5, 3]) * 5
    outputs, moves = [], None
    for time, known in ((5, None), (1, 1)):
        unsized = tf.placeholder_with_default(scores[:, :time], [None, known, 3])
        lengths = tf.constant(np.minimum(LENGTHS, time))
        tags = tf.placeholder_with_default(ids(3, 4, time), [None, known])
        likelihood, moves = crf.crf_log_likelihood(unsized, tags, lengths, moves)
        outputs += [likelihood, crf.crf_decode(unsized, moves, lengths)]
    return outputs


def weights():
    return tf.sequence_mask(LENGTHS, 5, tf.float32) * tf.abs(numbers(4, 5))


def switches(count):
    return itertools.product([True, False], repeat=count)


def exercise(model, checkpoint, restore):
    tf.set_random_seed(1)
    outputs = tf.nest.flatten(model())
    variables = {variable.op.name: variable for variable in tf.global_variables()}
    # Decoding has no gradient on TensorFlow 1.15.
    smooth = outputs[::3] if model is random_field else outputs
    loss = tf.add_n([tf.reduce_mean(tf.sin(output + 1)) for output in smooth])
    step = slim.learning.create_train_op(loss, tf.train.MomentumOptimizer(0.1, 0.9))
    saver = tf.train.Saver()
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # It takes most of the time.
    with tf.Session(config=config) as session:
        session.run(tf.global_variables_initializer())
        initial = session.run(variables)
        if restore:
            saver.restore(session, checkpoint)
        else:
            session.run(step)
            saver.save(session, checkpoint, write_meta_graph=False)
        values = session.run(outputs)
        session.run(step)
        values += session.run([*outputs, *(variables[name] for name in sorted(variables))])
    return {
        "initial": {name: [v.size, float(v.mean()), float(v.std())] for name, v in initial.items()},
        "values": [value.tolist() for value in values],
    }


def survey(directory, restore):
    results = {}
    models = [layers, core_layers, keras_layers, cells, own_cell, bidirectional]
    for model in [*models, decoder, sequence_loss, random_field]:
        with tf.Graph().as_default():
            path = os.path.join(directory, model.__name__)
            results[model.__name__] = exercise(model, path, restore)
    return results
