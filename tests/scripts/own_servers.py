"""Programs that were written for a cluster or for several devices, and that run in one process.

BATCH is the size of a wired batch. Their losses are means, so N batches in turn give what one batch
of N times the size does.
"""

import os
import socket
import threading

import tensorflow as tf
from harness import STEPS, case, dense, floats, main, normal, squared, weights

BATCH, ROWS = int(os.environ["BATCH"]), 96


def free_addresses(count):
    listeners = [socket.socket() for _ in range(count)]
    for listener in listeners:
        listener.bind(("127.0.0.1", 0))
    addresses = [f"localhost:{listener.getsockname()[1]}" for listener in listeners]
    for listener in listeners:
        listener.close()
    return addresses


def batches(*columns):
    return tf.data.Dataset.from_tensor_slices(columns).shuffle(ROWS, seed=3).repeat().batch(BATCH)


def regression():
    rows = batches(normal(ROWS, 20), normal(ROWS, 2))
    x, y = tf.data.make_one_shot_iterator(rows).get_next()
    loss = squared(dense(dense(x, 30), 2) - y)
    return tf.train.AdagradOptimizer(0.1).minimize(loss, tf.train.get_or_create_global_step())


def trained(session, update, steps=STEPS):
    for _ in range(steps):
        session.run(update)
    return session.run(tf.global_variables())


@case
def local_server_with_its_device_names():
    server = tf.train.Server.create_local_server()
    with tf.device(f"/job:{server.server_def.job_name}/task:0/cpu:0"):
        update = regression()
    with tf.train.MonitoredTrainingSession(server.target) as session:
        return trained(session, update)


@case
def one_worker_under_a_supervisor():
    (address,) = free_addresses(1)
    cluster = tf.train.ClusterSpec({"worker": [address]})
    servers = [tf.train.Server(cluster, "worker", 0)]
    with tf.device(tf.train.replica_device_setter(cluster=cluster)), tf.device("/job:worker"):
        update = regression()
    with tf.train.Supervisor().managed_session(f"grpc://{address}") as session:
        return trained(session, update), servers[0].server_def.job_name


@case
def parameter_server_in_the_same_process():
    cluster = dict(zip(["ps", "worker"], ([address] for address in free_addresses(2))))
    servers = [tf.train.Server(cluster, job) for job in cluster]
    threading.Thread(target=servers[0].join, daemon=True).start()
    with tf.device(tf.train.replica_device_setter(cluster=cluster)):
        update = regression()
    config = tf.ConfigProto(device_filters=["/job:ps", "/job:worker/task:0"])
    with tf.train.MonitoredTrainingSession(servers[1].target, config=config) as session:
        return trained(session, update)


@case
def sessions_in_turn():
    server, update = tf.train.Server.create_local_server(), regression()
    first, second = (tf.Session(server.target) for _ in range(2))
    tf.Session(server.target).run(tf.global_variables_initializer())
    seen = [trained(session, update, 10) for session in (first, second, first)]
    first.close()
    seen.append(trained(second, update, 10))
    second.close()
    with tf.Session(server.target) as last:
        return seen, trained(last, update, 10)


@case
def state_that_outlives_its_graph():
    server = tf.train.Server.create_local_server()

    with tf.Graph().as_default(), tf.Session(server.target) as session:
        session.run(weights(3, name="kept").initializer)
    kept = weights(3, name="kept")
    with tf.Session(server.target) as session:
        found = [session.run(kept)]
    is_initialised = tf.is_variable_initialized(kept)
    isolated = tf.Session(server.target, config=tf.ConfigProto(isolate_session_state=True))
    found.append(isolated.run(is_initialised))
    found.append(tf.Session(tf.train.Server.create_local_server().target).run(is_initialised))
    tf.Session.reset(server.target)
    return [*found, tf.Session(server.target).run(is_initialised)]


