"""Models whose work is in their weights, their sparse features or a graph, rather than in rows."""

import numpy as np
import tensorflow.compat.v1 as tf
from harness import case, dense, floats, integers, main, normal, random, squared, train, weights

WORDS = 23


def adam():
    return tf.train.AdamOptimizer(0.01, epsilon=1e-4)


def clipped(optimizer, loss, limit=0.05):
    variables = tf.trainable_variables()
    gradients, norm = tf.clip_by_global_norm(tf.gradients(loss, variables), limit)
    return optimizer.apply_gradients(zip(gradients, variables)), norm


def skewed(*shape):
    return random.zipf(1.3, shape) % WORDS


def penalty():
    return 0.01 * tf.add_n([tf.nn.l2_loss(variable) for variable in tf.trainable_variables()])


def layers():
    x = floats(None, 5)
    return squared(dense(dense(x, 7), 2) - 0.5), lambda n: {x: normal(n, 5)}


@case
def dense_layers_clipped_and_penalised():
    loss, feeds = layers()
    update, norm = clipped(adam(), loss + penalty())
    return train(loss, feeds, norm, update)


@case
def each_gradient_clipped_in_its_own_way():
    loss, feeds = layers()
    ways = [
        lambda g: tf.clip_by_norm(g, 0.01),
        lambda g: tf.clip_by_value(g, -0.01, 0.01),
        lambda g: g / (1 + tf.reduce_max(tf.abs(g))),
        lambda g: g - tf.reduce_mean(g, 0, keepdims=True) / 2,
    ]
    pairs = adam().compute_gradients(loss)
    return train(
        loss, feeds, (), adam().apply_gradients((f(g), v) for f, (g, v) in zip(ways, pairs))
    )


@case
def trust_ratios_and_constraints_made_of_assign():
    loss, feeds = layers()
    variables, updates = tf.trainable_variables(), []
    for gradient, variable in zip(tf.tuple(tf.gradients(loss, variables)), variables):
        velocity = tf.Variable(tf.zeros(variable.shape), trainable=False)
        step = velocity.assign(0.5 * velocity + gradient)
        new = variable - 0.02 * tf.norm(variable) / (tf.norm(step) + 0.1) * step
        updates.append(variable.assign(tf.clip_by_norm(new, 0.9, [0])).op)
    return train(loss, feeds, (), updates)


@case
def weights_read_again_after_their_update():
    x, w = floats(None, 5), weights(5, 4)
    loss = squared(tf.matmul(x, w) - 1)
    with tf.control_dependencies([adam().minimize(loss)]):
        again = squared(tf.matmul(x + 1, w))
    return train(loss, lambda n: {x: normal(n, 5)}, again, tf.no_op())


def two_features(**options):
    history, item, table = integers(None, 4), integers(None), weights(WORDS, 3, **options)
    pooled = tf.reduce_mean(tf.nn.embedding_lookup(table, history), 1)
    loss = squared(dense(pooled * tf.nn.embedding_lookup(table, item), 2) - 0.5)
    return loss, lambda n: {history: skewed(n, 4), item: skewed(n)}


@case
def shared_table_with_skewed_ids():
    loss, feeds = two_features()
    update, norm = clipped(adam(), loss)
    return train(loss, feeds, norm, update)


@case
def shared_resource_table_with_descent():
    loss, feeds = two_features(use_resource=True)
    update, norm = clipped(tf.train.GradientDescentOptimizer(0.5), loss)
    return train(loss, feeds, norm, update)


@case
def penalised_table_with_a_moving_average():
    loss, feeds = two_features()
    with tf.control_dependencies([tf.train.MomentumOptimizer(0.1, 0.5).minimize(loss + penalty())]):
        update = tf.train.ExponentialMovingAverage(0.9).apply(tf.trainable_variables())
    return train(loss, feeds, (), update)


@case
def lazy_optimizer_made_of_scatters():
    loss, feeds = two_features()
    table = tf.trainable_variables()[0]
    (gradient,), squares = tf.gradients(loss, [table]), tf.Variable(tf.ones(table.shape))
    ids, places = tf.unique(gradient.indices)
    rows = tf.unsorted_segment_sum(gradient.values, places, tf.size(ids))
    seen = 0.9 * tf.gather(squares, ids) + tf.square(rows)
    updates = (
        tf.scatter_update(squares, ids, seen),
        tf.scatter_sub(table, ids, rows / tf.sqrt(seen)),
    )
    return train(loss, feeds, (), tf.group(*updates))


@case
def table_tied_to_the_output():
    ids, table = integers(None), weights(WORDS, 3)
    logits = tf.matmul(dense(tf.gather(table, ids), 3), table, transpose_b=True)
    loss = tf.losses.sparse_softmax_cross_entropy((ids + 1) % WORDS, logits)
    return train(loss, lambda n: {ids: skewed(n)}, (), adam().minimize(loss))


