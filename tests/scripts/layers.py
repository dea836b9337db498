"""Layers and losses that draw random numbers, use the whole batch, or rearrange it."""

import tensorflow.compat.v1 as tf
from harness import (
    case,
    dense,
    floats,
    integers,
    main,
    normal,
    random,
    sgd,
    squared,
    train,
    weights,
)
from tensorflow.python.framework import function


def on_rows(layer, rows=None):
    x, training = floats(rows, 3), tf.placeholder(tf.bool, [])
    loss = squared(dense(layer(dense(x, 8), training), 8) - 0.5)
    options = {"sizes": [rows]} if rows else {}
    return train(loss, lambda n: {x: normal(n, 3), training: random.rand() < 0.7}, **options)


@case
def dropout_on_a_training_flag():
    return on_rows(lambda h, training: tf.layers.dropout(h, 0.3, training=training))


@case
def dropout_with_a_baked_batch():
    return on_rows(lambda h, _: tf.nn.dropout(h, 0.7), rows=8)


@case
def noise_for_rows_and_for_weights():
    def layer(h, _):
        kernel = tf.nn.dropout(weights(8, 8), 0.8) + tf.truncated_normal([8, 8], stddev=0.1)
        steps = tf.random_uniform([tf.shape(h)[0], 1], 0, 3, tf.int32)
        doubles = tf.cast(tf.random_normal(tf.shape(h), dtype=tf.float64), tf.float32)
        shared = tf.nn.dropout(h, 0.7, noise_shape=[1, 8])
        return tf.matmul(shared + 0.1 * doubles + 0.1 * tf.cast(steps, tf.float32), kernel)

    return on_rows(layer)


@case
def sampled_and_shuffled_input():
    x = floats(None, 3)
    picks = tf.cast(tf.multinomial(x, 2), tf.float32)
    loss = squared(dense(dense(tf.random_shuffle(x), 8), 2) - picks)
    return train(loss, lambda n: {x: normal(n, 3)})


def on_sequences(encode, rows=None):
    x = floats(rows, None, 4)
    loss = squared(dense(encode(x), 4) - x)
    options = {"sizes": [rows]} if rows else {}
    return train(loss, lambda n: {x: normal(n, random.randint(2, 5), 4)}, **options)


@case
def dropout_inside_a_dynamic_rnn():
    cell = tf.nn.rnn_cell.DropoutWrapper(tf.nn.rnn_cell.GRUCell(8), 0.8, 0.8, 0.8)
    # Turns that overlap race for their random numbers, on one device too.
    options = {"dtype": tf.float32, "parallel_iterations": 1}
    return on_sequences(lambda x: tf.nn.dynamic_rnn(cell, x, **options)[0])


@case
def decoder_that_stops_when_all_rows_have_finished():
    x, lengths, kernel = floats(None, 3), integers(None), weights(8, 8)

    def body(turn, finished, state):
        state = tf.where(finished, state, tf.tanh(tf.matmul(state, kernel)))
        return turn + 1, finished | (turn + 1 >= lengths), state

    first = [0, tf.equal(lengths, 0), dense(x, 8)]
    last = tf.while_loop(lambda turn, finished, _: ~tf.reduce_all(finished), body, first)[2]
    return train(
        squared(last - 0.5), lambda n: {x: normal(n, 3), lengths: random.randint(5, size=n)}
    )


def heads_stacked_on_the_batch_axis(x):
    q, k, v = (tf.concat(tf.split(dense(x, 8), 2, axis=2), 0) for _ in range(3))
    scores = tf.matmul(q, k, transpose_b=True) + tf.tile(x[:, None, :, 0], [2, 1, 1])
    causal = tf.matrix_band_part(tf.ones_like(scores[0]), -1, 0)
    allowed = tf.tile(causal[None], [tf.shape(scores)[0], 1, 1]) > 0
    attention = tf.nn.softmax(tf.where(allowed, scores, -1e9 * tf.ones_like(scores)))
    return tf.concat(tf.split(tf.matmul(tf.nn.dropout(attention, 0.8), v), 2), 2)


@case
def attention_with_stacked_heads():
    return on_sequences(heads_stacked_on_the_batch_axis)


@case
def attention_with_stacked_heads_and_a_baked_batch():
    return on_sequences(heads_stacked_on_the_batch_axis, rows=4)


@case
def time_major_rows_against_a_whole_tensor():
    def encode(x):
        flat = dense(tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 4]), 8)
        mixed = dense(flat + 0.1 * tf.cumsum(flat), 8)
        return tf.transpose(tf.reshape(mixed, [tf.shape(x)[1], -1, 8]), [1, 0, 2])

    return on_sequences(encode)


