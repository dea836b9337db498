"""An iterator from one initialisation to the next: first a rank's own, then shared with others."""

from __future__ import annotations

import contextlib
import enum
from typing import Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.graph.batch import Feeds
from din_parallel.graph.effects import is_data
from din_parallel.graph.subgraph import Unsplittable, producer_name
from din_parallel.input import hosts
from din_parallel.input.cut import Cut, cut_at_end, find_cut
from din_parallel.input.determinism import Seeding, are_certain, are_repeatable, may_vary
from din_parallel.input.host_parts import GIVE_ALL_DATA
from din_parallel.input.nodes import Stream
from din_parallel.input.pipeline import EVALUATION_SHARD_SCOPE, SHARD_SCOPE, Dataset, Pipeline
from din_parallel.input.progress import Progress
from din_parallel.input.reads import USE_SPLIT_MODE
from din_parallel.input.rewrite import Copy, Deal
from din_parallel.input.settings import (
    TOPIC,
    Session,
    Settings,
    as_array,
    digest,
)
from din_parallel.input.sharding import Sharding, Tally
from din_parallel.input.traits import Trait, kind_of

_SEED_IT = "Give every host the same files, and seed whatever shuffles or splits the data."


class Access(enum.Enum):
    LOCAL = "each rank reads all of it, by itself"
    DEALT = "each rank has every N-th batch"
    SHARDED = "the script has given each rank its own part"


