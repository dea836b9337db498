"""What happens around the steps of a pass: other runs, errors, unequal shares and the count."""

import itertools
import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from thread_ranks import (
    assert_refused,
    in_turn,
    initialised,
    on_ranks,
    one_shot,
    plain_stream,
    rows,
    until_the_end,
)

from din_parallel.runtime import python_rng

pytestmark = pytest.mark.every_stack

Dataset = tf.data.Dataset
ALL = list(range(24))


def counted(size=2):
    return Dataset.range(24).map(lambda x: x + 0).batch(size).prefetch(1)


def generated(values):
    """It goes on where it was if it is started again."""
    values = iter(values)
    return Dataset.from_generator(lambda: values, tf.int64, [])


def in_python(function):
    return lambda x: tf.reshape(tf.py_func(function, [x], tf.int64), [])


HOLDOUTS = {
    "unseeded shuffle": lambda: Dataset.range(24).map(lambda x: x + 0).shuffle(24),
    "unseeded op": lambda: Dataset.from_tensor_slices(tf.random.shuffle(np.arange(24))),
    "generator": lambda: generated(ALL).shuffle(9),
}


@pytest.mark.parametrize("name", ["unseeded shuffle", "unseeded op"])
def test_two_parts_of_one_shuffle_stay_apart_if_one_run_starts_both(name):
    def script(rank):
        shuffled = HOLDOUTS[name]()
        parts = [shuffled.take(8), shuffled.skip(8)]
        held, trained = (tf.data.make_initializable_iterator(part.batch(8)) for part in parts)
        rank.run(trained.initializer)
        rank.run([held.initializer, trained.initializer])
        return rank.steps(trained.get_next()), rank.run(held.get_next())

    steps, held = zip(*on_ranks(script))

    assert held[0] == held[1]
    assert sorted(held[0] + rows(in_turn(steps))) == ALL


@pytest.mark.parametrize("readers", [{0, 1}, {0}])
@pytest.mark.parametrize("name", HOLDOUTS)
def test_batches_taken_before_training_are_not_trained_on(name, readers):
    def script(rank):
        batch = initialised(HOLDOUTS[name]().batch(2).prefetch(2), rank.run)
        held = [rank.run(batch) for _ in range(3 if rank.rank in readers else 0)]
        return rows(held), rank.steps(batch)

    held, steps = zip(*on_ranks(script))

    assert sorted(held[0] + rows(in_turn(steps))) == ALL
    assert held[1] == (held[0] if 1 in readers else [])


def test_a_run_that_does_not_train_takes_one_batch_for_all():
    def script(rank):
        batch = one_shot(counted(4))
        seen = [rank.train(batch), rank.run(batch), rank.train(batch), rank.run(batch)]
        with pytest.raises(tf.errors.OutOfRangeError):
            rank.run(batch)
        return [seen[0][0][0], seen[1][0], seen[2][0][0], seen[3][0]]

    assert on_ranks(script) == [[0, 8, 16, 20], [4, 8, 12, 20]]


@pytest.mark.parametrize("make", [counted, lambda: generated(ALL).batch(2)])
def test_a_rank_that_reads_alone_takes_batches_that_nobody_trains_on(make):
    def script(rank):
        batch = one_shot(make())
        rank.run(batch)
        steps = [rank.train(batch)]
        rank.group.is_alone = True
        alone = [rank.run(batch) for _ in range(3 if rank.rank == 0 else 0)]
        rank.group.is_alone = False
        return rows(alone), steps + rank.steps(batch)

    alone, steps = zip(*on_ranks(script))

    assert sorted(alone[0] + rows(in_turn(steps))) == ALL[2:]
    assert len(steps[0]) == 4


def test_an_evaluation_and_a_plain_step_need_no_collective_of_their_own():
    def script(rank):
        batch = one_shot(Dataset.range(24).shuffle(24).batch(4))
        evaluated = rows(until_the_end(lambda: rank.run(batch)))
        during_evaluation = rank.group.collectives
        batch = one_shot(counted())
        rank.train(batch)
        before = rank.group.collectives
        rank.train(batch)
        return evaluated, during_evaluation, rank.group.collectives - before

    first, second = on_ranks(script)

    assert first == second
    assert (sorted(first[0]), *first[1:]) == (ALL, 0, 1)


