"""Input on hosts that each have their own `part` in the working directory.

A case returns the batches of this rank's steps, pass by pass.
"""

import glob
import os
import tempfile

import numpy as np
import tensorflow as tf
from harness import case, main, sgd, start, weights
from replicated_inputs import drain, files, model, number, one_shot, passes, unseeded


def own(folder="part/uneven"):
    return sorted(glob.glob(f"{folder}/*"))


def lines(names):
    return tf.data.TextLineDataset(names).map(number)


def loaded(names):
    return np.concatenate([np.loadtxt(name, np.int64, ndmin=1) for name in names])


@case
def constant_names():
    return passes(lines(own()).batch(4))


@case
def even_files():
    return passes(lines(own("part/even")).batch(4), 1)


@case
def listed_and_shuffled():
    unseeded()
    names = tf.data.Dataset.list_files(os.path.abspath("part/uneven/*"))
    return passes(names.interleave(tf.data.TextLineDataset, 2).shuffle(20).map(number).batch(4))


@case
def through_a_link():
    return one_shot(lines(own("link")).batch(4))


@case
def links_to_a_store():
    return one_shot(lines(own("part/linked")).batch(4))


@case
def names_joined_in_the_pipeline():
    names = tf.data.Dataset.from_tensor_slices(os.listdir("part/uneven"))
    paths = names.map(lambda name: tf.strings.join(["part/uneven/", name]))
    return one_shot(paths.flat_map(tf.data.TextLineDataset).map(number).batch(4))


@case
def names_inside_a_function():
    return one_shot(tf.data.Dataset.range(1).flat_map(lambda _: lines(own())).batch(4))


@case
def fed_names_of_either_kind():
    names = tf.placeholder(tf.string, [None])
    iterator = tf.data.make_initializable_iterator(lines(names).batch(4))
    ids = iterator.get_next()
    update = model(ids)
    with start() as session:
        seen = []
        for fed in (own(), files("whole"), own()):
            session.run(iterator.initializer, {names: fed})
            seen.append(drain(session, [ids, update]))
        return seen


@case
def files_of_every_host():
    return passes(lines(files("whole")).batch(4), 1)


@case
def out_of_the_part_by_two_dots():
    return passes(lines(own("part/../../whole")).batch(4), 1)


@case
def array_of_every_host():
    return passes(tf.data.Dataset.from_tensor_slices(np.arange(48)).batch(4), 1)


@case
def whole_batches_only():
    return passes(lines(own()).batch(6, drop_remainder=True), 1)


@case
def summed_loss():
    ids = tf.data.make_one_shot_iterator(lines(own()).batch(5)).get_next()
    weight = weights()
    update = sgd(tf.reduce_sum(weight * tf.cast(ids, tf.float32)))
    with start() as session:
        before = session.run(weight)
        return drain(session, [ids, update]), before - session.run(weight)


@case
def keras_fit():
    network = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[1], use_bias=False)])
    network.compile(tf.train.GradientDescentOptimizer(1.0), lambda _, out: tf.reduce_mean(out))
    rows = lines(own("part/even")).map(lambda row: (tf.cast([row], tf.float32), [0.0]))
    before = network.get_weights()[0].item()
    network.fit(rows.batch(4), verbose=0)
    return before - network.get_weights()[0].item()


@case
def repeated():
    return one_shot(lines(own()).repeat().batch(4), most=2)


@case
def validation_set_cut_off():
    return passes(lines(own()).skip(3).batch(4), 1)


@case
def evaluation():
    ids = tf.data.make_one_shot_iterator(lines(own()).batch(4)).get_next()
    with start() as session:
        return drain(session, [ids])


@case
def empty_host():
    return passes(lines(tf.constant(own("part/scarce"), tf.string)).batch(4))


@case
def mixed_files():
    return passes(lines(own() + files("whole")).batch(4))


@case
def mixed_with_an_array():
    return passes(lines(own()).concatenate(tf.data.Dataset.range(9)).batch(4))


@case
def mixed_iterators():
    datasets = (lines(names).batch(4) for names in (own(), files("whole")))
    first, second = (tf.data.make_one_shot_iterator(d).get_next() for d in datasets)
    update = model(first + second)
    start().run(update)


@case
def copies():
    return passes(lines(own("part/copied")).batch(4))


@case
def converted_from_the_part():
    path = os.path.join(tempfile.mkdtemp(dir="."), "converted.txt")
    np.savetxt(path, loaded(own())[:12], "%03d")
    return passes(lines(path).batch(4))


@case
def array_from_the_part():
    return passes(tf.data.Dataset.from_tensor_slices(loaded(own())).batch(4))


@case
def generator_from_the_part():
    return passes(tf.data.Dataset.from_generator(lambda: loaded(own()), tf.int64, []).batch(4))


@case
def rows_looked_up_in_python():
    rows = loaded(own())
    numbers = tf.data.Dataset.range(8)
    return passes(numbers.map(lambda i: tf.py_func(lambda j: rows[j], [i], tf.int64)).batch(4))


@case
def rows_fed_beside_the_input():
    ids = tf.data.make_one_shot_iterator(lines(own()).batch(4)).get_next()
    fed = tf.placeholder(tf.int64, [None])
    update = model(ids + fed)
    start().run(update, {fed: loaded(own())[:4]})


@case
def mean_in_the_pipeline():
    mean = int(loaded(own()).mean())
    return passes(lines(own()).map(lambda row: row - mean).batch(4))


@case
def mean_in_the_model():
    ids = tf.data.make_one_shot_iterator(lines(own()).batch(4)).get_next()
    update = model(ids - int(loaded(own()).mean()))
    start().run(update)


@case
def vocabulary():
    words = loaded(own())[:5]
    pairs = tf.lookup.KeyValueTensorInitializer(words, np.arange(5))
    return passes(lines(own()).map(tf.lookup.StaticHashTable(pairs, 0).lookup).batch(4))


def looked_up(entries):
    table = tf.lookup.StaticHashTable(entries, 0)
    return passes(tf.data.TextLineDataset(own()).map(table.lookup).batch(4))


@case
def vocabulary_of_addresses():
    words = [f"site://{row}" for row in loaded(own())[:5]]
    return looked_up(tf.lookup.KeyValueTensorInitializer(words, np.arange(5)))


@case
def vocabulary_file():
    index = tf.lookup.TextFileIndex
    return looked_up(
        tf.lookup.TextFileInitializer(
            own()[0], tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
        )
    )


@case
def zipped_files():
    pairs = tf.data.Dataset.zip((lines(own()), lines(own("part/even"))))
    return passes(pairs.map(tf.add).batch(4))


@case
def paired_iterators():
    datasets = (lines(names).batch(2) for names in (own(), own("part/even")))
    first, second = (tf.data.make_one_shot_iterator(d).get_next() for d in datasets)
    update = model(first + second)
    start().run(update)


def adapter():
    """From here on the script shards for itself, so these cases come last."""
    import din_parallel

    din_parallel.init()
    return din_parallel


@case
def adapter_files():
    return [[loaded(adapter().shard(own("part/even"))).tolist()]]


@case
def adapter_rows_of_every_host():
    return [[adapter().shard(np.arange(48)).tolist()]]


@case
def adapter_rows():
    return adapter().shard(loaded(own()))


@case
def adapter_dataset():
    return passes(adapter().shard(lines(own())).batch(4))


if __name__ == "__main__":
    main()