@case
def sampled_softmax():
    ids, targets = integers(None), tf.placeholder(tf.int64, [None, 1])
    hidden = tf.gather(weights(WORDS, 3), ids)
    output = weights(WORDS, 3), weights(WORDS)
    loss = tf.reduce_mean(tf.nn.sampled_softmax_loss(*output, targets, hidden, 5, WORDS, seed=3))
    update = tf.train.AdagradOptimizer(0.3).minimize(loss)
    return train(loss, lambda n: {ids: skewed(n), targets: skewed(n, 1)}, (), update)


def partitioned(name, width, parts=3, **options):
    def start(shape, dtype=None, partition_info=None):
        return tf.constant(0.3 * normal(*map(int, shape)))

    how = tf.fixed_size_partitioner(parts) if parts > 1 else None
    return tf.get_variable(name, [WORDS, width], initializer=start, partitioner=how, **options)


@case
def partitioned_tables():
    ids = integers(None, 4)
    by_rest = tf.nn.embedding_lookup(partitioned("a", 8), ids)
    in_blocks = tf.nn.embedding_lookup(partitioned("b", 8, use_resource=True), ids, "div")
    loss = squared(dense(by_rest * in_blocks, 4) - 0.5)
    update, norm = clipped(tf.train.AdagradOptimizer(0.5), loss)
    return train(loss, lambda n: {ids: skewed(n, 4)}, norm, update)


def bags(rows, least):
    """The indices and the shape of a sparse matrix, whose rows have at least so many entries."""
    lengths = random.randint(least, 12, rows)
    lengths[-1] += 1
    return [(row, at) for row in range(rows) for at in range(lengths[row])], (rows, 12)


def sparse_feature(least):
    ids, values = (tf.sparse_placeholder(kind, [None, None]) for kind in (tf.int64, tf.float32))

    def feeds(rows):
        indices, shape = bags(rows, least)
        numbers = skewed(len(indices)), 0.5 + random.rand(len(indices)).astype(np.float32)
        return {key: (indices, own, shape) for key, own in zip((ids, values), numbers)}

    return ids, values, feeds


@case
def sparse_lookups_of_every_kind():
    # Some rows have no entries.
    ids, values, feeds = sparse_feature(0)
    y, table = floats(None, 16), weights(WORDS, 16)
    pooled = [
        tf.nn.embedding_lookup_sparse(table, ids, None, combiner=way)
        for way in ("sum", "mean", "sqrtn")
    ]
    pooled.append(tf.nn.embedding_lookup_sparse(table, ids, values, combiner="sum"))
    pooled.append(tf.nn.safe_embedding_lookup_sparse(weights(WORDS, 16), ids, values))
    loss = squared(tf.tanh(tf.add_n(pooled) / 4) - y)
    update, norm = clipped(adam(), loss)
    return train(
        loss, lambda n: {**feeds(n), y: normal(n, 16)}, [norm, pooled], update, (12, 7, 2, 1, 5)
    )


@case
def pooling_straight_from_tables():
    """From TensorFlow 2.15 on, a sparse lookup without weights has no gather."""
    ids, _, feeds = sparse_feature(1)
    tables = [weights(WORDS, 16, use_resource=resource) for resource in (True, False)]
    entries, y = [tf.cast(x, tf.int32) for x in (ids.values, ids.indices[:, 0])], floats(None, 16)
    pooled = [tf.nn.embedding_lookup_sparse(table, ids, None, combiner="mean") for table in tables]
    pooled.append(tf.sparse_segment_sqrt_n(weights(WORDS, 16), *entries))
    pooled.append(tf.sparse_segment_sum(weights(WORDS, 16), *entries, num_segments=tf.shape(y)[0]))
    loss = squared(tf.tanh(tf.add_n(pooled) / 4) - y)
    update = tf.train.AdagradOptimizer(0.05).minimize(loss)
    return train(loss, lambda n: {**feeds(n), y: normal(n, 16)}, pooled, update, (12, 7, 2, 5))


def factorization_machine(parts):
    ids, values, feeds = sparse_feature(3)
    y, w, v = floats(None, 1), partitioned("w", 1, parts), partitioned("v", 16, parts)
    linear, summed = (tf.nn.embedding_lookup_sparse(t, ids, values, combiner="sum") for t in (w, v))
    each = tf.nn.embedding_lookup(v, ids.values) * values.values[:, None]
    pairs = tf.square(summed) - tf.segment_sum(tf.square(each), ids.indices[:, 0])
    loss = squared(tf.tanh(linear + tf.reduce_sum(pairs, 1, keepdims=True) / 20) - y)
    update = tf.train.AdagradOptimizer(0.05).minimize(loss)
    return train(loss, lambda n: {**feeds(n), y: normal(n, 1)}, (), update, (32, 2, 17))


@case
def factorization_machine_in_one_piece():
    return factorization_machine(1)


@case
def factorization_machine_in_partitions():
    return factorization_machine(4)


