"""A step takes the next N batches of the stream that the script would have had alone."""

import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from thread_ranks import in_turn, initialised, on_ranks, one_shot, plain_stream, rows

pytestmark = pytest.mark.every_stack

Dataset = tf.data.Dataset
experimental = tf.data.experimental


def double(x):
    return x * 2


def vector(x):
    return tf.fill([x % 4 + 1], x)


def noise(x):
    return x * 1000 + tf.random.uniform(tf.shape(x), 0, 1000, tf.int64, seed=3)


def example(x):
    numbers = tf.train.Feature(int64_list=tf.train.Int64List(value=[x] * (x % 3 + 1)))
    return tf.train.Example(features=tf.train.Features(feature={"x": numbers})).SerializeToString()


def parse(serialized):
    return tf.io.parse_single_example(serialized, {"x": tf.io.VarLenFeature(tf.int64)})["x"]


def examples():
    return Dataset.from_tensor_slices([example(x) for x in range(23)])


def numbers():
    return Dataset.range(23)


def sliced(values):
    return Dataset.from_tensor_slices(values)


def mapped_in_an_interleave():
    outside = tf.constant(7, tf.int64) * 2

    def read(n):
        inside = tf.constant([1, 2], tf.int64)
        own = Dataset.range(n + 3).map(lambda x: x + 100 * n)
        return own.map(lambda x: x * inside).map(lambda x: tf.strings.as_string(x + outside))

    return Dataset.range(5).interleave(read, 2).shuffle(4, seed=1).repeat(2).batch(4)


def zipped_maps():
    outside, shared = tf.constant(7, tf.int64) * 2, numbers().map(double)
    pairs = numbers().map(lambda x: (x, x + outside), 2).shuffle(5, seed=1).map(lambda a, b: [a, b])
    texts = numbers().map(tf.strings.as_string).map(lambda text: (text, tf.strings.length(text)))
    zipped = Dataset.zip((pairs, shared, texts, shared)).batch(4).repeat(2)
    return zipped.map(
        lambda *parts: tf.concat(
            [tf.reshape(as_number(p), [-1]) for p in tf.nest.flatten(parts)], 0
        )
    )


def as_number(tensor):
    return (tf.strings.to_number if tensor.dtype == tf.string else tf.cast)(tensor, tf.int64)


def looked_up(run):
    pairs = tf.lookup.KeyValueTensorInitializer(np.arange(23), np.arange(23) + 50)
    table = tf.lookup.StaticHashTable(pairs, -1)
    run(table.initializer)
    return numbers().map(table.lookup).batch(4).repeat(2)


def sloppy(dataset):
    options = tf.data.Options()
    options.experimental_deterministic = False
    return dataset.with_options(options)


PIPELINES = {
    "map after batch": lambda: numbers().batch(4).map(lambda b: b[1:] - b[:-1] + b[0]).prefetch(1),
    "filter": lambda: numbers().map(double).filter(lambda x: x % 3 > 0).map(double).batch(3),
    "map between shuffle and repeat": lambda: (
        numbers().shuffle(9, seed=1).map(double).repeat(3).batch(4)
    ),
    "fused shuffle and repeat": lambda: (
        numbers().map(double).filter(lambda x: x > 0).shuffle(9, seed=1).repeat(3).batch(4)
    ),
    "short batches mid-stream": lambda: (
        numbers().map(double, 2).prefetch(3).batch(5).shuffle(3, seed=2).repeat(2).map(double)
    ),
    "padded": lambda: numbers().map(vector).padded_batch(4, [None]).repeat(2),
    "records of many shapes": lambda: (
        numbers().map(vector).cache().map(double).padded_batch(4, [None])
    ),
    "buckets": lambda: (
        numbers()
        .map(vector)
        .apply(experimental.bucket_by_sequence_length(tf.size, [2, 4], [2, 3, 4]))
    ),
    "zip": lambda: Dataset.zip((numbers(), numbers().skip(2).map(double))).map(tf.add).batch(4),
    "maps before a zip": zipped_maps,
    "windows": lambda: numbers().window(3, 2, 1, True).flat_map(lambda w: w.batch(3)).batch(2),
    "two batchings": lambda: numbers().map(double).batch(2, True).map(double).batch(3),
    "map_and_batch": lambda: numbers().apply(experimental.map_and_batch(double, 4)).repeat(2),
    "ignore_errors": lambda: (
        numbers()
        .map(lambda x: tf.debugging.check_numerics(1 / tf.cast(x % 5, tf.float32), ""))
        .apply(experimental.ignore_errors())
        .batch(4)
    ),
    "sparse": lambda: examples().map(parse).batch(4).repeat(2),
    "sparse records": lambda: examples().map(parse).cache().map(lambda x: x * 2).batch(4),
    "ragged": lambda: numbers().batch(4).map(tf.ragged.range),
    "generator": lambda: Dataset.from_generator(lambda: range(23), tf.int64).map(double).batch(4),
    "seeded draws": lambda: numbers().map(noise).map(double).batch(4).map(noise),
    "seeded op before the dataset": lambda: (
        Dataset.from_tensor_slices(tf.random.shuffle(tf.range(23), seed=5)).batch(4)
    ),
    "seeded shuffle in an interleave": lambda: (
        Dataset.range(3)
        .interleave(lambda n: Dataset.range(n * 10, n * 11 + 5).shuffle(4, seed=1).map(double), 2)
        .batch(4)
    ),
    "maps in an interleave": mapped_in_an_interleave,
    "unknown op": lambda: numbers().map(double).apply(slowed).batch(4),
    "no batch": lambda: numbers().map(vector),
}


