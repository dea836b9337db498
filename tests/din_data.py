"""Small synthetic records for legacy/din/train.py. Importing this puts legacy/din on the path."""

import sys
from pathlib import Path

import numpy as np

DIN_DIRECTORY = Path(__file__).resolve().parents[1] / "legacy" / "din"
sys.path.append(str(DIN_DIRECTORY))


def write_synthetic(directory, train_rows, test_rows, history=8, items=23, users=17, seed=0):
    """Write a data directory whose labels can be learned, and return its path.

    A user mostly buys keywords of their own parity, and a candidate is likelier to be positive
    when it has that parity or a low id. History lengths run from 1 to `history`.
    """
    import records  # Imports TensorFlow, which collecting the tests need not wait for.

    random = np.random.RandomState(seed)

    def draw(count):
        user = random.randint(users, size=count)
        candidates = random.randint(items, size=count)
        lengths = random.randint(1, history + 1, size=count)
        liked = (2 * random.randint(items, size=(count, history)) + user[:, None] % 2) % (
            items - items % 2
        )
        noise = random.randint(items, size=(count, history))
        histories = np.where(random.rand(count, history) < 0.8, liked, noise)
        histories[np.arange(history) >= lengths[:, None]] = 0
        chance = 0.05 + 0.3 * (candidates % 2 == user % 2) + 0.6 * (candidates < items / 2)
        labels = (random.rand(count) < chance).astype(np.int64)
        return records.Rows(user, candidates, labels, histories, lengths)

    records.write_dataset(Path(directory), draw(train_rows), draw(test_rows), users, items)
    return Path(directory)
