"""Scripts that cut their batch into towers, or join several batches into one."""

import harness
import numpy as np
import tensorflow.compat.v1 as tf
from harness import case, floats, integers, normal, random, squared, weights

STEPS = 6
WIDTH, HIDDEN = 20, 36


def network():
    """A function whose calls share their weights."""
    first, second = weights(WIDTH, HIDDEN), weights(HIDDEN, WIDTH)
    return lambda x: tf.matmul(tf.tanh(tf.matmul(x, first) / 4), second) / 4


def stacked(gradients):
    return tf.reduce_mean(tf.stack(gradients), 0)


def concatenated(gradients):
    return tf.reduce_mean(tf.concat([tf.expand_dims(g, 0) for g in gradients], 0), 0)


def added(gradients):
    if not isinstance(gradients[0], tf.IndexedSlices):
        return tf.add_n(gradients) / len(gradients)
    values = tf.concat([g.values for g in gradients], 0) / len(gradients)
    indices = tf.concat([g.indices for g in gradients], 0)
    return tf.IndexedSlices(values, indices, gradients[0].dense_shape)


def averaged(losses, average=stacked, optimizer=None):
    optimizer = optimizer or tf.train.MomentumOptimizer(0.05, 0.5)
    by_variable = zip(*map(optimizer.compute_gradients, losses))
    means = [(average([g for g, _ in pairs]), pairs[0][1]) for pairs in by_variable]
    return optimizer.apply_gradients(means)


def train(update, fetches, feeds, sizes):
    with harness.start() as session:
        steps = [
            session.run([update, fetches], feeds(sizes[step % len(sizes)]))[1]
            for step in range(STEPS)
        ]
        return steps, session.run(tf.global_variables())


def regression(cut, sizes, rows=None, average=stacked, before=tf.identity, fetch=False):
    """Towers on the parts that `cut` makes of the examples and of their targets."""
    x, y, net = floats(rows, WIDTH), floats(rows, WIDTH), network()
    outputs = [net(part) for part in cut(before(x))]
    losses = [squared(output - target) for output, target in zip(outputs, cut(y))]
    return train(
        averaged(losses, average),
        [losses, [outputs[-1], tf.concat(outputs, 0)] * fetch],
        lambda n: {x: normal(n, WIDTH), y: normal(n, WIDTH)},
        sizes,
    )


def as_keras_does(x, towers=2):
    """The last tower has the rows that are left over."""
    shape = tf.shape(x)
    each = shape[:1] // towers
    stride = tf.concat([each, 0 * shape[1:]], 0)
    rows = [each] * (towers - 1) + [shape[:1] - each * (towers - 1)]
    parts = [tf.slice(x, stride * i, tf.concat([n, shape[1:]], 0)) for i, n in enumerate(rows)]
    for part in parts:
        part.set_shape([None, *x.shape[1:]])
    return parts


def halves(x):
    half = tf.shape(x)[0] // 2
    return x[:half], x[-half:, ...]


@case
def slices_of_a_baked_batch():
    return regression(lambda x: [x[i : i + 7] for i in (0, 7, 14)], [21], rows=21)


@case
def constant_slices_of_an_open_batch():
    return regression(lambda x: [x[:8, :], x[8:99, :]], [16, 16, 13], average=added)


@case
def split_of_an_open_batch():
    return regression(lambda x: tf.split(x, 2), [16, 10, 4, 2, 22], average=concatenated)


@case
def bounds_from_the_shape():
    return regression(halves, [16, 10, 4])


@case
def bounds_that_are_rounded_up():
    def cut(x):
        each = (tf.shape(x)[0] + 2) // 3
        return [x[i * each : tf.minimum((i + 1) * each, tf.shape(x)[0])] for i in range(3)]

    return regression(cut, [18, 16])


@case
def bounds_by_way_of_floats():
    def cut(x):
        rows = tf.shape(x)[0]
        first = tf.cast(tf.round(tf.cast(rows, tf.float32) * 0.25), tf.int32)
        half = tf.cast(rows / 2, tf.int32)
        return x[:first], x[first:half], x[half:]

    return regression(cut, [16, 24, 19])


@case
def bounds_that_are_fed():
    x, each, net = floats(None, WIDTH), integers(), network()
    losses = [squared(net(x[i * each : (i + 1) * each]) - 1) for i in range(2)]
    return train(averaged(losses), losses, lambda n: {x: normal(2 * n, WIDTH), each: n}, [8, 5])


@case
def slices_as_in_keras():
    x, y, net = floats(None, WIDTH), floats(None, WIDTH), network()
    loss = squared(tf.concat([net(part) for part in as_keras_does(x)], 0) - y)
    feeds = lambda n: {x: normal(n, WIDTH), y: normal(n, WIDTH)}  # noqa: E731
    return train(harness.sgd(loss), loss, feeds, [16, 12, 11])