@case
def pooling_whose_last_rows_are_sometimes_empty():
    entries, segments = floats(None, 3), integers(None)
    hidden = dense(entries, 16)
    ways = tf.segment_sum, tf.segment_mean, tf.segment_max, tf.segment_min
    loss = squared(dense(tf.concat([pool(hidden, segments) for pool in ways], 1), 2) - 0.5)

    def feeds(n):
        return {entries: normal(3 * n, 3), segments: np.sort(random.randint(n, size=3 * n))}

    return train(loss, feeds)


def adjacency(nodes):
    matrix = (random.rand(nodes, nodes) < 0.3) * random.rand(nodes, nodes)
    return (matrix / (1 + matrix.sum(1, keepdims=True))).astype(np.float32)


def entries_of(matrix):
    return np.argwhere(matrix), matrix[matrix != 0], matrix.shape


def propagation(parts):
    """As in NGCF, with the matrix in folds."""
    users, items, liked, other = 31, 44, integers(None), integers(None)
    folds = [
        tf.SparseTensor(*entries_of(part))
        for part in np.array_split(adjacency(users + items), parts)
    ]
    own = tf.concat([weights(users, 32), weights(items, 32)], 0)
    found = [own]
    for _ in range(2):
        near = tf.concat([tf.sparse_tensor_dense_matmul(fold, own) for fold in folds], 0)
        summed, crossed = (
            tf.tanh(tf.matmul(x, weights(32, 32) / 2) + weights(1, 32)) for x in (near, near * own)
        )
        own = tf.nn.dropout(summed + crossed, rate=0.1)
        found.append(tf.nn.l2_normalize(own, 1))
    of_users, of_items = tf.split(tf.concat(found, 1), [users, items])
    user = integers(None)
    gap = tf.gather(of_users, user) * (tf.gather(of_items, liked) - tf.gather(of_items, other))
    loss = tf.reduce_mean(tf.nn.softplus(-tf.reduce_sum(gap, 1)))

    def feeds(n):
        return {key: random.randint(users, size=n) for key in (user, liked, other)}

    return train(loss, feeds, (), adam().minimize(loss))


@case
def propagation_over_users_and_items():
    return propagation(4)


@case
def propagation_in_so_many_folds_that_their_gradient_is_a_split():
    return propagation(18)


def graph_convolution(matrix, features, labels, mask):
    hidden = tf.tanh(tf.sparse_tensor_dense_matmul(matrix, tf.matmul(features, weights(40, 32))))
    hidden = tf.nn.dropout(hidden, rate=0.2)
    logits = tf.sparse_tensor_dense_matmul(matrix, tf.matmul(hidden, weights(32, 3)))
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    return tf.reduce_mean(losses * mask / tf.reduce_mean(mask)), logits


def whole_graph():
    labels, mask = random.randint(3, size=50), np.float32(random.rand(50) < 0.5)
    return entries_of(adjacency(50)), normal(50, 40), labels, mask


@case
def convolution_over_a_graph_of_constants():
    matrix, *others = whole_graph()
    loss, logits = graph_convolution(tf.SparseTensor(*matrix), *map(tf.constant, others))
    return train(loss, lambda _: {}, logits, adam().minimize(loss))


@case
def convolution_over_a_fed_graph():
    keys = tf.sparse_placeholder(tf.float32), floats(None, 40), integers(None), floats(None)
    loss, logits = graph_convolution(*keys)
    feeds = dict(zip(keys, whole_graph()))
    return train(loss, lambda _: feeds, logits, adam().minimize(loss))


def convolution_with_sparse_features(sizes):
    """Nothing in the graph tells a size. Both matrices are fed, and their entries dropped out."""
    matrix, features = (tf.sparse_placeholder(tf.float32) for _ in "ab")
    labels, mask, keep = floats(None, 3), tf.placeholder(tf.float32), floats()
    kept = tf.random_uniform(tf.shape(features.values)) < keep
    hidden = tf.sparse_tensor_dense_matmul(tf.sparse_retain(features, kept), weights(40, 32))
    hidden = tf.nn.dropout(tf.tanh(tf.sparse_tensor_dense_matmul(matrix, hidden)), rate=1 - keep)
    logits = tf.sparse_tensor_dense_matmul(matrix, tf.matmul(hidden, weights(32, 3)))
    loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits_v2(labels, logits) * mask)

    def feeds(nodes):
        words = np.float32(random.rand(nodes, 40) < 0.2)
        given = entries_of(adjacency(nodes)), entries_of(words), np.abs(normal(nodes, 3))
        return {**dict(zip((matrix, features, labels), given)), mask: np.ones(nodes), keep: 0.8}

    return train(loss, feeds, logits, adam().minimize(loss), sizes)


@case
def convolution_whose_sizes_are_all_fed():
    return convolution_with_sparse_features([50])


@case
def convolution_over_graphs_of_many_sizes():
    return convolution_with_sparse_features([50, 41, 40, 33, 12, 50])


if __name__ == "__main__":
    main()