@case
def table_that_another_session_has_filled():
    server = tf.train.Server.create_local_server()
    with open(f"words{os.getpid()}.txt", "w") as file:
        file.write("a\nb\n")
    start = tf.lookup.TextFileInitializer(file.name, tf.string, -2, tf.int64, -1)
    ids = tf.lookup.StaticHashTable(start, -1).lookup(tf.constant(["b", "c"]))
    with tf.Session(server.target) as session:
        session.run(tf.tables_initializer())
    with tf.Session(server.target) as session:
        return session.run(ids)


@case
def threads_with_a_session_each():
    server, count = tf.train.Server.create_local_server(), tf.Variable(0)
    increment = count.assign_add(1, use_locking=True)
    sessions = [tf.Session(server.target) for _ in range(3)]
    sessions[0].run(count.initializer)
    threads = [
        threading.Thread(target=lambda own: [own.run(increment) for _ in range(20)], args=[session])
        for session in sessions
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sessions[0].run(count)


def estimator(config):
    def model(features, labels, mode):
        for units in (30, 2):
            first = tf.constant_initializer(0.3 * starts[units])
            features = tf.layers.dense(features, units, tf.tanh, kernel_initializer=first)
        loss = tf.losses.mean_squared_error(labels, features)
        update = tf.train.AdamOptimizer(0.01).minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)

    starts, rows = {30: normal(20, 30), 2: normal(30, 2)}, (normal(ROWS, 20), normal(ROWS, 2))
    made = tf.estimator.Estimator(model, config=config)
    for _ in range(2):
        made.train(lambda: batches(*rows), steps=STEPS // 2)
    return {name: made.get_variable_value(name) for name in made.get_variable_names()}


def in_directory(name, **options):
    return tf.estimator.RunConfig(name, **options)


@case
def estimator_on_a_local_server():
    config = in_directory("served")
    config._master = tf.train.Server.create_local_server().target
    return estimator(config)


@case
def mirrored_estimator():
    return estimator(in_directory("mirrored", train_distribute=tf.distribute.MirroredStrategy()))


@case
def estimator_on_one_device():
    strategy = tf.distribute.OneDeviceStrategy("/cpu:0")
    return estimator(in_directory("one_device", train_distribute=strategy))


@case
def estimator_mirrored_by_contrib():
    strategy = tf.contrib.distribute.MirroredStrategy()
    return estimator(in_directory("contrib", train_distribute=strategy))


@case
def keras_in_the_scope_of_a_strategy():
    def layer(*shape, **options):
        first = tf.constant_initializer(0.3 * normal(*shape))
        return tf.keras.layers.Dense(shape[1], "tanh", kernel_initializer=first, **options)

    with tf.distribute.MirroredStrategy().scope():
        model = tf.keras.Sequential([layer(20, 30, input_shape=[20]), layer(30, 2)])
        optimizers = getattr(tf.keras.optimizers, "legacy", tf.keras.optimizers)
        model.compile(optimizers.SGD(0.05, 0.9), "mse")
    model.fit(batches(normal(ROWS, 20), normal(ROWS, 2)), epochs=2, steps_per_epoch=25, verbose=0)
    return model.get_weights()


@case
def wired_flat_gradient():
    rows = batches(normal(ROWS, 20), normal(ROWS, 2))
    x, y = tf.data.make_one_shot_iterator(rows).get_next()
    loss, variables = squared(dense(dense(x, 30), 2) - y), tf.trainable_variables()
    flat = tf.concat([tf.reshape(g, [-1]) for g in tf.gradients(loss, variables)], 0)
    change = floats(flat.shape[0])
    parts = tf.split(change, [variable.shape.num_elements() for variable in variables])
    move = [v.assign_sub(tf.reshape(part, v.shape)) for v, part in zip(variables, parts)]
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for _ in range(STEPS):
            session.run(move, {change: 0.05 * session.run(flat)})
        return session.run(variables)


if __name__ == "__main__":
    main()
