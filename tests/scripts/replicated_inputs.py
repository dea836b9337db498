"""Input pipelines. Each case returns the batches of this rank's steps, pass by pass."""

import os

import numpy as np
import tensorflow as tf
from harness import case, dense, main, sgd, squared, start

DIRECTORY = os.environ["RECORDS"]
parsed = []


def files(kind):
    return sorted(tf.io.gfile.glob(os.path.join(DIRECTORY, kind, "*")))


def parse(line):
    def note(line):
        parsed.append(int(line))
        return np.int64(line)

    return tf.reshape(tf.py_func(note, [line], tf.int64), [])


def number(line):
    return tf.strings.to_number(line, tf.int64)


def model(ids):
    return sgd(squared(dense(tf.reshape(tf.cast(ids, tf.float32), [-1, 1]), 2)))


def drain(session, fetches, feeds=None, most=100):
    """A rank that is idle in the last step is shown rank 0's batch, which it does not train on."""
    seen = []
    try:
        for _ in range(most):
            seen.append(session.run(fetches, feeds)[0].tolist())
    except tf.errors.OutOfRangeError:
        pass
    return seen


def records(batches):
    return [record for batch in batches for record in batch]


def passes(dataset, count=2, feeds=None):
    iterator = tf.data.make_initializable_iterator(dataset)
    ids = iterator.get_next()
    update = model(ids)
    with start() as session:
        seen = []
        for _ in range(count):
            session.run(iterator.initializer, feeds)
            seen.append(drain(session, [ids, update]))
        return seen


def one_shot(dataset, most=100):
    ids = tf.data.make_one_shot_iterator(dataset).get_next()
    update = model(ids)
    with start() as session:
        return [drain(session, [ids, update], most=most)]


def unseeded():
    tf.set_random_seed(None)


@case
def even_files():
    parsed.clear()
    seen = passes(tf.data.TextLineDataset(files("even")).map(parse).batch(4), 1)
    assert parsed == records(seen[0]), "another rank's records were parsed"
    return seen


@case
def one_file():
    parsed.clear()
    seen = passes(tf.data.TextLineDataset(files("one")).map(parse).batch(4), 1)
    assert parsed == records(seen[0]), "another rank's records were parsed"
    return seen


@case
def nearly_even_files():
    return passes(tf.data.TextLineDataset(files("nearly")).map(number).batch(2), 1)


@case
def lopsided_files():
    return passes(tf.data.TextLineDataset(files("lopsided")).map(number).batch(4), 1)


@case
def files_that_only_their_order_balances():
    names = tf.data.Dataset.from_tensor_slices(files("paired")).shuffle(4)
    return passes(names.flat_map(tf.data.TextLineDataset).map(number).batch(4), 3)


@case
def shuffled_files():
    unseeded()
    names = tf.data.Dataset.list_files(os.path.join(DIRECTORY, "even", "*"))
    return passes(names.interleave(tf.data.TextLineDataset, 2).map(number).batch(4), 6)


@case
def files_in_each_hosts_own_order():
    names = tf.placeholder(tf.string, [None])
    own = sorted(files("even"), key=lambda name: hash((name, os.getpid())))
    return passes(tf.data.TextLineDataset(names).map(number).batch(4), 2, {names: own})


@case
def shuffled_records():
    unseeded()
    return passes(tf.data.TextLineDataset(files("one")).shuffle(20).batch(4).map(number))


@case
def shuffled_inside_a_reader():
    unseeded()
    names = tf.data.Dataset.from_tensor_slices(files("lopsided"))
    reading = tf.data.experimental.parallel_interleave(
        lambda name: tf.data.TextLineDataset(name).shuffle(20), 2, sloppy=True
    )
    options = tf.data.Options()
    options.experimental_deterministic = False
    return passes(names.apply(reading).map(number).batch(4).with_options(options))


@case
def shuffled_by_numpy_and_by_an_op():
    unseeded()
    ids = tf.random_shuffle(np.random.permutation(48))
    return passes(tf.data.Dataset.from_tensor_slices(ids).batch(4))