def slowed(dataset):
    structure = {"output_types": [tf.int64], "output_shapes": [[]]}
    slow = tf.raw_ops.SleepDataset(
        input_dataset=experimental.to_variant(dataset), sleep_microseconds=1, **structure
    )
    return experimental.from_variant(slow, experimental.get_structure(dataset))


def dense(batch):
    if isinstance(batch, tf.SparseTensor):
        return tf.sparse.to_dense(batch)
    return batch.to_tensor() if isinstance(batch, tf.RaggedTensor) else batch


def assert_same_stream(build, size, most=20):
    expected = plain_stream(build, most * size)

    steps = on_ranks(lambda rank: rank.steps(build(rank.run), most=most), size)

    assert in_turn(steps) == expected
    assert len(steps[0]) == -(-len(expected) // size)


@pytest.mark.parametrize("name", PIPELINES)
def test_the_ranks_get_the_scripts_own_batches_in_turn(name):
    assert_same_stream(lambda run: dense(initialised(PIPELINES[name](), run)), 2)


def test_each_pass_of_a_seeded_pipeline_is_the_scripts_own():
    def passes(run, read):
        order = sliced(tf.random.shuffle(np.arange(12), seed=5)).shuffle(4, seed=1)
        iterator = tf.data.make_initializable_iterator(order.map(noise).map(double).batch(2))
        batch, seen = iterator.get_next(), []
        for number in range(3):
            run(iterator.initializer)
            seen.append(read(batch, number))
        return seen

    def script(rank):
        return passes(rank.run, lambda b, n: rank.run(b) if n == 1 else rank.train(b)[0])

    with tf.Graph().as_default(), tf.Session() as session:
        expected = passes(session.run, lambda b, _: [session.run(b).tolist() for _ in range(2)])

    first, second = on_ranks(script)
    assert first == [expected[0][0], expected[1][0], expected[2][0]]
    assert second == [expected[0][1], expected[1][0], expected[2][1]]


def test_a_map_with_a_table_is_dealt():
    assert_same_stream(lambda run: initialised(looked_up(run), run), 2)


def test_a_one_shot_iterator_is_dealt_to_three():
    def build(_):
        order = tf.data.Dataset.range(23).map(double).shuffle(9, seed=4)
        return one_shot(order.batch(3).prefetch(1))

    assert_same_stream(build, 3)


def test_files_of_unequal_length_are_one_stream(tmp_path):
    for name, count in (("a", 19), ("b", 2), ("c", 6)):
        (tmp_path / name).write_text("".join(f"{name}{n}\n" for n in range(count)))

    def build(run):
        names = Dataset.list_files(str(tmp_path / "*"), seed=1)
        lines = names.interleave(tf.data.TextLineDataset, 2).map(tf.strings.upper)
        return initialised(lines.batch(4), run)

    assert_same_stream(build, 2)


def test_iterators_that_are_read_together_stay_paired():
    def build(run):
        first = initialised(numbers().map(double).batch(4), run)
        return first, one_shot(numbers().batch(4))

    assert_same_stream(build, 2)


def test_a_step_that_reads_an_iterator_twice_gets_neighbouring_batches():
    def build(_):
        iterator = tf.data.make_one_shot_iterator(Dataset.range(24).map(double).batch(2))
        return tf.sort(tf.concat([iterator.get_next(), iterator.get_next()], 0))

    assert_same_stream(build, 2)


STAGES = {
    "map": lambda d, n: d.map(lambda x: x + n),
    "parallel map": lambda d, n: d.map(double, n),
    "seeded map": lambda d, n: d.map(lambda x: noise(x % 1000)),
    "filter": lambda d, n: d.filter(lambda x: tf.reduce_sum(x) % (n + 1) > 0),
    "shuffle": lambda d, n: d.shuffle(2 * n, seed=n),
    "repeat": lambda d, n: d.repeat(2),
    "take": lambda d, n: d.take(5 * n),
    "skip": lambda d, n: d.skip(n),
    "shard": lambda d, n: d.shard(2, n % 2),
    "prefetch": lambda d, n: d.prefetch(n),
    "cache": lambda d, n: d.cache(),
}
stages = st.lists(st.tuples(st.sampled_from(sorted(STAGES)), st.integers(1, 4)), max_size=4)


@settings(max_examples=20, deadline=None)
@given(st.integers(0, 30), stages, st.integers(1, 5), st.booleans(), stages, st.integers(2, 3))
def test_any_pipeline_gives_its_own_stream(length, before, size, drops, after, ranks):
    def build(run):
        dataset = Dataset.range(length)
        for name, number in before:
            dataset = STAGES[name](dataset, number)
        dataset = dataset.batch(size, drops)
        for name, number in after:
            dataset = STAGES[name](dataset, number)
        return initialised(dataset, run)

    assert_same_stream(build, ranks)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda d, parse: d.map(parse).shuffle(9).repeat(2).skip(3).batch(4).prefetch(1),
        lambda d, parse: d.map(parse, 2).batch(4).shuffle(3).repeat(2).take(9),
        lambda d, parse: d.batch(9).interleave(lambda b: sliced(b).map(parse), 2, 1, 2).batch(4),
        lambda d, parse: Dataset.zip((numbers(), d.map(parse))).shuffle(9).batch(4).map(tf.minimum),
        lambda d, parse: d.filter(lambda x: x > 2).batch(4).map(parse),
        lambda d, parse: d.apply(experimental.map_and_batch(parse, 4)),
        lambda d, parse: Dataset.from_generator(lambda: range(23), tf.int64).map(parse).batch(4),
    ],
)
def test_a_rank_parses_only_its_own_records(arrange):
    def script(rank):
        parsed = []

        def note(records):
            parsed.extend(np.ravel(records))
            return records

        dataset = arrange(numbers(), lambda x: tf.py_func(note, [x], tf.int64))
        seen = rows(rows(rank.steps(initialised(dataset, rank.run))))
        return collections.Counter(seen), collections.Counter(parsed), rank.stats.repeated_work

    for seen, parsed, note in on_ranks(script):
        assert seen and parsed == seen
        assert note is None


