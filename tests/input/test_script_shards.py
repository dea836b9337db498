"""Under the adapter API, shards neither overlap nor miss rows, or the run is refused."""

import pytest
import tensorflow.compat.v1 as tf
from thread_ranks import assert_refused, in_turn, initialised, on_ranks, rows, until_the_end

from din_parallel.input.pipeline import EVALUATION_SHARD_SCOPE, SHARD_SCOPE

pytestmark = pytest.mark.every_stack

Dataset = tf.data.Dataset
ALL = list(range(25))


def shard(dataset, rank, scope=SHARD_SCOPE):
    with tf.name_scope(scope):
        return dataset.shard(2, rank)


def numbers():
    return Dataset.range(25)


def generated(values):
    values = iter(values)
    return Dataset.from_generator(lambda: values, tf.int64, [])


def in_python(function):
    return lambda x: tf.reshape(tf.py_func(function, [x], tf.int64), [])


def in_blocks(then):
    return Dataset.range(5).flat_map(lambda n: then(Dataset.range(5 * n, 5 * n + 5)))


def adapted(make, read=lambda rank, batch: rank.steps(batch)):
    def script(rank):
        steps = read(rank, initialised(make(rank.rank).batch(2), rank.run))
        return steps, rank.stats

    return on_ranks(script, automatic=False)


WIRED = {
    "shard, then shuffle": ("script", lambda r: shard(numbers(), r).shuffle(25)),
    "unseeded shuffle, then shard": ("script", lambda r: shard(numbers().shuffle(25), r)),
    "seed = rank, then shard": ("script", lambda r: shard(numbers().shuffle(25, 1 + r), r)),
    "seed = rank in a function": (
        "script",
        lambda r: shard(in_blocks(lambda block: block.shuffle(5, 1 + r)), r),
    ),
    "the script's own shard": ("script", lambda r: numbers().shuffle(25, 1 + r).shard(2, r)),
    "a shard in a function": (
        "script",
        lambda r: in_blocks(lambda block: block.shuffle(5).shard(2, r)),
    ),
    "a sharded generator": ("script", lambda r: shard(generated(ALL), r)),
    "uneven data of its own": ("script", lambda r: Dataset.range(*[(0, 4), (4, 25)][r])),
    "a filter of its own": ("script", lambda r: numbers().filter(lambda x: tf.equal(x % 2, r))),
    "a generator of its own": ("script", lambda r: generated(ALL[r::2])),
    "Python of its own": (
        "script",
        lambda r: Dataset.range(13).map(in_python(lambda x: 2 * x + r)).filter(lambda x: x < 25),
    ),
    "no shard, seed = rank": ("batch", lambda r: numbers().shuffle(25, 1 + r)),
    "no shard, one generator": ("batch", lambda r: generated(ALL).shuffle(9, 1 + r)),
    "no shard, parsed in Python": ("batch", lambda r: numbers().map(in_python(lambda x: x))),
}


@pytest.mark.parametrize("name", WIRED)
def test_wired_input_gives_every_row_once(name):
    way, make = WIRED[name]

    steps, stats = zip(*adapted(make))

    assert sorted(rows(in_turn(steps))) == ALL
    assert (set(stats[0].sharding.values()), stats[0].dropped_rows) == ({way}, 0)
    assert stats[0].passes == 1


def test_a_take_may_count_the_steps_over_repeated_shards():
    steps, _ = zip(*adapted(lambda r: shard(Dataset.range(24), r).repeat().take(24)))

    assert sorted(rows(in_turn(steps))) == sorted(2 * ALL[:24])


def fetched(rank, batch):
    return rows(until_the_end(lambda: rank.run(batch)))


def test_fetched_shards_end_together_and_the_rest_is_counted():
    (first, stats), (second, _) = adapted(lambda r: shard(numbers().shuffle(25, 1 + r), r), fetched)

    assert len(first) == len(second) == 12
    assert len({*first, *second}) == 24
    assert stats.dropped_rows == 1


@pytest.mark.parametrize("scope", [EVALUATION_SHARD_SCOPE, "the_scripts_own"])
def test_shards_that_each_rank_reads_at_its_own_pace_agree_too(scope):
    seen, _ = zip(*adapted(lambda r: shard(numbers().shuffle(25, 1 + r), r, scope), fetched))

    assert sorted(seen[0] + seen[1]) == ALL


@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda r: shard(numbers(), r).skip(4), "skips elements after its shard"),
        (lambda r: shard(Dataset.from_tensor_slices(ALL[:: 1 - 2 * r]), r), "data that differ"),
        (lambda r: shard(generated(ALL[:: 1 - 2 * r]), r), "different elements"),
        (lambda r: shard(numbers(), r).take(20), "takes elements after its shard"),
        (lambda r: shard(numbers(), r).concatenate(numbers()), "data that every rank has whole"),
        (lambda r: numbers().shard(3, r), "overlap or miss rows"),
    ],
)
def test_shards_that_would_overlap_or_miss_rows_are_refused(make, reason):
    assert_refused(adapted(make), reason)


def test_an_evaluation_shard_of_different_generators_is_refused():
    def make(rank):
        return shard(generated(ALL[:: 1 - 2 * rank]), rank, EVALUATION_SHARD_SCOPE)

    assert_refused(adapted(make, fetched), "different elements")


def test_files_of_one_name_in_each_ranks_own_directory_are_its_shard(tmp_path):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        (tmp_path / str(rank) / "part").write_text("".join(f"{n:02}\n" for n in ALL[rank:24:2]))

    steps, _ = zip(*adapted(lambda r: tf.data.TextLineDataset(str(tmp_path / str(r) / "part"))))

    assert sorted(map(int, rows(in_turn(steps)))) == ALL[:24]
