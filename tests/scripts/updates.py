"""The ways in which gradients become new values."""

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


def all_optimizers():
    step = tf.constant(5, tf.int64)
    special = {
        "AdagradDAOptimizer": {"global_step": step},
        "AdamOptimizer": {"epsilon": 1e-4},
        "MomentumOptimizer": {"momentum": 0.5},
        "RMSPropOptimizer": {"epsilon": 1e-4},
    }
    # One is the base class, and the other needs parameter servers.
    names = {name for name in dir(tf.train) if name.endswith("Optimizer")}
    names -= {"Optimizer", "SyncReplicasOptimizer"}
    assert len(names) == 10
    return [
        *(getattr(tf.train, name)(0.02, **special.get(name, {})) for name in sorted(names)),
        tf.train.MomentumOptimizer(0.02, 0.5, use_nesterov=True),
        tf.train.RMSPropOptimizer(0.02, momentum=0.5, epsilon=1e-4, centered=True),
    ]


def every_optimizer(**options):
    """Each has a table and a matrix of its own, in one step."""
    ids, y = integers(None, 3), floats(None, 3, 4)
    losses, updates = [], []
    for optimizer in all_optimizers():
        rows = tf.gather(weights(9, 4, **options), ids)
        out = tf.tanh(tf.tensordot(rows, weights(4, 4, **options), 1))
        losses.append(squared(out - y))
        updates.append(optimizer.minimize(losses[-1]))

    def feeds(n):
        return {ids: random.randint(9, size=(n, 3)), y: normal(n, 3, 4)}

    return train(tf.stack(losses), feeds, update=updates)


@case
def every_optimizer_on_reference_variables():
    return every_optimizer(use_resource=False)


@case
def every_optimizer_on_resource_variables():
    return every_optimizer(use_resource=True)


def model():
    x = floats(None, 3)
    return squared(dense(dense(x, 8), 2) - 0.5), lambda n: {x: normal(n, 3)}


@case
def optimizer_made_of_assign():
    loss, feeds = model()
    variables, updates = tf.trainable_variables(), []
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 0.5)
    for variable, gradient in zip(variables, gradients):
        square = tf.Variable(tf.zeros(variable.shape), trainable=False)
        new_square = 0.9 * square + 0.1 * tf.square(gradient)
        change = gradient / (tf.sqrt(new_square) + 1e-2) + 0.01 * variable
        updates += [square.assign(new_square), variable.assign(variable - 0.01 * change)]
    return train(loss, feeds, update=tf.group(*updates))


