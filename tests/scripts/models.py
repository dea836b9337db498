"""Models whose every training step must be split, with the result of one process."""

import numpy as np
import tensorflow.compat.v1 as tf
from harness import (
    STEPS,
    case,
    dense,
    floats,
    integers,
    main,
    normal,
    random,
    sgd,
    squared,
    start,
    train,
    weights,
)


def regression(make_loss, shape=(None, 3), **options):
    """Train on `make_loss(hidden, targets)`, which may also return things to fetch."""
    x, y = floats(*shape), floats(shape[0], 4)
    made = make_loss(dense(x, 4), y)
    loss, *fetches = made if isinstance(made, tuple) else (made,)
    return train(loss, lambda n: {x: normal(n, 3), y: normal(n, 4)}, fetches, **options)


@case
def mean_loss_and_rows_fetched():
    return regression(lambda h, y: (squared(h - y), h, tf.transpose(h), tf.argmax(h, 1), h > 0))


@case
def sum_loss_with_weight_penalty():
    def loss(h, y):
        penalty = tf.add_n([tf.nn.l2_loss(v) for v in tf.trainable_variables()])
        # Or on one device the penalty's value would race the update.
        with tf.control_dependencies([penalty]):
            error = h - y
        return 0.1 * tf.reduce_sum(tf.square(error)) + 0.1 * penalty

    return regression(loss)


@case
def masked_sum_over_count():
    def loss(h, y):
        mask = tf.cast(y > -0.5, tf.float32)
        masked = tf.reduce_sum(mask * tf.square(h - y)) / (1 + tf.reduce_sum(mask))
        return masked + tf.losses.mean_squared_error(y, h, weights=mask)

    return regression(loss)


@case
def row_count_used_as_a_number():
    def loss(h, y):
        rows = tf.shape(h)[0]
        total = tf.nn.l2_loss(h - y) / tf.cast(rows, tf.float32)
        return total, tf.shape(h), tf.size(h), tf.range(rows), tf.ones([rows, 2]), rows // 2

    return regression(loss)


@case
def other_reductions():
    def loss(h, y):
        spread = tf.reduce_sum(tf.reduce_max(h, 0) - tf.reduce_min(h, 0))
        whole_numbers = tf.reduce_mean(tf.cast(10 * y, tf.int32))
        flags = tf.reduce_any(y > 2), tf.reduce_all(y > -2, 0)
        return (squared(h - y) + 0.1 * spread, tf.reduce_prod(y, 0), whole_numbers, *flags)

    return regression(loss)


@case
def ops_that_mix_rows():
    def loss(h, y):
        mixed = tf.nn.softmax(h, axis=0) + 0.1 * tf.cumsum(h) + tf.reverse(h, [0]) + h[0] + h[::-1]
        return squared(dense(mixed, 4) - y) + tf.reduce_sum(tf.square(h[1:] - h[:-1])) / 50

    return regression(loss)


@case
def in_batch_negatives():
    def loss(h, y):
        logits = tf.matmul(h, dense(y, 4), transpose_b=True)
        return tf.losses.sparse_softmax_cross_entropy(tf.range(tf.shape(h)[0]), logits)

    return regression(loss)


@case
def range_as_row_indices():
    def loss(h, y):
        at = tf.stack([tf.range(tf.shape(h)[0]), tf.argmax(y, 1, output_type=tf.int32)], 1)
        return squared(tf.gather_nd(h, at) - 1)

    return regression(loss)


@case
def rows_stacked_and_cut_apart():
    def loss(h, y):
        both = dense(tf.concat([h, y], 0), 4)
        first, second = tf.split(both, 2)
        return squared(first - second) + squared(both), both

    return regression(loss)


@case
def selected_rows():
    return regression(lambda h, y: tf.nn.l2_loss(tf.boolean_mask(h - y, y[:, 0] > 0)) / 10)


@case
def batch_statistics():
    def loss(h, y):
        normalised = tf.layers.batch_normalization(h, training=True, epsilon=0.1, momentum=0.5)
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            return tf.identity(squared(dense(normalised, 4) - y))

    return regression(loss)


@case
def streaming_metrics():
    def loss(h, y):
        _, accuracy = tf.metrics.accuracy(tf.argmax(y, 1), tf.argmax(h, 1))
        _, auc = tf.metrics.auc(y > 0, tf.sigmoid(h), num_thresholds=5)
        return squared(h - y), accuracy, auc

    return regression(loss)


@case
def baked_placeholder():
    # As many rows as hidden units.
    return regression(
        lambda h, y: squared(
            tf.reshape(h, [4, 2, 2]) - tf.reshape(y, [4, 2, 2]) + tf.ones([4, 1, 1])
        ),
        shape=(4, 3),
        sizes=[4],
    )


@case
def baked_constant():
    return regression(lambda h, y: squared(dense(tf.reshape(h, [5, 4]), 4) - y), sizes=[5])