@case
def sizes_that_are_multiples():
    return regression(lambda x: tf.split(x, [4, -1, 8]), [24], rows=24)


@case
def sizes_with_no_common_factor():
    return regression(lambda x: tf.split(x, [11, 5, 7]), [23], rows=23)


@case
def towers_on_an_axis_of_their_own():
    return regression(lambda x: tf.unstack(tf.reshape(x, [2, -1, WIDTH])), [16, 10])


@case
def one_tower():
    return regression(lambda x: [x[0:8]], [8], rows=8)


@case
def towers_that_cut_again():
    return regression(lambda x: [y for half in halves(x) for y in tf.split(half, 2)], [20, 8])


@case
def rows_that_no_tower_takes():
    return regression(lambda x: [x[:6], x[12:]], [18], rows=18)


@case
def split_of_a_computed_tensor():
    return regression(lambda x: tf.split(x, 2), [16, 6], before=network())


@case
def strided_slices_of_a_computed_tensor():
    return regression(halves, [16, 6], before=network())


@case
def slices_of_a_computed_tensor():
    return regression(as_keras_does, [16, 6, 9], before=network())


@case
def unequal_slices_of_a_computed_tensor():
    cut = lambda x: [x[:5], x[5:-7], tf.slice(x, [16, 0], [-1, -1])]  # noqa: E731
    return regression(cut, [23], rows=23, before=network())


@case
def fetched_rows():
    return regression(lambda x: tf.split(x, 2), [16, 4], fetch=True)


@case
def fetched_rows_of_unequal_towers():
    return regression(lambda x: tf.split(x, [9, 4]), [13], fetch=True)


def from_a_dataset(rows):
    data = tf.data.Dataset.from_tensor_slices((normal(200, WIDTH), normal(200, WIDTH)))
    return tf.data.make_one_shot_iterator(data.batch(rows))


@case
def split_of_an_iterators_batch():
    net, (x, y) = network(), from_a_dataset(14).get_next()
    losses = [squared(net(a) - b) for a, b in zip(tf.split(x, 2), tf.split(y, 2))]
    return train(averaged(losses), losses, lambda _: {}, [14])


@case
def a_batch_of_the_iterator_for_each_tower():
    net, iterator = network(), from_a_dataset(7)
    losses = [squared(net(x) - y) for x, y in (iterator.get_next() for _ in range(2))]
    return train(averaged(losses), tf.add_n(losses), lambda _: {}, [7])


@case
def a_placeholder_for_each_tower():
    net, fed = network(), [(floats(None, WIDTH), floats(None, WIDTH)) for _ in range(2)]
    losses = [squared(net(x) - y) for x, y in fed]

    def feeds(sizes):
        return {tensor: normal(n, WIDTH) for pair, n in zip(fed, sizes) for tensor in pair}

    return train(averaged(losses), losses, feeds, [(7, 6), (8, 8), (5, 10)])


def adversarial(rows, fakes, sizes):
    real, noise = floats(rows, WIDTH), floats(rows and fakes(rows), WIDTH)
    critic, generator = network(), network()
    scores = critic(tf.concat([real, generator(noise)], 0))
    count = rows or tf.shape(real)[0]
    loss = tf.reduce_mean(tf.nn.softplus(-scores[:count])) + tf.reduce_mean(scores[count:])
    feeds = lambda n: {real: normal(n, WIDTH), noise: normal(fakes(n), WIDTH)}  # noqa: E731
    return train(harness.sgd(loss), loss, feeds, sizes)


@case
def real_and_fake_together():
    return adversarial(None, lambda n: n, [7, 2, 9])


@case
def more_fakes_than_real_examples():
    return adversarial(6, lambda n: n + 3, [6])


@case
def real_and_drawn_together():
    real, critic, generator = floats(7, WIDTH), network(), network()
    both = tf.concat([real, generator(tf.random_normal([7, WIDTH]))], 0)
    labels = tf.concat([tf.ones([7, WIDTH]), tf.zeros([7, WIDTH])], 0)
    loss = tf.losses.sigmoid_cross_entropy(labels, critic(both))
    return train(harness.sgd(loss), loss, lambda n: {real: normal(n, WIDTH)}, [7])


@case
def siamese_pairs():
    left, right, alike = floats(None, WIDTH), floats(None, WIDTH), floats(None)
    a, b = tf.split(network()(tf.concat([left, right], 0)), 2)
    loss = squared(tf.reduce_mean(a * b, 1) - alike)
    feeds = lambda n: {left: normal(n, WIDTH), right: normal(n, WIDTH), alike: normal(n)}  # noqa: E731
    return train(harness.sgd(loss), loss, feeds, [7, 2])


