"""Ranks as threads of this process, each with its own graph and a real session, for `input`."""

import hashlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.compat.private_graph import PrivateGraph
from din_parallel.errors import Refusal
from din_parallel.graph.subgraph import Subgraph, Unsplittable
from din_parallel.input.iterators import Access, Iterators
from din_parallel.input.reads import Reads
from din_parallel.input.sharding import Sharding
from din_parallel.notices import Notices

# One thread for all ops shows whether reading can block itself.
CONFIG = tf.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
CONFIG.graph_options.rewrite_options.disable_meta_optimizer = True


class ThreadGroup:
    def __init__(self, rank, hosts, barrier, slots):
        self.rank, self.size, self.hosts = rank, len(hosts), hosts
        self.notices = Notices()
        self.collectives = 0
        self.is_alone = False
        self._barrier, self._slots = barrier, slots

    def seed(self, *topics):
        return int.from_bytes(hashlib.sha256(repr(topics).encode()).digest()[:7], "little") + 1

    def allgather(self, topic, value=None):
        assert not self.is_alone
        self.collectives += 1
        self._slots[self.rank] = pickle.dumps((topic, value))
        self._barrier.wait()
        topics, values = zip(*map(pickle.loads, self._slots))
        self._barrier.wait()
        assert set(topics) == {topic}
        return list(values)

    def all_at(self, topic):
        return not self.is_alone and bool(self.allgather(topic))


class Rank:
    """Makes the calls to `Iterators` that a replicated session makes."""

    def __init__(self, group, **options):
        self.group, self.rank = group, group.rank
        self.sharding = Sharding(group, **{"automatic": True, **options})
        self.stats = self.sharding.stats
        self.iterators = Iterators(self.sharding, self, "session")
        self.graph = tf.Graph()
        self._private = PrivateGraph()
        self.session = tf.Session(graph=self._private.graph, config=CONFIG)
        self.add = self._private.add
        self._reads = {}

    def fetch(self, fetches, targets, feeds):
        if not fetches and not targets:
            return []
        return self._private.run(self.session, fetches, targets, dict(feeds))

    def prepare(self, fetches, feeds=None):
        feeds = {tensor.name: np.asarray(value) for tensor, value in (feeds or {}).items()}
        flat = tf.nest.flatten(fetches)
        key = (*(item.name for item in flat), None, *feeds)
        if key not in self._reads:
            graph_def = self.graph.as_graph_def()
            self.iterators.prepare_graph(graph_def)
            self.add(graph_def)
            tensors = [item.name for item in flat if isinstance(item, tf.Tensor)]
            targets = [item.name for item in flat if isinstance(item, tf.Operation)]
            self._reads[key] = Reads(Subgraph(self.graph, tensors, targets, feeds))
        return self._reads[key], feeds

    def run(self, fetches, feeds=None):
        """A run that does not train."""
        reads, named = self.prepare(fetches, feeds)
        access = Access.LOCAL if self.group.is_alone else self.iterators.access(reads, named)
        if access is Access.DEALT:
            return self._finish(reads, named, self.iterators.take_one(reads, named))
        if access is Access.SHARDED:
            return self._step(reads, named, may_idle=False)[0]
        self.iterators.before_local_run(reads, named)
        values = self.fetch(reads.subgraph.fetches, reads.subgraph.targets, named)
        self.iterators.after_local_run(reads, named, values)
        return _plain(values)

    def train(self, fetches, feeds=None, **options):
        """A training step. Returns what it fetches for each of this rank's batches."""
        reads, named = self.prepare(fetches, feeds)
        self.iterators.share(reads, named)
        return self._step(reads, named, **options)

    def steps(self, fetches, feeds=None, most=100, **options):
        return until_the_end(lambda: self.train(fetches, feeds, **options), most)

    def _step(self, reads, feeds, **options):
        read = self.iterators.read(reads, feeds)
        statuses = self.group.allgather("a step", read.status)
        self.batches = self.iterators.complete(reads, feeds, read, statuses, **options)
        return [self._finish(reads, feeds, batch) for batch in self.batches]

    def _finish(self, reads, feeds, batch):
        unfed = [tensor for tensor in reads.subgraph.fetches if tensor not in batch]
        known = {**batch, **dict(zip(unfed, self.fetch(unfed, [], {**feeds, **batch})))}
        return _plain([known[tensor] for tensor in reads.subgraph.fetches])


def on_ranks(script, size=2, hosts=None, **options):
    """Return what `script(rank)` returns on each rank, or the refusal that it meets."""
    hosts = hosts or ["host"] * size
    barrier, slots = threading.Barrier(len(hosts), timeout=120), [None] * len(hosts)

    def main(number):
        rank = Rank(ThreadGroup(number, hosts, barrier, slots), **options)
        try:
            with rank.graph.as_default():
                return script(rank)
        except (Unsplittable, Refusal) as refusal:
            return Refused(str(refusal))
        except BaseException:
            barrier.abort()
            raise
        finally:
            rank.session.close()

    with ThreadPoolExecutor(len(hosts)) as pool:
        futures = [pool.submit(main, number) for number in range(len(hosts))]
    futures_by_blame = sorted(
        futures, key=lambda f: isinstance(f.exception(), threading.BrokenBarrierError)
    )
    for future in futures_by_blame:
        future.result()
    return [future.result() for future in futures]


class Refused(str):
    pass


def plain_stream(build, most=100):
    """Return the batches that TensorFlow itself gives. `build` returns the tensors to fetch."""
    with tf.Graph().as_default(), tf.Session(config=CONFIG) as session:
        fetches = tf.nest.flatten(build(session.run))
        return until_the_end(lambda: _plain(session.run(fetches)), most)


def one_shot(dataset, run=None):
    return tf.data.make_one_shot_iterator(dataset).get_next()


def initialised(dataset, run):
    iterator = tf.data.make_initializable_iterator(dataset)
    run(iterator.initializer)
    return iterator.get_next()


def until_the_end(step, most=100):
    results = []
    try:
        while len(results) < most:
            results.append(step())
    except tf.errors.OutOfRangeError:
        pass
    return results


def in_turn(steps_by_rank):
    """Return all ranks' batches, step by step and rank by rank."""
    assert len({len(steps) for steps in steps_by_rank}) == 1
    return [batch for step in zip(*steps_by_rank) for batches in step for batch in batches]


def rows(batches):
    return [row for batch in batches for row in batch]


def _plain(values):
    values = [value if isinstance(value, bytes) else np.asarray(value).tolist() for value in values]
    return values[0] if len(values) == 1 else values


def assert_refused(results, reason):
    assert all(isinstance(result, Refused) and reason in result for result in results), results