@case
def reshape_that_sometimes_cuts_a_row_in_two():
    x = floats(None, None)
    loss = squared(dense(tf.reshape(x * weights(), [-1, 4]), 2) - 1)
    return train(loss, lambda n: {x: normal(n, 4 if n % 2 else 6)}, sizes=[7, 2, 5, 10])


@case
def pairs_across_stacked_feeds():
    x = floats(None, None)
    pairs = tf.reshape(tf.stack([x * weights(), tf.tanh(x)]), [-1, 2])
    loss = squared(dense(pairs, 2) - 1)
    return train(loss, lambda n: {x: normal(n, 4 if n == 7 else 3)}, sizes=[7, 6])


@case
def squeeze_of_whichever_axes_are_one():
    x = floats(None, 1, None, 3)
    rows = tf.reshape(tf.squeeze(x), [-1, 3])
    scores = tf.squeeze(dense(rows, 1))
    return train(
        squared(tf.squeeze(scores) - 1),
        lambda n: {x: normal(n, 1, 1 + n % 2 * (n > 1), 3)},
        [scores],
    )


@case
def vector_feed_as_long_as_the_batch():
    x, scale, rows = floats(None, 3), floats(None), integers()
    loss = tf.reduce_sum(tf.square(scale * dense(x, 4) - tf.ones([rows, 4]))) / 20
    return train(loss, lambda n: {x: normal(n, 3), scale: normal(4), rows: n}, sizes=[4, 7, 1, 4])


@case
def feeds_of_unknown_rank_and_strings():
    x, words = tf.placeholder(tf.float32), tf.placeholder(tf.string, [None])
    ids = tf.string_to_hash_bucket_fast(words, 5)
    loss = squared(tf.matmul(x, weights(3, 2)) - tf.gather(weights(5, 2), ids))

    def feeds(n):
        return {x: normal(n, 3), words: [str(word) for word in random.randint(9, size=n)]}

    return train(loss, feeds, [tf.string_join([words, words]), tf.reduce_join(words)])


@case
def branches():
    x, flag = floats(None, 3), tf.placeholder(tf.bool, [])
    h, shift = dense(x, 4), weights(4)
    h = tf.cond(flag, lambda: h - tf.reduce_mean(h * shift, 0), lambda: h + shift)
    loss = tf.cond(tf.reduce_mean(x) > 0, lambda: squared(h - 1), lambda: tf.nn.l2_loss(h) / 9)
    return train(loss, lambda n: {x: normal(n, 3), flag: random.rand() < 0.5})


@case
def convolutions():
    x, labels = floats(None, 8, 8, 2), integers(None)
    h = tf.tanh(tf.nn.bias_add(tf.nn.conv2d(x, weights(3, 3, 2, 3), [1] * 4, "SAME"), weights(3)))
    h = tf.nn.avg_pool(h, [1, 2, 2, 1], [1, 2, 2, 1], "VALID")
    h = tf.nn.depthwise_conv2d(h, weights(2, 2, 3, 1), [1] * 4, "VALID")
    logits = dense(tf.reshape(h, [-1, 27]), 3)
    loss = tf.losses.softmax_cross_entropy(tf.one_hot(labels, 3), logits)
    return train(
        loss,
        lambda n: {x: normal(n, 8, 8, 2), labels: random.randint(3, size=n)},
        [tf.nn.in_top_k(logits, labels, 2)],
    )


def lookups(optimizer, vocabulary=6, penalty=False, **options):
    table, one, many = weights(vocabulary, 3, **options), integers(None), integers(None, None)
    pooled = tf.reduce_mean(tf.nn.embedding_lookup(table, many), 1)
    loss = squared(dense(pooled * tf.nn.embedding_lookup(table, one), 2) - 1)
    if penalty:
        loss += 0.01 * tf.nn.l2_loss(table)
    gradients, norm = tf.clip_by_global_norm(tf.gradients(loss, tf.trainable_variables()), 0.3)
    # The penalty's value is no part of its gradient, so on one device it would race the update.
    with tf.control_dependencies([loss] if penalty else []):
        gated = tf.tuple(gradients) if penalty else gradients
    update = optimizer.apply_gradients(zip(gated, tf.trainable_variables()))

    def feeds(n):
        return {one: random.randint(6, size=n), many: random.randint(6, size=(n, 1 + n % 3))}

    return train(loss, feeds, [norm], update)


@case
def small_table_clipped():
    return lookups(tf.train.GradientDescentOptimizer(0.5))


@case
def large_resource_table_clipped():
    return lookups(tf.train.GradientDescentOptimizer(0.5), vocabulary=500, use_resource=True)


@case
def table_with_penalty():
    return lookups(tf.train.MomentumOptimizer(0.1, 0.5), penalty=True)


@case
def table_with_adam():
    return lookups(tf.train.AdamOptimizer(0.01, epsilon=1e-4))