def test_iterators_that_share_a_structure_or_a_handle_are_followed():
    def script(rank):
        shared = tf.data.Iterator.from_structure(tf.int64, [None])
        other = tf.data.make_one_shot_iterator(counted(8))
        handle = tf.placeholder(tf.string, [])
        batch = tf.data.Iterator.from_string_handle(handle, tf.int64, [None]).get_next()
        training, held_out = (
            {handle: np.array(rank.run(i.string_handle()), object)} for i in (shared, other)
        )
        rank.run(shared.make_initializer(counted(4)))
        steps = [rank.train(batch, training)]
        evaluated = until_the_end(lambda: rank.run(batch, held_out))
        steps += rank.steps(batch, training)
        rank.run(shared.make_initializer(counted(6)))
        return steps, rows(evaluated), rows(until_the_end(lambda: rank.run(batch, training)))

    steps, evaluated, again = zip(*on_ranks(script))

    assert rows(in_turn(steps)) == ALL
    assert evaluated == again == (ALL, ALL)


def test_an_error_is_raised_on_all_ranks_and_costs_no_other_batch():
    def script(rank):
        check = lambda b: tf.debugging.check_numerics(1 / tf.cast(b - 6, tf.float32), "bad row")  # noqa: E731
        batch = one_shot(counted().map(lambda b: (b, check(b))))[0]
        steps = [rank.train(batch)]
        with pytest.raises(tf.errors.InvalidArgumentError, match="bad row"):
            rank.train(batch)
        return steps + rank.steps(batch)

    assert sorted(rows(in_turn(on_ranks(script)))) == ALL[:6] + ALL[8:]


def test_unequal_shares_take_the_next_batches_and_each_is_parsed_once():
    def script(rank):
        parsed = []
        dataset = Dataset.range(23).map(in_python(lambda x: parsed.append(x) or x)).batch(1)
        return rank.steps(one_shot(dataset), counts=[3, 1, 1]), parsed

    steps, parsed = zip(*on_ranks(script, 3))

    assert [sorted(rows(rows(step))) for step in zip(*steps)] == [
        ALL[start : min(start + 5, 23)] for start in range(0, 23, 5)
    ]
    assert [[len(step) for step in own] for own in steps] == [[3] * 4 + [1], [1] * 5, [1] * 5]
    assert parsed == tuple(ALL[rank:23:3] for rank in range(3))


def test_if_no_rank_may_idle_the_last_batches_are_dropped_and_counted():
    def script(rank):
        return rank.steps(one_shot(counted(5)), may_idle=False), rank.stats

    steps, stats = zip(*on_ranks(script, 3))

    assert rows(in_turn(steps)) == ALL[:15]
    assert [own.dropped_rows for own in stats] == [9, 9, 9]
    assert "9 row(s) were dropped" in stats[0].describe()[-1]