@case
def one_shot_by_record():
    unseeded()
    return one_shot(tf.data.Dataset.range(48).shuffle(48).map(tf.identity).batch(4).prefetch(2))


@case
def one_shot_by_file():
    unseeded()
    dataset = tf.data.TextLineDataset(files("even")).map(number).shuffle(9).repeat().batch(4)
    return one_shot(dataset, most=6)


@case
def generator():
    dataset = tf.data.Dataset.from_generator(lambda: range(48), tf.int64, [])
    return one_shot(dataset.batch(4))


@case
def zipped():
    columns = tf.data.Dataset.range(48), tf.data.TextLineDataset(files("even")).map(number)
    return passes(tf.data.Dataset.zip(columns).map(lambda a, b: a + 100 * (a - b)).batch(4), 1)


@case
def validation_set_cut_off():
    return passes(tf.data.Dataset.range(200).map(tf.identity).take(48).shuffle(9).batch(4), 1)


@case
def windows_of_a_text():
    dataset = tf.data.Dataset.range(48).batch(4, drop_remainder=True)
    return passes(dataset.map(lambda window: tf.reshape(window, [2, 2])[:, 0] * 1), 1)


@case
def odd_row_out():
    return passes(tf.data.Dataset.range(49).batch(4))


@case
def one_iterator_for_training_and_evaluation():
    training, held_out = (tf.data.Dataset.range(48).shuffle(48).batch(4) for _ in "ab")
    iterator = tf.data.Iterator.from_structure(tf.int64, [None])
    ids = iterator.get_next()
    update, starts = model(ids), [iterator.make_initializer(d) for d in (training, held_out)]
    with start() as session:
        seen = []
        for _ in range(2):
            session.run(starts[0])
            seen.append(drain(session, [ids, update]))
            session.run(starts[1])
            assert sorted(records(drain(session, [ids]))) == list(range(48))
        return seen


@case
def iterators_by_handle():
    handle = tf.placeholder(tf.string, [])
    ids = tf.data.Iterator.from_string_handle(handle, tf.int64, [None]).get_next()
    update = model(ids)
    iterators = [tf.data.make_one_shot_iterator(tf.data.Dataset.range(48).batch(4)) for _ in "ab"]
    with start() as session:
        training, held_out = session.run([iterator.string_handle() for iterator in iterators])
        seen = drain(session, [ids, update], {handle: training}, most=3)
        assert records(drain(session, [ids], {handle: held_out})) == list(range(48))
        return [seen + drain(session, [ids, update], {handle: training})]


@case
def batches_drawn_for_validation():
    unseeded()
    ids = tf.data.make_one_shot_iterator(tf.data.Dataset.range(48).shuffle(48).batch(4)).get_next()
    update = model(ids)
    with start() as session:
        held_out = drain(session, [ids], most=3)
        seen = drain(session, [ids, update], most=2)
        held_out += drain(session, [ids], most=1)
        return held_out, seen + drain(session, [ids, update])


@case
def chance():
    """Not a pipeline: what unseeded ops draw on this rank."""
    unseeded()
    ids = tf.data.make_one_shot_iterator(tf.data.Dataset.range(48).batch(8)).get_next()
    weight = tf.Variable(tf.random_normal([1, 5]))
    noise = tf.random_normal([5])
    kept = tf.nn.dropout(tf.ones([tf.shape(ids)[0], 5]), rate=0.5)
    update = sgd(squared(kept * tf.cast(ids[:, None], tf.float32) * (weight + noise) / 48))
    with start() as session:
        drawn = {
            "initial": session.run(weight),
            "in evaluation": session.run(tf.random_normal([9])),
        }
        drawn["dropout"], drawn["weight noise"], _ = session.run([kept, noise, update])
        drawn["next dropout"] = session.run([kept, update, weight])[0]
        return drawn


if __name__ == "__main__":
    main()