@case
def time_major_rows_cut_from_behind_a_memory():
    def encode(x):
        new = tf.transpose(x, [1, 0, 2])
        steps, rows = tf.shape(new)[0], tf.shape(new)[1]
        queries = dense(tf.concat([tf.ones([2, rows, 4]), new], 0), 256)[-steps:]
        heads = dense(tf.reshape(queries, [steps, rows, 64, 4]), 2)
        return tf.transpose(tf.reshape(heads[:, :, :4], [steps, rows, 8]), [1, 0, 2])

    return on_sequences(encode)


@case
def positions_gathered_from_flattened_rows():
    x, positions = floats(4, 3, 2), integers(4, 2)
    flat = tf.reshape(dense(x, 8), [12, 8])
    picked = tf.gather(flat, tf.reshape(positions + 3 * tf.range(4)[:, None], [-1]))
    return train(
        squared(dense(picked, 8) - 0.5),
        lambda n: {x: normal(4, 3, 2), positions: random.randint(3, size=(4, 2))},
    )


def normalised_images(fused, rows=None):
    def normalised(h, training):
        options = {"momentum": 0.8, "epsilon": 0.01, "fused": fused}
        return tf.layers.batch_normalization(h, training=training, **options)

    def by_own_moments():
        return tf.nn.fused_batch_norm(h, scale, offset, epsilon=0.01)[0]

    x, training = floats(rows, 4, 4, 2), tf.placeholder(tf.bool, [])
    scale, offset = weights(3), weights(3)
    h = normalised(tf.layers.conv2d(x, 3, 3, padding="same", use_bias=False), training=True)
    h = normalised(tf.tanh(h), training=False)
    h = tf.cond(training, by_own_moments, lambda: h * scale)
    h = tf.image.resize_nearest_neighbor(tf.tanh(h), [8, 8])
    h = tf.image.resize_bilinear(tf.layers.conv2d_transpose(h, 2, 2, 2), [4, 4])
    loss = squared(h - x)
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        update = sgd(loss)

    def feeds(n):
        return {x: 1 + normal(rows or n, 4, 4, 2), training: random.rand() < 0.7}

    return train(loss, feeds, update=update)


@case
def fused_batch_norm():
    return normalised_images(fused=True)


@case
def fused_batch_norm_with_a_baked_batch():
    return normalised_images(rows=4, fused=True)


@case
def unfused_batch_norm():
    return normalised_images(fused=False)


@case
def dilated_convolution():
    def encode(x):
        return tf.layers.conv1d(dense(x, 8), 8, 2, padding="same", dilation_rate=2)

    return on_sequences(encode)


@case
def fused_lstm_ops():
    def encode(x):
        state = dense(x[:, 0], 4)
        if tf.__version__.startswith("1."):  # Contrib has these, the GRU in a library of its own.
            from tensorflow.contrib import rnn

            state, _ = rnn.GRUBlockCellV2(4)(x[:, 0], state)
            state, _ = rnn.LSTMBlockCell(4, use_peephole=True)(x[:, 0], (state, state))
        cell = {"w": weights(8, 16), "b": weights(16), "use_peephole": True}
        cell.update({name: weights(4) for name in ("wci", "wcf", "wco")})
        steps, x = tf.shape(x, out_type=tf.int64)[1], tf.transpose(x, [1, 0, 2])
        h = tf.raw_ops.BlockLSTM(seq_len_max=steps, x=x, cs_prev=state, h_prev=state, **cell)[-1]
        return tf.transpose(h, [1, 0, 2])

    return on_sequences(encode)


@case
def graph_functions():
    @function.Defun(tf.float32, python_grad_func=lambda op, gradient: gradient - op.inputs[0] / 99)
    def centred(h):
        return h - tf.reduce_mean(h, 0) / 2

    def layer(h, _):
        return tf.reshape(centred(dense(tf.nn.swish(h), 8)), [tf.shape(h)[0], 8])

    return on_rows(layer)


def sampled(make_loss):
    x, labels = floats(None, 3), tf.placeholder(tf.int64, [None, 1])
    losses = make_loss(weights(30, 16), weights(30), labels, dense(x, 16), 6, 30)
    return train(
        tf.reduce_mean(losses), lambda n: {x: normal(n, 3), labels: random.randint(30, size=(n, 1))}
    )


@case
def sampled_softmax():
    return sampled(tf.nn.sampled_softmax_loss)


@case
def noise_contrastive_estimation():
    return sampled(tf.nn.nce_loss)


if __name__ == "__main__":
    main()