def test_unseeded_chance_gives_one_stream_and_a_new_order_in_each_pass():
    def script(rank):
        starts = Dataset.from_tensor_slices(tf.random.shuffle(np.arange(0, 48, 12))).shuffle(2)
        reading = experimental.parallel_interleave(
            lambda start: Dataset.range(start, start + 12).shuffle(6), 2, sloppy=True
        )
        dataset = starts.apply(reading).filter(lambda _: tf.random.uniform([]) < 0.7)
        iterator = tf.data.make_initializable_iterator(sloppy(dataset.map(double).batch(4)))
        batch, passes = iterator.get_next(), []
        for _ in range(2):
            rank.run(iterator.initializer)
            passes.append(rank.steps(batch))
        return passes

    first, second = (rows(in_turn(steps)) for steps in zip(*on_ranks(script)))

    for seen in (first, second):
        assert 20 < len(set(seen)) == len(seen) < 48
    assert set(first) != set(second)


def test_an_unseeded_shuffle_in_a_flat_map_gives_a_new_order_in_each_call():
    def script(rank):
        epochs = Dataset.range(2).flat_map(lambda _: numbers().shuffle(23))
        return rank.steps(initialised(epochs.batch(4), rank.run))

    first, second = np.reshape(rows(in_turn(on_ranks(script))), [2, 23]).tolist()

    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second


def test_ranks_draw_different_numbers_in_a_seeded_parallel_map():
    def script(rank):
        return rank.steps(initialised(Dataset.range(16).map(noise, 2).batch(8), rank.run))

    first, second = (sorted(x % 1000 for x in rows(rows(steps))) for steps in on_ranks(script))

    assert first != second
