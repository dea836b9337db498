"""Programs for `--merge-every`. Each rank returns what it has seen itself.

OUT is a directory for their files.
"""

import os
import threading
import time

import numpy as np
import tensorflow as tf
from harness import case, main, start
from mpi4py import MPI
from tensorflow.python.training import moving_averages

RANK = MPI.COMM_WORLD.rank
ROWS, BATCH = 48, 2
X = np.linspace(-1, 1, ROWS, dtype=np.float32)
RATE, MOMENTUM, DECAY = 0.1, 0.5, 0.75


class Model:
    """Fits X * X + X with a line, and keeps one of each kind of variable."""

    def __init__(self, dataset=None, pause=0.0):
        dataset = numbers().repeat().batch(BATCH, True) if dataset is None else dataset
        self.iterator = tf.data.make_initializable_iterator(dataset)
        self.batches = []

        def note(ids):
            self.batches.append(ids.tolist())
            time.sleep(pause)
            return np.float32(0)

        ids = self.iterator.get_next()
        x = tf.gather(X, ids)
        self.line = tf.Variable([0.5, -0.5])
        self.loss = tf.reduce_mean(tf.square(self.line[0] * x + self.line[1] - x * x - x))
        self.average, self.seen = tf.Variable(0.0, False), tf.Variable(np.zeros(ROWS, int), False)
        self.mean, count_x = tf.metrics.mean(x)
        self.step = tf.train.get_or_create_global_step()
        self.optimizer = tf.train.MomentumOptimizer(RATE, MOMENTUM)
        with tf.control_dependencies([self.loss]):
            self.update = tf.group(
                self.optimizer.minimize(self.loss, self.step),
                self.average.assign_sub((1 - DECAY) * (self.average - tf.reduce_mean(x))),
                tf.scatter_add(self.seen, ids, tf.ones_like(ids)),
                count_x,
                tf.py_func(note, [ids], tf.float32),
            )

    def train(self, session, steps=1000, anew=True):
        if anew:
            session.run(self.iterator.initializer)
        losses = []
        try:
            while len(losses) < steps:
                losses.append(session.run([self.update, self.loss])[1])
                # As hooks do. It must not call for a merge.
                session.run(self.step)
        except tf.errors.OutOfRangeError:
            pass
        return losses

    def state(self, session):
        slot = self.optimizer.get_slot(self.line, "momentum")
        names = "line", "average", "seen", "step", "mean"
        return session.run({"slot": slot, **{name: getattr(self, name) for name in names}})


def numbers():
    return tf.data.Dataset.range(ROWS)


def parsed(dataset):
    return dataset.map(lambda number: number + 0)


def trained(dataset, passes=1, steps=1000):
    model = Model(dataset)
    by_pass = []
    with start() as session:
        for _ in range(passes):
            model.train(session, steps)
            by_pass.append([number for batch in model.batches for number in batch])
            model.batches.clear()
        return {"passes": by_pass, **model.state(session)}


def checkpoint(prefix):
    return tf.train.load_variable(prefix, "Variable")


@case
def seven_steps():
    model = Model()
    with start() as session:
        losses = model.train(session, 7)
        return {"batches": model.batches, "losses": losses, **model.state(session)}


@case
def saved_between_merges():
    model, prefix = Model(), os.path.join(os.environ["OUT"], "saved")
    with start() as session:
        model.train(session, 7)
        tf.train.Saver().save(session, prefix)
    return {"batches": model.batches, "line": checkpoint(prefix)}


@case
def saved_by_a_thread_of_rank_0():
    model, prefix = Model(), os.path.join(os.environ["OUT"], "by_thread")
    saver = tf.train.Saver()
    with start() as session:
        model.train(session, 7)
        if RANK == 0:
            thread = threading.Thread(target=saver.save, args=(session, prefix))
            thread.start()
            thread.join()
    return {"batches": model.batches, "line": checkpoint(prefix)}


@case
def read_by_rank_0_after_the_other_has_closed():
    model = Model()
    with start() as session:
        model.train(session, 7)
        line = None if RANK else session.run(model.line)
    tf.train.latest_checkpoint(os.environ["OUT"])
    return {"batches": model.batches, "line": line}