def test_the_first_ranks_seed_and_order_of_files_hold(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text("".join(f"{name}{n}\n" for n in range(4)))

    def script(rank, differs=True):
        names = sorted(map(str, tmp_path.iterdir()), reverse=bool(differs and rank.rank))
        dataset = tf.data.TextLineDataset(names).shuffle(3, seed=1 + differs * rank.rank)
        return rank.steps(one_shot(dataset.batch(2)))

    assert on_ranks(script) == on_ranks(lambda rank: script(rank, False))


def from_a_queue(rank):
    return tf.FIFOQueue(1, tf.int64).dequeue()


def restored(rank):
    iterator = tf.data.make_one_shot_iterator(Dataset.range(9))
    state = tf.raw_ops.SerializeIterator(resource_handle=iterator._iterator_resource)
    rank.run(
        tf.raw_ops.DeserializeIterator(
            resource_handle=iterator._iterator_resource, serialized=state
        )
    )
    return iterator.get_next()


def counter():
    numbers = itertools.count()
    return in_python(lambda _: np.int64(next(numbers)))


@pytest.mark.parametrize(
    "build, reason",
    [
        (lambda rank: one_shot(Dataset.from_tensor_slices([1, rank.rank])), "different data"),
        (lambda rank: one_shot(counted().filter(lambda b: b[0] > rank.rank)), "different data"),
        (
            lambda rank: one_shot(generated(ALL[:: 1 - 2 * rank.rank]).batch(2)),
            "different elements",
        ),
        (
            lambda rank: one_shot(
                Dataset.range(200)
                .filter(lambda x: in_python(lambda x: x % 150 + rank.rank)(x) > 0)
                .map(lambda x: x + 0)
                .batch(2)
            ),
            "different elements",
        ),
        (lambda rank: one_shot(Dataset.range(24).map(counter()).batch(2)), "ignores its element"),
        (
            lambda rank: one_shot(
                Dataset.range(24).map(lambda x: (x, counter()(x))).batch(2),
            ),
            "ignores its element",
        ),
        (lambda rank: one_shot(counted().cache("/nowhere/cache")), "cached in a file"),
        (from_a_queue, "not from a plain tf.data iterator"),
        (restored, "restoring its position"),
    ],
)
def test_what_cannot_be_dealt_is_refused(build, reason):
    assert_refused(on_ranks(lambda rank: rank.steps(build(rank))), reason)


def test_a_late_difference_between_generators_is_refused():
    def script(rank):
        return rank.steps(one_shot(generated([*range(90), rank.rank])))

    assert_refused(on_ranks(script), "different elements")


def test_a_generator_that_draws_as_it_goes_can_be_started_again(monkeypatch):
    # These stand for NumPy's global state, which ranks that are threads would share.
    own = threading.local()
    monkeypatch.setattr(python_rng, "state", lambda: own.random.get_state())
    monkeypatch.setattr(python_rng, "restore", lambda state: own.random.set_state(state))

    def script(rank):
        random = own.random = np.random.RandomState(0)
        draws = Dataset.from_generator(lambda: iter(lambda: random.randint(99), None), tf.int64, [])
        iterator = tf.data.make_initializable_iterator(draws.batch(2))
        batch, steps = iterator.get_next(), []
        for _ in range(2):
            rank.run(iterator.initializer)
            steps += rank.steps(batch, most=2)
        return steps

    drawn = rows(in_turn(on_ranks(script)))

    stream = np.random.RandomState(0).randint(99, size=2000).tolist()
    assert drawn[:8] == stream[:8]
    assert any(drawn[8:] == stream[start : start + 8] for start in range(1, len(stream)))


def test_python_that_is_told_nothing_is_a_source_and_not_work():
    def script(rank):
        return rank.steps(one_shot(Dataset.from_tensors(0).repeat(24).map(counter()).batch(4)))

    assert rows(in_turn(on_ranks(script))) == ALL


@pytest.mark.parametrize(
    "arrange, steps, passes",
    [
        (lambda lines: lines.batch(7), 100, 1),
        (lambda lines: lines.batch(7), 2, None),
        (lambda lines: Dataset.range(200).batch(10), 5, 0.5),
        (lambda lines: Dataset.range(200).map(tf.abs).repeat().batch(10).prefetch(9), 20, 2),
        (lambda lines: lines.map(tf.size).shuffle(99).repeat().batch(10).prefetch(9), 25, 2.5),
        (lambda lines: lines.batch(30).repeat(), 7, 2),
        (lambda lines: lines.repeat(3).filter(lambda _: True).batch(50), 100, 3),
    ],
)
def test_the_passes_are_counted(tmp_path, arrange, steps, passes):
    (tmp_path / "lines").write_text("line\n" * 200)

    def script(rank):
        rank.steps(one_shot(arrange(tf.data.TextLineDataset(str(tmp_path / "lines")))), most=steps)
        return rank.stats.passes

    assert on_ranks(script) == [passes and pytest.approx(passes, rel=0.02)] * 2


def test_the_passes_are_estimated_if_a_filter_follows_the_repeat():
    def script(rank):
        dataset = Dataset.range(400).repeat().filter(lambda x: x % 2 > 0).shuffle(300).batch(10)
        rank.steps(one_shot(dataset), most=64)
        return rank.stats.passes

    # The shuffle has read 1.5 passes ahead. How far TensorFlow's own prefetch has got varies.
    assert on_ranks(script) == [pytest.approx(6.4, abs=0.8)] * 2


def test_counting_passes_does_not_change_the_stream(tmp_path):
    (tmp_path / "lines").write_text("".join(f"{n}\n" for n in range(9)))

    def build():
        lines = tf.data.TextLineDataset(str(tmp_path / "lines"))
        return one_shot(lines.shuffle(5, seed=1).repeat(3).batch(2))

    assert in_turn(on_ranks(lambda rank: rank.steps(build()))) == plain_stream(lambda _: build())


def test_the_summary_gives_the_passes_and_the_work_that_was_repeated():
    def script(rank):
        iterator = tf.data.make_initializable_iterator(counted().filter(lambda _: True))
        batch = iterator.get_next()
        for most in (100, 3):
            rank.run(iterator.initializer)
            rank.steps(batch, most=most)
        return " ".join(rank.stats.describe()), set(rank.stats.sharding.values())

    (summary, ways), _ = on_ranks(script)

    assert "Training made 1.5 passes over the data." in summary
    assert "Every rank computed all the batches, since FilterDataset" in summary
    assert ways == {"batch"}


def test_one_rank_describes_the_cut_and_reads_as_written():
    def script(rank):
        dataset = Dataset.range(24).map(tf.abs).cache().map(tf.abs).shuffle(1).batch(8)
        batch = one_shot(dataset)
        return rank.iterators.describe(*rank.prepare(batch)), rank.steps(batch)

    ((lines, steps),) = on_ranks(script, 1)

    assert lines[1:3] == [
        "Every rank runs the skeleton: Range, Map, Cache, Shuffle.",
        "Only a batch's owner does the work: Map, Batch.",
    ]
    assert lines[3].startswith("Every rank repeats Map, since CacheDataset")
    assert rows(rows(steps)) == ALL


def test_the_stream_is_checked_against_a_second_iterator():
    def script(rank):
        batch = one_shot(Dataset.range(40).map(tf.abs).shuffle(40).batch(4))
        reads, feeds = rank.prepare(batch)
        verdicts = []
        for step in range(3):
            rank.run(batch)
            rank.train(batch)
            wrong = [{name: value + 1 for name, value in b.items()} for b in rank.batches]
            batches = wrong if step == 2 and rank.rank else rank.batches
            verdicts.append(rank.iterators.check_stream(reads, feeds, batches))
        batch = one_shot(generated(ALL))
        rank.train(batch)
        return [*verdicts, rank.iterators.check_stream(*rank.prepare(batch), rank.batches)]

    assert on_ranks(script) == [[True, True, False, None]] * 2


def test_hosts_parts_are_dealt_within_each_and_no_batch_is_left(tmp_path):
    for host, records in (("left", ALL[:4]), ("right", ALL[4:])):
        (tmp_path / host).mkdir()
        (tmp_path / host / "part").write_text("".join(f"{record}\n" for record in records))

    def script(rank):
        lines = tf.data.TextLineDataset(str(tmp_path / rank.group.hosts[rank.rank] / "part"))
        batch = one_shot(lines.map(lambda line: tf.strings.to_number(line, tf.int64)).batch(2))
        return rank.steps(batch), rank.stats.passes

    hosts = ["left", "right", "left"]
    steps, passes = zip(*on_ranks(script, hosts=hosts, host_sharded=[str(tmp_path)]))

    assert in_turn(steps)[:3] == [[0, 1], [4, 5], [2, 3]]
    assert sorted(rows(in_turn(steps))) == ALL
    assert (len(steps[0]), passes[0]) == (4, 1)