@case
def triplets_in_one_feed():
    x, margins = floats(None, WIDTH), floats(None)
    trunk, head = network(), network()
    anchor, near, far = map(head, tf.split(trunk(x), 3))
    loss = tf.reduce_mean(tf.nn.softplus(tf.reduce_sum(anchor * (far - near), 1) + margins))
    feeds = lambda n: {x: normal(3 * n, WIDTH), margins: normal(n)}  # noqa: E731
    return train(harness.sgd(loss), loss, feeds, [7, 4])


def images(lengths, rows):
    """Each tower has batch statistics and dropout masks of its own."""
    x, labels = floats(rows, 6, 6, 8), integers(rows)
    kernel, scale, offset, last = weights(3, 3, 8, 8), weights(8), weights(8), weights(288, 3)
    losses, statistics = [], []
    for part, own in zip(tf.split(x, lengths), tf.split(labels, lengths)):
        h = tf.nn.conv2d(part, kernel, [1] * 4, "SAME")
        h, *moments = tf.nn.fused_batch_norm(h, scale, offset, epsilon=0.1)
        h = tf.nn.dropout(tf.reshape(tf.tanh(h), [-1, 288]), rate=0.25)
        logits = tf.matmul(h, last)
        logits = tf.nn.batch_normalization(logits, *tf.nn.moments(logits, [0]), None, None, 0.1)
        losses.append(tf.losses.sparse_softmax_cross_entropy(own, logits))
        statistics += moments
    feeds = lambda n: {x: normal(n, 6, 6, 8), labels: random.randint(3, size=n)}  # noqa: E731
    return train(averaged(losses), [losses, statistics], feeds, [rows] if rows else [14, 4])


@case
def batch_norm_and_dropout():
    return images(2, None)


@case
def batch_norm_and_dropout_in_unequal_towers():
    return images([5, 8], 13)


def words(lengths, average, optimizer=None, time_major=False):
    axis, sizes = int(time_major), [14, 6] if lengths == 2 else [sum(lengths)]
    ids, y, count = integers(None, None), floats(None, WIDTH), integers(None)
    table, cell = weights(90, WIDTH), tf.nn.rnn_cell.GRUCell(WIDTH)
    losses = []
    for part, target, n in zip(*map(tf.split, (ids, y, count), [lengths] * 3, (axis, 0, 0))):
        rows = tf.nn.embedding_lookup(table, part)
        _, last = tf.nn.dynamic_rnn(cell, rows, n, dtype=tf.float32, time_major=time_major)
        losses.append(squared(last - target))

    def feeds(n):
        text = random.randint(90, size=(5, n) if time_major else (n, 5))
        return {ids: text, y: normal(n, WIDTH), count: random.randint(1, 6, size=n)}

    return train(averaged(losses, average, optimizer), losses, feeds, sizes)


@case
def sparse_gradients_end_to_end():
    return words(2, added, tf.train.GradientDescentOptimizer(0.1))


@case
def sparse_gradients_made_dense():
    return words(2, concatenated, time_major=True)


@case
def sparse_gradients_of_unequal_towers():
    return words([7, 4], added, tf.train.AdamOptimizer(0.01, epsilon=1e-3))


@case
def a_recurrent_trunk_before_unequal_towers():
    x, count, head = floats(13, 2, WIDTH), integers(), network()
    cell = tf.nn.rnn_cell.GRUCell(WIDTH)
    outputs, _ = tf.nn.dynamic_rnn(cell, x, initial_state=tf.zeros([count, WIDTH]))
    flat = head(tf.nn.dropout(tf.reshape(outputs, [-1, WIDTH]), rate=0.25))
    parts = tf.split(tf.reshape(flat, [13, 2 * WIDTH])[:, :WIDTH], [8, 5])
    losses = [squared(head(head(head(head(part)))) - 1) for part in parts]
    return train(averaged(losses), losses, lambda n: {x: normal(n, 2, WIDTH), count: n}, [13])


@case
def a_memory_with_time_first_for_each_tower():
    x, net = floats(14, 3, WIDTH), network()
    memories, losses = [floats(5, 7, WIDTH) for _ in range(2)], []
    for part, memory in zip(tf.split(x, 2), memories):
        both = tf.concat([memory, tf.transpose(part, [1, 0, 2])], 0)
        losses.append(squared(net(tf.reshape(both, [-1, WIDTH])) - 1))
    feeds = lambda _: {fed: normal(*fed.shape.as_list()) for fed in (x, *memories)}  # noqa: E731
    return train(averaged(losses), losses, feeds, [14])


@case
def names_beside_the_rows():
    x, names, net = floats(None, WIDTH), tf.placeholder(tf.string, [None]), network()
    losses = [squared(net(part) - 1) for part in tf.split(x, 2)]
    marked = tf.as_string(tf.argmax(net(x), 1))
    feeds = lambda n: {x: normal(n, WIDTH), names: np.arange(n).astype(bytes)}  # noqa: E731
    return train(averaged(losses), [tf.split(names, 2)[1], marked], feeds, [14])
