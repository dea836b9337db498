"""The batches of legacy/din, of which each device parses only its own rows."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import tensorflow as tf
from records import Rows, _parse_batch, _record_files


class Share(NamedTuple):
    """One device's part of a batch."""

    rows: Rows
    # What a row counts for in the batch's mean loss. It is 0 for a stand-in: a device with no
    # rows of a short batch must still join the collectives, and so repeats another's row.
    weight: tf.Tensor
    batch_rows: tf.Tensor


def shares(directory: Path, batch_size: int, devices: int, own: range) -> tf.data.Dataset:
    """For each batch, the shares of the devices in `own`. Passes follow one another for ever."""

    def share(records: tf.Tensor, device: tf.Tensor | int) -> Share:
        total = tf.size(records, out_type=tf.int64)
        start, end = total * device // devices, total * (device + 1) // devices
        rows = _parse_batch(records[start : tf.maximum(end, start + 1)])
        return Share(rows, tf.cast(end > start, tf.float32) / tf.cast(total, tf.float32), total)

    def own_shares(records: tf.Tensor) -> tf.data.Dataset:
        numbers = tf.data.Dataset.range(own.start, own.stop)
        return numbers.map(lambda device: share(records, device))

    batches = tf.data.TFRecordDataset(_record_files(directory)).batch(batch_size).repeat()
    if len(own) == 1:
        return batches.map(lambda records: share(records, own.start)).prefetch(2)
    return batches.flat_map(own_shares).prefetch(2 * len(own))


def batch_count(rows: int, batch_size: int) -> int:
    return -(-rows // batch_size)
