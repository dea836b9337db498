"""Programs for ranks that take the path of GPUs. Some look at what the toolkit does meanwhile."""

import contextlib
import os
import time
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf
from harness import case, floats, integers, main, normal, random, rank, sgd, squared, start, weights


@contextlib.contextmanager
def through_the_host():
    """Gives a list of the variables that the toolkit reads into Python."""
    from din_parallel.engine.variables import Variables

    read, names = Variables.read, []
    with mock.patch.object(Variables, "read", lambda v, some: names.extend(some) or read(v, some)):
        yield names


def line():
    x = floats(None, 3)
    loss = squared(tf.matmul(x, weights(3, 1)) - 1)
    update = sgd(loss)
    return lambda session: session.run([loss, update], {x: normal(8, 3)})[0]


@case
def assigned_between_steps():
    ids = integers(None)
    tables = [
        weights(900, 4, name="table"),
        weights(900, 4, name="resource_table", use_resource=True),
        weights(9, 4, name="small"),
        weights(9, 4, name="small_resource", use_resource=True),
    ]
    half = tf.Variable(np.float16(normal(4)), False, name="half")
    rows = [tf.gather(table, ids % int(table.shape[0])) for table in tables]
    loss = squared(tf.add_n(rows) * tf.cast(half, tf.float32) - 1)
    update = sgd(loss)
    with start() as session, through_the_host() as read:
        losses = []
        for _ in range(12):
            losses.append(session.run([loss, update], {ids: random.randint(900, size=7)})[0])
            for variable in (*tables, half):
                variable.load(normal(*variable.shape), session)
        return {"result": (losses, session.run(tables)), "read": read}


@case
def table_on_the_cpu():
    ids = integers(None)
    with tf.device("/cpu:0"):
        table = weights(50, 4, name="on_cpu")
    loss = squared(tf.matmul(tf.nn.embedding_lookup(table, ids), weights(4, 1)) - 1)
    update = tf.train.AdamOptimizer(0.01).minimize(loss)
    with start() as session:
        return [session.run([loss, update], {ids: random.randint(50, size=9)})[0] for _ in "abc"]


@case
def evaluates_before_it_trains():
    """These optimizers' sparse updates have no kernel for a GPU."""
    ids, kinds = integers(None), (tf.train.MomentumOptimizer, tf.train.RMSPropOptimizer)
    losses = [squared(tf.matmul(tf.gather(weights(50, 4), ids), weights(4, 1)) - 1) for _ in kinds]
    updates = [kind(0.1, 0.9).minimize(loss) for kind, loss in zip(kinds, losses)]
    with start() as session:
        fetches = losses, losses, [losses, updates], [losses, updates]
        return [session.run(wanted, {ids: random.randint(50, size=9)})[0] for wanted in fetches]


@case
def variables_of_every_type():
    kinds = [
        "bool",
        "int8",
        "uint8",
        "int16",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
        "complex64",
    ]
    held = [
        tf.Variable(np.ones(70, k), False, use_resource=r) for k in kinds for r in (False, True)
    ]
    x = floats(None, 70)
    loss = squared(x * weights(70) - tf.add_n([tf.cast(variable, tf.float32) for variable in held]))
    update = sgd(loss)
    with start() as session:
        return [session.run([loss, update], {x: normal(8, 70)})[0] for _ in range(12)]


@case
def names_other_gpus():
    os.environ["CUDA_VISIBLE_DEVICES"] = "2"
    os.environ["TF_CUDNN_DETERMINISTIC"] = "1"
    options = tf.GPUOptions(visible_device_list="1", per_process_gpu_memory_fraction=0.25)
    tf.Session(config=tf.ConfigProto(gpu_options=options)).close()
    with tf.device("/gpu:1"):
        step = line()
    with tf.Session(config=tf.ConfigProto(allow_soft_placement=True)) as session:
        session.run(tf.global_variables_initializer())
        return [step(session) for _ in range(3)]


@case
def pauses():
    from horovod.common.basics import HorovodBasics

    step, watching = line(), {"autospec": True, "side_effect": HorovodBasics.init}
    with start() as session:
        step(session)
        with mock.patch.object(HorovodBasics, "init", **watching) as init:
            time.sleep(2.5)
            step(session)
        return init.call_count


def drifting(amount):
    """For replicate mode. On rank 1, three rows of a large table and a small weight move."""
    batch = tf.data.Dataset.range(900).repeat().batch(4).make_one_shot_iterator().get_next()
    table, small = weights(900, 4, name="drifting_table"), weights(4, name="drifting")
    update = sgd(squared(tf.gather(table, batch) * small - 1))
    by = np.full([3, 4], amount * rank(), np.float32)
    with start() as session, through_the_host() as read:
        session.run(update)
        session.run([tf.scatter_add(table, [5, 6, 800], by), tf.assign_add(small, by[0] / 1e3)])
        session.run(update)
        return session.run([table, small]), read


@case
def drifts_by_rounding():
    return drifting(1e-4)


@case
def drifts_far():
    return drifting(1e-2)


if __name__ == "__main__":
    main()