def sequences(encode, time_major=False):
    x, lengths = floats(None, None, 3), integers(None)
    outputs = encode(x, lengths)
    logits = dense(tf.reshape(outputs, [-1, int(outputs.shape[-1])]), 3)
    loss = squared(logits - tf.reshape(x, [-1, 3]))

    def feeds(n):
        steps = random.randint(2, 6)
        shape = (steps, n, 3) if time_major else (n, steps, 3)
        return {x: normal(*shape), lengths: random.randint(1, steps + 1, size=n)}

    return train(loss, feeds, [outputs])


@case
def time_major_lstm():
    def encode(x, lengths):
        cell = tf.nn.rnn_cell.LSTMCell(4)
        return tf.nn.dynamic_rnn(cell, x, lengths, dtype=tf.float32, time_major=True)[0]

    return sequences(encode, time_major=True)


@case
def bidirectional_gru():
    def encode(x, lengths):
        cells = tf.nn.rnn_cell.GRUCell(2), tf.nn.rnn_cell.GRUCell(2)
        return tf.concat(
            tf.nn.bidirectional_dynamic_rnn(*cells, x, lengths, dtype=tf.float32)[0], 2
        )

    return sequences(encode)


@case
def self_attention():
    def encode(x, lengths):
        scores = tf.einsum("bqd,bkd->bqk", dense(x, 4), dense(x, 4))
        return tf.matmul(tf.nn.softmax(scores), dense(x, 4))

    return sequences(encode)


@case
def static_rnn_with_fed_state():
    x, state = floats(None, 3, 2), floats(None, 4)
    outputs, last = tf.nn.static_rnn(tf.nn.rnn_cell.BasicRNNCell(4), tf.unstack(x, axis=1), state)
    loss = squared(tf.concat(outputs, 1) - 0.5)
    return train(loss, lambda n: {x: normal(n, 3, 2), state: normal(n, 4)}, [last])


@case
def loop_that_mixes_rows():
    def loss(h, y):
        mix = weights(4, 4)

        def body(i, z):
            return i + 1, tf.tanh(tf.matmul(z - tf.reduce_mean(z, 0) / 2, mix))

        return squared(tf.while_loop(lambda i, z: i < 3, body, [0, h])[1] - y)

    return regression(loss)


@case
def loop_over_rows():
    return regression(lambda h, y: squared(tf.scan(lambda a, row: a / 2 + row, h) - y))


@case
def nested_loops_that_sum():
    def loss(h, y):
        mix = weights(4, 4)

        def outer(i, z, total):
            inner = lambda j, u: (j + 1, tf.tanh(tf.matmul(u, mix)))  # noqa: E731
            z = tf.while_loop(lambda j, u: j <= i, inner, [0, z])[1]
            return i + 1, z, total + squared(z - y)

        return tf.while_loop(lambda i, z, total: i < 2, outer, [0, h, 1.0])[2]

    return regression(loss)


@case
def double_precision_with_a_moving_average():
    x = tf.placeholder(tf.float64, [None, 3])
    w = tf.Variable(random.normal(size=(3, 2)), use_resource=True)
    loss = squared(tf.matmul(x, w) - 1)
    with tf.control_dependencies([sgd(loss)]):
        update = tf.train.ExponentialMovingAverage(0.9).apply([loss])
    halves = tf.reduce_sum(tf.cast(tf.round(x), tf.float16))
    return train(loss, lambda n: {x: normal(n, 3)}, [halves], update)


@case
def gradient_penalty():
    x = floats(None, 3)
    score = dense(dense(x, 4), 1)
    (slope,) = tf.gradients(score, x)
    loss = tf.reduce_mean(score) + squared(tf.sqrt(tf.reduce_sum(slope**2, 1) + 1e-3) - 1)
    return train(loss, lambda n: {x: normal(n, 3)}, [slope])


@case
def vectors_that_are_not_the_batch():
    x, labels, class_weights, rates = floats(None, 3), integers(None), floats(None), floats(None)
    logits = dense(tf.nn.dropout(dense(x, 8), rates[0]), 4) * rates[1]
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits, tf.gather(class_weights, labels))

    def feeds(n):
        others = {class_weights: [1, 2, 0.5, 1], rates: [0.8, 0.9]}
        return {x: normal(n, 3), labels: random.randint(4, size=n), **others}

    return train(loss, feeds, sizes=[4, 2, 7])


@case
def baked_state_fetched_and_fed_back():
    x = floats(4, 3, 2)
    cell = tf.nn.rnn_cell.MultiRNNCell([tf.nn.rnn_cell.LSTMCell(4) for _ in range(2)])
    first = cell.zero_state(4, tf.float32)
    outputs, last = tf.nn.dynamic_rnn(cell, x, initial_state=first)
    loss = tf.reduce_sum(tf.square(dense(tf.reshape(outputs, [12, 4]), 2) - 0.5)) / 4
    update, states = sgd(loss), []
    with start() as session:
        for step in range(STEPS):
            carried = {first: states[-1]} if step % 10 else {}
            states.append(session.run([update, last], {x: normal(4, 3, 2), **carried})[1])
        return [np.array(state) for state in states], session.run(tf.global_variables())


if __name__ == "__main__":
    main()
