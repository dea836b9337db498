"""`din_parallel.shard`."""

import os
import pickle
import sys
import zlib
from typing import Any, Mapping, Sequence

from din_parallel.adapter.api import active_mode
from din_parallel.errors import UsageError
from din_parallel.input.host_parts import GIVE_ALL_DATA
from din_parallel.modes.replicate.mode import ReplicateMode


def shard(data: Any, evaluation: bool = False) -> Any:
    """This rank's part of a dataset, a list of files, or an array or list of rows.

        dataset = dp.shard(tf.data.TFRecordDataset(files)).map(parse).batch(64)
        x, y = dp.shard(x), dp.shard(y)

    Rank r of N gets elements r, r + N, and so on. Training shards end together, and what that
    drops is counted. With `evaluation` nothing is dropped, and each rank reads at its own pace.
    Files in a directory that `--host-sharded` names are divided among the ranks of this host.
    """
    mode = active_mode()
    rank, ranks = (mode.world.rank, mode.world.size) if mode else (0, 1)
    if "tensorflow" in sys.modules and hasattr(data, "_variant_tensor"):
        return data if ranks == 1 else _shard_dataset(data, rank, ranks, evaluation)
    if (
        isinstance(data, (str, bytes, Mapping))
        or not hasattr(data, "__getitem__")
        or hasattr(type(data), "op")
        or getattr(data, "shape", None) == ()
    ):
        raise TypeError(
            f"shard takes a dataset, a list of files, or an array or list of rows, not a "
            f"{type(data).__name__}."
        )
    count = data.shape[0] if hasattr(data, "shape") else len(data)
    peers: Sequence[int] = range(ranks)
    if mode and mode.sharding.host_parts:
        peers = _peers(mode, data)
        rank, ranks = peers.index(rank), len(peers)
    if count < ranks and not evaluation:
        raise UsageError(f"{count} element(s) cannot be sharded over {ranks} ranks.")
    if _are_files(data):
        if mode:
            _require_one_listing(mode, data, peers)
        return data[rank::ranks]
    dropped = 0 if evaluation else count % ranks
    if mode and dropped:
        mode.sharding.stats.dropped_rows += dropped
    return data[rank : count - dropped : ranks]


def _are_files(data: Any) -> bool:
    return isinstance(data, (list, tuple)) and all(
        isinstance(name, os.PathLike)
        or (isinstance(name, (str, bytes)) and (os.path.isfile(name) or "://" in os.fsdecode(name)))
        for name in data
    )


def _peers(mode: ReplicateMode, data: Any) -> Sequence[int]:
    """The ranks that have the same `data`, in a job whose hosts each have a part of some."""
    parts, topic = mode.sharding.host_parts, "the sharding of data"
    if _are_files(data):
        found = parts.find([[os.fsencode(name)] for name in data])
        if found.own and found.common:
            raise UsageError(f"shard was given files both inside and outside {parts}.")
        return parts.neighbours if found.own else range(mode.world.size)
    if (
        mode.group.all_at(topic)
        and len(set(mode.group.allgather(topic, zlib.crc32(pickle.dumps(data, 4))))) > 1
    ):
        raise UsageError(
            f"shard was given rows that differ between the ranks, as if from {parts}, which the "
            f"hosts have divided already. Shard the list of files, then load those. {GIVE_ALL_DATA}"
        )
    return range(mode.world.size)


def _require_one_listing(mode: ReplicateMode, files: Sequence[Any], peers: Sequence[int]) -> None:
    """Hosts list a directory in different orders. Sorting here would part files from labels."""
    topic, listing = "the sharding of files", zlib.crc32(b"\0".join(map(os.fsencode, files)))
    listings = mode.group.allgather(topic, listing) if mode.group.all_at(topic) else None
    if listings and any(listings[peer] != listing for peer in peers):
        raise UsageError(
            "the ranks have different lists of files, so their shards would overlap. Give every "
            "rank the whole list, sorted."
        )


def _shard_dataset(dataset: Any, rank: int, ranks: int, evaluation: bool) -> Any:
    import tensorflow.compat.v1 as tf

    from din_parallel.input.pipeline import EVALUATION_SHARD_SCOPE, SHARD_SCOPE

    with tf.name_scope(EVALUATION_SHARD_SCOPE if evaluation else SHARD_SCOPE):
        return dataset.shard(ranks, rank)
