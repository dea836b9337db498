"""The data directory: TFRecords for each split, and a pickle of counts.

DIR/train/part*   DIR/test/part*   DIR/statistics.pkl
"""

import pickle
from pathlib import Path
from typing import Callable, Iterator, List, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

STATISTICS_FILE = "statistics.pkl"

T = TypeVar("T")


class DataError(Exception):
    """The data is missing or unusable. The message is written for the user."""


class Rows(NamedTuple):
    """Labelled examples, as one integer array per feature."""

    users: np.ndarray
    candidates: np.ndarray
    labels: np.ndarray
    histories: np.ndarray  # [rows, width], oldest first, padded on the right with 0.
    lengths: np.ndarray  # 0 is also a real keyword, so only this tells padding from history.


class Statistics(NamedTuple):
    """The counts in the pickle, under the names it stores them by."""

    user_count: int
    item_count: int
    train_dataset_count: int
    test_dataset_count: int


def write_dataset(
    directory: Path, train: Rows, test: Rows, user_count: int, item_count: int
) -> None:
    """Write a whole data directory, replacing what an earlier call wrote there."""
    statistics_path = directory / STATISTICS_FILE
    # The pickle goes first and comes back last, so an interrupted write never looks complete.
    if statistics_path.exists():
        statistics_path.unlink()
    _write_split(directory / "train", train)
    _write_split(directory / "test", test)
    statistics = Statistics(user_count, item_count, len(train.labels), len(test.labels))
    statistics_path.write_bytes(pickle.dumps(dict(statistics._asdict()), protocol=2))


def _write_split(directory: Path, rows: Rows) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(directory / "part-00000")) as writer:
        for user, candidate, label, history, length in zip(*(array.tolist() for array in rows)):
            example = tf.train.Example()
            feature = example.features.feature
            feature["aid"].int64_list.value.append(user)
            feature["keyword"].int64_list.value.append(candidate)
            feature["label"].int64_list.value.append(label)
            feature["keyword_list_padded"].int64_list.value.extend(history)
            feature["sl"].int64_list.value.append(length)
            writer.write(example.SerializeToString(deterministic=True))


def read_statistics(directory: Path) -> Statistics:
    path = directory / STATISTICS_FILE
    if not path.is_file():
        problem = f"has no {STATISTICS_FILE}" if directory.is_dir() else "is not a directory"
        raise DataError(f"{directory} {problem}. Make the data with prepare.py --out_dir DIR.")
    try:
        stored = pickle.loads(path.read_bytes())
        statistics = Statistics(*(int(stored[name]) for name in Statistics._fields))
    except Exception as error:  # Unpickling a damaged file can raise almost anything.
        raise DataError(
            f"{path} must be a pickled dictionary of {', '.join(Statistics._fields)} ({error!r})."
        ) from error
    if min(statistics) < 1:
        raise DataError(f"Every count in {path} must be positive, but it holds {statistics}.")
    return statistics


class BatchReader:
    """Reads one split in file order. The last batch of a pass may be short."""

    def __init__(self, directory: Path, batch_size: int) -> None:
        self._directory = directory
        dataset = tf.data.TFRecordDataset(_record_files(directory))
        dataset = dataset.batch(batch_size).map(_parse_batch).prefetch(1)
        self._iterator = tf.data.make_initializable_iterator(dataset)
        self.next_batch = self._iterator.get_next()

    def batches(self, session: "tf.Session") -> Iterator[Rows]:
        """Yield one pass over the split, from its start."""
        return self.results(session, lambda: session.run(self.next_batch))

    def results(self, session: "tf.Session", run: Callable[[], T]) -> Iterator[T]:
        """Yield what `run` returns, which must read `next_batch`, for one pass from the start."""
        session.run(self._iterator.initializer)
        while True:
            try:
                result = run()
            except tf.errors.OutOfRangeError:
                return
            except (tf.errors.DataLossError, tf.errors.InvalidArgumentError) as error:
                raise DataError(
                    f"{self._directory} does not hold uncompressed lookalike records: "
                    f"{error.message.strip().splitlines()[0]}"
                ) from error
            yield result


def _record_files(directory: Path) -> List[str]:
    paths = sorted(str(path) for path in directory.glob("part*") if path.stat().st_size)
    if not paths:
        raise DataError(f"{directory} has no records: expected files whose names start with part.")
    return paths


def _parse_batch(serialized: tf.Tensor) -> Rows:
    scalar = tf.io.FixedLenFeature([], tf.int64)
    sequence = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)
    features = {
        "aid": scalar,
        "keyword": scalar,
        "label": scalar,
        "keyword_list_padded": sequence,
        "sl": scalar,
    }
    parsed = tf.io.parse_example(serialized, features)
    return Rows(
        users=parsed["aid"],
        candidates=parsed["keyword"],
        labels=parsed["label"],
        histories=parsed["keyword_list_padded"],
        lengths=parsed["sl"],
    )