@case
def gradients_accumulated_over_three_runs():
    loss, feeds = model()
    variables = tf.trainable_variables()
    sums = [tf.Variable(tf.zeros(variable.shape), trainable=False) for variable in variables]
    add = [total.assign_add(g) for total, g in zip(sums, tf.gradients(loss, variables))]
    apply = tf.train.MomentumOptimizer(0.02, 0.5).apply_gradients(zip(sums, variables))
    with start() as session:
        for _ in range(STEPS // 3):
            session.run([total.initializer for total in sums])
            for rows in (7, 2, 5):
                session.run(add, feeds(rows))
            session.run(apply)
        return session.run(tf.global_variables())


@case
def gradients_applied_in_a_branch():
    loss, feeds = model()
    variables, step = tf.trainable_variables(), tf.Variable(0, trainable=False)
    pairs = list(zip(tf.tuple(tf.gradients(loss, variables)), variables))
    optimizer = tf.train.GradientDescentOptimizer(0.1)
    update = tf.cond(step.assign_add(1) % 3 > 0, lambda: optimizer.apply_gradients(pairs), tf.no_op)
    return train(loss, feeds, update=update)


@case
def moving_averages_of_the_weights():
    loss, feeds = model()
    step = tf.train.get_or_create_global_step()
    rate = tf.train.exponential_decay(0.1, step, 10, 0.5)
    with tf.control_dependencies([tf.train.GradientDescentOptimizer(rate).minimize(loss, step)]):
        update = tf.train.ExponentialMovingAverage(0.9).apply(tf.trainable_variables())
    return train(loss, feeds, update=update)


def after(loss, variables):
    """A linear loss is no part of its gradient, so on one device it would race with the update."""
    gradients = tf.tuple(tf.gradients(loss, variables), control_inputs=[loss])
    return tf.train.MomentumOptimizer(0.02, 0.5).apply_gradients(zip(gradients, variables))


def adversarial(rows):
    """The generator's steps have no feed at all, if the batch size is baked in."""
    real = floats(rows, 3)
    count = rows or tf.placeholder(tf.int32, [])

    def network(name, x, units):
        with tf.variable_scope(name, reuse=tf.AUTO_REUSE):
            return tf.layers.dense(tf.layers.dense(x, 8, tf.tanh, name="a"), units, name="b")

    fake = network("generator", tf.random_normal([count, 4]), 3)
    on_real, on_fake = tf.split(network("critic", tf.concat([real, fake], 0), 1), 2)
    between = fake + tf.random_uniform([count, 1]) * (real - fake)
    (slope,) = tf.gradients(network("critic", between, 1), between)
    penalty = squared(tf.sqrt(tf.reduce_sum(slope**2, 1) + 1e-3) - 1)
    losses = (
        tf.reduce_mean(on_fake - on_real) + penalty,
        -tf.reduce_mean(network("critic", fake, 1)),
    )
    critic, generator = (
        [loss, after(loss, tf.global_variables(name))]
        for loss, name in zip(losses, ("critic", "generator"))
    )
    with start() as session:
        results = []
        for step in range(STEPS // 2):
            n = rows or (7, 4, 2)[step % 3]
            counted = {} if rows else {count: n}
            results.append(session.run(critic, {real: normal(n, 3), **counted})[0])
            results.append(session.run(generator, counted)[0])
        return results, session.run(tf.global_variables())


@case
def adversarial_networks_with_a_gradient_penalty():
    return adversarial(None)


@case
def adversarial_networks_with_a_baked_batch():
    return adversarial(5)


@case
def clipped_tables_of_every_size_and_kind():
    ids = integers(None, 3)
    kinds = [(size, resource) for size in (8, 500) for resource in (False, True)]
    tables = [weights(size, 4, use_resource=resource) for size, resource in kinds]
    loss = squared(dense(tf.add_n([tf.gather(table, ids) for table in tables]), 2) - 1)
    variables = tf.trainable_variables()
    clipped, norm = tf.clip_by_global_norm(tf.gradients(loss, variables), 0.05)
    update = tf.train.GradientDescentOptimizer(0.3).apply_gradients(zip(clipped, variables))
    return train(loss, lambda n: {ids: random.randint(7, size=(n, 3))}, norm, update)


@case
def rows_scaled_by_a_variable_that_changes_next():
    ids, rate = integers(None), tf.Variable(0.5, trainable=False)
    tables = [weights(size, 4) for size in (7, 500)]
    rows = [tf.gather(table, ids) for table in tables]
    loss = squared(dense(tf.add_n(rows), 2) - 1)
    steps = [gradient * rate for gradient in tf.gradients(loss, rows)]
    with tf.control_dependencies(steps):
        slower = tf.assign(rate, 0.9 * rate)
    with tf.control_dependencies([slower]):
        update = tf.group(*(tf.scatter_sub(t, ids, step) for t, step in zip(tables, steps)))
    return train(loss, lambda n: {ids: random.randint(7, size=n)}, update=update)


@case
def partitioned_table():
    ids = integers(None, 2)
    table = tf.get_variable("table", [9, 8], partitioner=tf.fixed_size_partitioner(2))
    loss = squared(dense(dense(tf.nn.embedding_lookup(table, ids), 8), 8) - 0.5)
    return train(loss, lambda n: {ids: random.randint(9, size=(n, 2))}, update=sgd(loss))


if __name__ == "__main__":
    main()