class Pass:
    """Until it is shared, a pass gives every rank the whole stream, as an evaluation needs.

    Sharing starts the iterator again on a copy of the pipeline, which skips what has been taken.
    A stream that Python makes cannot be had twice. If that is read before it is shared, it runs in
    a spare iterator, and the script's iterator passes on first all its batches and then some.
    """

    def __init__(
        self, sharding: Sharding, session: Session, pipeline: Pipeline, settings: Settings
    ) -> None:
        self._sharding, self._group = sharding, sharding.group
        self._session, self._settings = session, settings
        self.pipeline = pipeline
        self.cut = find_cut(pipeline)
        self._can_restart = are_repeatable(self.cut.skeleton)
        is_sharded = self._group.size > 1 and pipeline.has_scope(SHARD_SCOPE)
        self.access = Access.SHARDED if is_sharded else Access.LOCAL
        self.is_by_host = False
        # It exists once the pass is shared.
        self.progress: Progress | None = None
        # The batches that this rank has read, and those that all have taken together.
        self.own_count = self.position = 0
        self.steps, self.run = 0, 1
        self.is_fed = settings.is_fed
        # It is false once a rank has read a shared pass alone, or has met an error.
        self.is_in_order = True
        # The batches that were read for a step that failed, by the tensors that they are made of.
        self.unread: dict[tuple[str, ...], list[Feeds]] = {}
        # For each of the first steps, the digests of the ranks' batches.
        self.first_steps: list[frozenset[object]] = []
        self._peers: Sequence[int] = [self._group.rank]
        self._has_begun = False
        # The purpose of the spare iterator that has the stream, if one has.
        self._spare: str | None = None
        # The script's own shards, once the ranks have compared them.
        self._shards: list[Dataset] | None = None
        self._running: Copy | None = None
        self._checksums: dict[str, bytes] = {}
        self._reference: tuple[list[str], int] | None = None

    def before_local_read(self, reader: str, is_counted: bool, may_meet: bool) -> bool:
        """Return whether the ranks have just agreed on it, and so are all making this read."""
        self.own_count += 1
        if self._has_begun or self._group.size == 1:
            return False
        self._has_begun = True
        self._check_host_parts(evaluates=True)
        may_meet = may_meet and bool(self._candidate_shards()) and self._group.all_at(TOPIC)
        if may_meet and self._agree_on_shards(reader, has_read=False):
            self._start_sharded(None)
            return True
        if not (is_counted and self._can_restart):
            self._start_spare()
            copy = Copy(self.pipeline, "passing on")
            self._start(copy, copy.rest_of(copy.spare_iterator("spare")))
        elif any(map(may_vary, self.cut.skeleton)):
            seeding = self._seeding(self.cut.skeleton)
            copy = Copy(self.pipeline, seeding)
            self._start(copy, copy.skeleton(seeding))
        return False

    def share(self, reader: str, run: int, tally: Tally) -> None:
        """Give each rank its part from here on. A step reads `run` batches. Collective."""
        group, stats = self._group, self._sharding.stats
        self._has_begun = True
        counts = group.allgather(TOPIC, self.own_count) if group.size > 1 else [self.own_count]
        peers: Sequence[int] = [group.rank]
        if group.size > 1:
            is_sharded = self._shards or self._agree_on_shards(reader, any(counts))
            peers = peers if is_sharded else self._find_peers(reader, counts)
            self.access = Access.DEALT if len(peers) > 1 or self.is_by_host else Access.SHARDED
            stats.sharding[reader] = "batch" if self.access is Access.DEALT else "script"
        streams = group.size / len(peers)
        progress = Progress(self.pipeline, self._settings, streams, tally)
        if self.access is Access.DEALT:
            self._start_dealt(
                reader, Deal(len(peers), peers.index(group.rank), run), counts, progress
            )
        elif group.size > 1:
            self._check_host_parts(evaluates=False)
            self._refuse_skip(reader)
            if self._spare and self._shards == []:
                copy = Copy(self.pipeline, "passing on", self._spare)
                self._start(copy, copy.rest_of(copy.spare_iterator(self._spare)))
            elif not self.own_count:
                self._start_sharded(progress.counted)
        if self.is_by_host:
            stats.sharded_within_hosts.add(reader)
        self._peers, self.own_count, self.position = peers, 0, round(max(counts) * streams)
        self.progress, self.run = progress, run

    def poll(self, reader: str) -> None:
        """Take in the taps' reports. It is collective if the ranks' streams may differ."""
        copy, progress = self._running, self.progress
        if copy and progress and copy.positions and progress.wants_reports:
            progress.note(self._session.fetch(copy.positions, [], {})[0], self.position)
        if not self.is_checked:
            return
        own = []
        for tensor in copy.checksums if copy else []:
            self._checksums[tensor] += self._session.fetch([tensor], [], {})[0].tobytes()
            own.append(self._checksums[tensor])
        # Each rank has read ahead by a different amount, and only what all have seen counts.
        topic = "a comparison of the ranks' input"
        lengths = [min(each) for each in zip(*self._group.allgather(topic, [*map(len, own)]))]
        seen = [digest(np.frombuffer(marks[:n], "B")) for marks, n in zip(own, lengths)]
        for tensor, length in zip(list(self._checksums), lengths):
            self._checksums[tensor] = self._checksums[tensor][length:]
        digests = self._group.allgather(topic, seen)
        peers = self._peers if self.is_by_host else range(self._group.size)
        is_alike = all(digests[peer] == seen for peer in peers)
        if not (all(self._group.allgather(topic, is_alike)) if self.is_by_host else is_alike):
            raise Unsplittable(
                reader,
                "gets different elements on different ranks, so their batches would overlap and "
                "miss rows",
                "Python in a pipeline must give every rank the same elements in the same order. "
                "Give a generator a seeded `RandomState` that nothing else draws from. "
                + USE_SPLIT_MODE,
            )

    @property
    def is_checked(self) -> bool:
        """Whether the ranks compare their streams as they go, since no seed can vouch for them."""
        if self._shards:
            return not are_certain(self._before_shards())
        return self.access is Access.DEALT and not are_certain(self.cut.skeleton)

    @property
    def deals_python(self) -> bool:
        return self.access is Access.DEALT and any(d.calls_python for d in self.cut.work)

    def describe(self, reader: str, run: int) -> list[str]:
        if not self._sharding.automatic:
            return [
                f"'{reader}' is dealt by batch, unless the script gives each rank its own part."
            ]
        self._require_no_file_cache(reader)
        cut = self._choose_cut(run, has_spare=bool(self.own_count) and not self._can_restart)
        lines = [
            f"'{reader}' is dealt by batch.",
            f"Every rank runs the skeleton: {_kinds(cut.skeleton)}.",
            f"Only a batch's owner does the work: {_kinds(cut.work) or 'there is none'}.",
        ]
        if cut.repeated_work():
            lines.append(f"Every rank repeats {_kinds(cut.repeated_work())}, since {cut.reason}.")
        if not are_certain(cut.skeleton):
            lines.append("The ranks compare the skeleton's elements as they train.")
        return lines

    def reference(self, count: int) -> list[list[str | None]] | None:
        """Return digests of the `count` batches before `position`, if the script's are fixed."""
        pipeline = self.pipeline
        is_random = any(d.samplers for d in self.cut.work)
        is_random |= any(
            d.samplers and d.tensor_for("num_parallel_calls") for d in self.cut.skeleton
        )
        if self.access is not Access.DEALT or self.is_by_host or is_random or self._spare:
            return None
        if not are_repeatable(pipeline.datasets):
            return None
        if self._reference is None:
            seeding = self._seeding(pipeline.datasets)
            copy = Copy(pipeline, "reference", seeding)
            iterator = copy.spare_iterator("reference")
            self._reference = copy.next_of(iterator), 0
            self._run(copy, copy.start(copy.skeleton(seeding), iterator))
        tensors, position = self._reference
        self._reference = tensors, self.position
        return [self._digests(tensors) for _ in range(position, self.position)][-count:]

    def _require_no_file_cache(self, reader: str) -> None:
        for dataset in self.pipeline.datasets:
            name = dataset.tensor_for("filename") if dataset.has(Trait.CACHES) else None
            if name and self._settings.values([name])[0].item():
                problem = "reads a dataset that is cached in a file, which all ranks would write"
                raise Unsplittable(reader, problem, f"Cache in memory. {USE_SPLIT_MODE}")

    def _find_peers(self, reader: str, counts: list[int]) -> Sequence[int]:
        """Return the ranks that have this rank's stream, after making them agree on it."""
        sharding, group, pipeline = self._sharding, self._group, self.pipeline
        parts, automatic = sharding.host_parts, sharding.automatic
        peers: Sequence[int] = range(group.size)
        if parts:
            origin = hosts.trace(parts, pipeline, self._settings)
            if automatic:
                hosts.require_divisible(sharding, reader, pipeline, origin)
                hosts.require_alike_functions(sharding, reader, pipeline, self._settings)
            if all(group.allgather(TOPIC, bool(origin.own))):
                peers = parts.neighbours
        are_spare = group.allgather(TOPIC, bool(self._spare))
        compared = self.cut.skeleton if automatic and not any(are_spare) else pipeline.datasets
        is_alike, has_changed = self._settings.agree(group, peers, compared, strictly=not automatic)
        if not is_alike and not automatic:
            return [group.rank]
        if not is_alike:
            problem = "reads a dataset that is made of different data or files on different ranks, "
            if parts and len(peers) == group.size:
                problem += f"as when the script loads its host's part of {parts} in Python"
                raise Unsplittable(reader, problem, hosts.NAME_THE_FILES)
            advice = f"{_SEED_IT} If the script shards it on purpose, use the adapter API."
            raise Unsplittable(reader, f"{problem}so their batches are not of one stream", advice)
        if any(are_spare):
            if has_changed:
                raise _read_too_early(reader)
            self._catch_up(max(counts) - self.own_count)
        if (
            not automatic
            and not are_repeatable(pipeline.datasets)
            and not self._begins_alike(peers)
        ):
            return [group.rank]
        self.is_by_host = len(peers) < group.size
        return peers

    def _catch_up(self, batches: int) -> None:
        """Pass over the batches that only other ranks have taken."""
        if not self._spare:
            self._start_spare()
        copy = Copy(self.pipeline, "catching up")
        read = producer_name(copy.next_of(copy.spare_iterator("spare"))[0])
        for _ in range(batches):
            with contextlib.suppress(tf.errors.OpError):
                self._run(copy, read)

    def _begins_alike(self, peers: Sequence[int]) -> bool:
        """Python may give each rank data of its own, and only a look at a batch can tell."""
        needs_spare = self._spare or not self._can_restart
        if not self._spare:
            self._start_spare()
        copy = Copy(self.pipeline, "peeking")
        spare = copy.spare_iterator("spare")
        first = copy.next_of(spare)
        start = copy.start(copy.rest_of(spare, first), copy.spare_iterator("peeked"))
        self._run(copy)
        try:
            own = self._digests(first, start)
            self._spare = "peeked"
        except tf.errors.OutOfRangeError:
            own = []
        digests = self._group.allgather(TOPIC, own)
        is_alike = all(self._group.allgather(TOPIC, all(digests[p] == own for p in peers)))
        if not needs_spare:
            self._spare = None
        return is_alike

    def _candidate_shards(self) -> list[Dataset]:
        if self._sharding.automatic and not self._has_toolkit_shard():
            return []
        return [dataset for dataset in self.pipeline.datasets if dataset.contains(Trait.SHARDS)]

    def _has_toolkit_shard(self) -> bool:
        return any(map(self.pipeline.has_scope, (SHARD_SCOPE, EVALUATION_SHARD_SCOPE)))

    def _agree_on_shards(self, reader: str, has_read: bool) -> bool:
        """Return whether the script shards it. If so, agree on all that comes before the shards."""
        candidates, group, settings = self._candidate_shards(), self._group, self._settings
        self._shards = []
        if self._sharding.automatic and not candidates:
            return False
        own = [
            (settings.number(d, "num_shards"), settings.number(d, "index"))
            if d.has(Trait.SHARDS)
            else tuple(digest(value) for name, value in d.constants() if "seed" not in name)
            for d in candidates
        ]
        for dataset, choices in zip(candidates, zip(*group.allgather(TOPIC, own))):
            if len(set(choices)) > 1:
                self._shards.append(dataset)
                whole = [(group.size, index) for index in range(group.size)]
                if dataset.has(Trait.SHARDS) and sorted(choices) != whole:
                    problem = f"reads the shards {list(choices)}, which overlap or miss rows"
                    raise Unsplittable(reader, problem, "Use `din_parallel.shard`.")
        if not self._shards:
            return False
        self._check_host_parts(evaluates=False)
        is_alike, has_changed = settings.agree(
            group, range(group.size), self._before_shards(), False
        )
        if not is_alike:
            problem = (
                "shards data that differ between the ranks, so shards would overlap or miss rows"
            )
            raise Unsplittable(reader, problem, f"Shard once. {_SEED_IT}")
        if has_read and has_changed:
            raise _read_too_early(reader)
        return True

    def _before_shards(self) -> list[Dataset]:
        earlier = {
            d for shard in self._shards or [] for source in shard.inputs for d in source.upstream()
        }
        return [dataset for dataset in self.pipeline.datasets if dataset in earlier]

    def _refuse_skip(self, reader: str) -> None:
        for dataset in self.pipeline.datasets:
            is_skip = dataset.has(Trait.SKIPS) and self._settings.number(dataset, "count")
            if is_skip and not set(self._shards or []).isdisjoint(dataset.upstream()):
                problem = "skips elements after its shard, and each rank would skip that many"
                raise Unsplittable(reader, problem, "Call `skip` before `shard`.")

    def _check_host_parts(self, evaluates: bool) -> None:
        """A pass that is not dealt here may yet read only this host's part."""
        parts, notices = self._sharding.host_parts, self._group.notices
        origin = hosts.trace(parts, self.pipeline, self._settings) if parts else None
        if origin and (origin.own or origin.is_hidden):
            reads = f"{'reads' if origin.own else 'may read'} {parts}"
            if self._has_toolkit_shard():
                notices.refuse(
                    f"`din_parallel.shard` was given a dataset that {reads}, which the hosts have "
                    f"divided already.\n  Pass it the list of files instead. {GIVE_ALL_DATA}"
                )
            if evaluates:
                notices.warn_once(
                    f"an evaluation {reads}. Each host then evaluates its own part only, and the "
                    "figures shown are the first host's. Keep evaluation data where every host "
                    "has all of it."
                )

    def _choose_cut(self, run: int, has_spare: bool) -> Cut:
        if has_spare:
            return cut_at_end(self.pipeline, "the input had begun, and could not start again")
        if run > 1:
            return cut_at_end(self.pipeline, "a step reads several batches of one iterator")
        return self.cut

    def _start_dealt(self, reader: str, deal: Deal, counts: list[int], progress: Progress) -> None:
        pipeline = self.pipeline
        self._require_no_file_cache(reader)
        self.cut = self._choose_cut(deal.run, bool(self._spare))
        if self._spare:
            copy = Copy(pipeline, deal, self._spare)
            stream = copy.rest_of(copy.spare_iterator(self._spare))
            self._start(copy, copy.deal(copy.check(stream) if self.is_checked else stream, deal))
        else:
            if any(counts) and not self._can_restart:
                raise _read_too_early(reader)
            cut, seeding = self.cut, self._seeding(self.cut.skeleton)
            copy = Copy(pipeline, deal, seeding, progress.counted, max(counts))
            checked = [cut.batching] if self.is_checked and cut.batching else []
            stream = copy.skeleton(seeding, cut, checked, progress.counted)
            if self.is_checked and not checked:
                stream = copy.check(stream)
            if any(counts):
                stream = copy.nodes.after(stream, "SkipDataset", copy.nodes.constant(max(counts)))
            self._start(copy, copy.deal(stream, deal, cut))
        if deal.ranks > 1 and self.cut.repeated_work():
            self._sharding.stats.repeated_work = self.cut.reason

    def _start_sharded(self, counted: Dataset | None) -> None:
        shards = self._shards or []
        if shards or counted:
            seeding = self._seeding([*self._before_shards(), *shards])
            checked = shards if self.is_checked else []
            copy = Copy(self.pipeline, seeding, checked, counted)
            self._start(copy, copy.skeleton(seeding, None, checked, counted))

    def _start_spare(self) -> None:
        seeding = self._seeding(self.pipeline.datasets)
        copy = Copy(self.pipeline, "spare", seeding)
        self._run(copy, copy.start(copy.skeleton(seeding), copy.spare_iterator("spare")))
        self._spare = "spare"

    def _seeding(self, datasets: list[Dataset]) -> Seeding:
        self._settings.choose(datasets)
        # A new seed makes a new copy in the graph, so it is left out where nothing needs it.
        seed = self._settings.seed if any(d.has_random_functions for d in datasets) else 0
        return Seeding(datasets, seed, self._settings.overrules)

    def _start(self, copy: Copy, stream: Stream) -> None:
        self._run(copy, copy.start(stream, self.pipeline.iterator))
        # An earlier pass may have left reports.
        self._session.fetch(copy.checksums + copy.positions, [], {})
        self._running, self._checksums = copy, dict.fromkeys(copy.checksums, b"")

    def _run(self, copy: Copy, *targets: str) -> None:
        self._settings.run(copy.nodes.graph_def, [], targets)

    def _digests(self, tensors: Sequence[str], *targets: str) -> list[str | None]:
        """Read a batch. Sparse and ragged tensors are packed, and have no digest."""
        assert self.pipeline.last.structure
        types = map(tf.as_dtype, self.pipeline.last.structure.types)
        wanted = [tensor for tensor, dtype in zip(tensors, types) if is_data(dtype)]
        values = self._session.fetch(wanted, [producer_name(tensors[0]), *targets], {})
        found = dict(zip(wanted, map(digest, map(as_array, values))))
        return [found.get(tensor) for tensor in tensors]


def _kinds(datasets: Sequence[Dataset]) -> str:
    shown = (d for d in datasets if not d.has(Trait.CONFIGURES))
    return ", ".join(kind_of(dataset.node.op).replace("Dataset", "") for dataset in shown)


def _read_too_early(reader: str) -> Unsplittable:
    return Unsplittable(
        reader,
        "reads an iterator that was read before the ranks could agree on its seeds and files, and "
        "that cannot start again",
        f"{_SEED_IT} Or initialise the iterator again before training.",
    )