@case
def error_in_one_ranks_rows():
    model = Model()
    check = tf.py_func(lambda: 1 // (1 - RANK), [], tf.int64)
    with start() as session:
        model.train(session, 7)
        try:
            session.run([model.update, check])
        except tf.errors.OpError as error:
            message = error.message
        model.train(session, 4, anew=False)
        return message, session.run(model.line)


@case
def two_passes():
    return trained(parsed(numbers()).batch(BATCH), passes=2)


@case
def pass_that_ends_in_one_short_batch():
    return trained(parsed(numbers().take(ROWS - 1)).batch(3))


@case
def repeated_before_parsing():
    return trained(parsed(numbers().repeat(3)).batch(BATCH))


@case
def repeated_after_batching():
    return trained(parsed(numbers()).shuffle(5).batch(BATCH).repeat(3).prefetch(2))


@case
def repeated_and_then_shuffled():
    return trained(parsed(numbers().repeat(3).shuffle(5)).batch(BATCH))


@case
def shuffled_and_repeated_at_once():
    both = tf.data.experimental.shuffle_and_repeat(5, 3)
    return trained(parsed(numbers()).apply(both).batch(BATCH))


@case
def cached_and_repeated():
    return trained(parsed(numbers()).cache().repeat(3).batch(BATCH))


@case
def files_repeated():
    names = [os.path.join(os.environ["OUT"], str(RANK), f"{part}.txt") for part in range(6)]
    os.makedirs(os.path.dirname(names[0]), exist_ok=True)
    for name, part in zip(names, np.split(np.arange(ROWS), 6)):
        np.savetxt(name, part, "%02d")
    lines = tf.data.Dataset.from_tensor_slices(names).repeat(3).flat_map(tf.data.TextLineDataset)
    return trained(lines.map(lambda line: tf.strings.to_number(line, tf.int64)).batch(BATCH))


@case
def ragged_columns_repeated():
    def rows():
        return ((number, [1.0] * (number % 3)) for number in range(ROWS))

    columns = tf.data.Dataset.from_generator(rows, (tf.int64, tf.float32), ([], [None]))
    return trained(columns.map(lambda number, _: number).repeat(3).batch(BATCH))


@case
def repeated_for_ever():
    return trained(parsed(numbers()).repeat().batch(BATCH), steps=16)


@case
def repeated_and_then_cut_off():
    return trained(numbers().repeat().take(ROWS * 2).batch(BATCH))


def regressed(build, rows=ROWS):
    """For `build(weights, loss)`, which gives the runs to make in turn, and what to return."""
    features = tf.data.Dataset.from_tensor_slices(np.eye(4, dtype="f")[np.arange(rows) // 2 % 4])
    dataset = features.repeat().batch(BATCH) if rows == ROWS else features.batch(64)
    weights = tf.Variable(tf.zeros([4]))
    x = tf.data.make_one_shot_iterator(dataset).get_next()
    runs, wanted = build(weights, tf.reduce_mean(tf.square(tf.reduce_sum(x * weights, 1) - 1)))
    with start() as session:
        for run in runs:
            session.run(run)
        return session.run(wanted)


def sgd(loss):
    return tf.train.GradientDescentOptimizer(RATE).minimize(loss)


@case
def accumulates_by_hand():
    def build(weights, loss):
        held = tf.Variable(tf.zeros([4]), False)
        add = held.assign_add(tf.gradients(loss, weights)[0]).op
        apply = tf.train.GradientDescentOptimizer(RATE).apply_gradients([(held + 0, weights)])
        return [add, add, add, apply], weights

    return regressed(build)


@case
def side_variables():
    def build(weights, loss):
        update, level = sgd(loss), tf.Variable(0.0, False)
        best, count = tf.Variable(np.inf, False), tf.Variable(0, False)
        average = moving_averages.assign_moving_average(level, 5 + 0 * loss, 0.999, True).op
        rows = tf.shape(loss.graph.get_tensor_by_name("IteratorGetNext:0"))[0]
        step = [update, average, best.assign(tf.minimum(best, loss)).op]
        add, reset = [*step, count.assign_add(rows).op], [*step, count.assign(0).op]
        return [add] * 4 + [reset], (level, best, count)

    return regressed(build)


@case
def data_of_one_batch():
    return regressed(lambda weights, loss: ([sgd(loss)], weights), rows=24)


@case
def paired_iterators():
    x, y = (
        tf.data.make_one_shot_iterator(dataset.batch(BATCH)).get_next()
        for dataset in (numbers().repeat(), numbers().repeat().take(1000))
    )
    loss = tf.reduce_mean(tf.Variable(1.0) * tf.cast(x + y, tf.float32))
    update = sgd(loss)
    with start() as session:
        return [session.run([update, x, y])[1:] for _ in range(ROWS)]


@case
def counts_only_good_steps():
    def build(weights, loss):
        step = tf.train.get_or_create_global_step()
        is_good = tf.reduce_all(tf.is_finite(tf.gradients(loss, weights)[0]))
        return [[sgd(loss), tf.cond(is_good, lambda: step.assign_add(1).op, tf.no_op)]], step

    return regressed(build)


@case
def one_rank_is_slow():
    model = Model(pause=0.1 * RANK)
    with start() as session:
        model.train(session, 20)
        return {"batches": len(model.batches), **model.state(session)}


@case
def keeps_a_maximum():
    model = Model()
    largest = tf.Variable(0.0, False)
    x = tf.cast(model.update.graph.get_tensor_by_name("IteratorGetNext:0"), tf.float32)
    model.update = tf.group(model.update, largest.assign(tf.reduce_max(x)))
    with start() as session:
        model.train(session, 1)


if __name__ == "__main__":
    main()
