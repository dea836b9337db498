"""Small synthetic records for legacy/din/train.py, and what a run of it leaves.

Importing this puts legacy/din on the path.
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import launching
import numpy as np

DIN_DIRECTORY = Path(__file__).resolve().parents[1] / "legacy" / "din"
TRAIN = DIN_DIRECTORY / "train.py"
sys.path.append(str(DIN_DIRECTORY))


class Trained(NamedTuple):
    outcome: launching.Outcome
    model_dir: object

    def printed(self, pattern):
        return np.array(re.findall(pattern, self.outcome.stdout), float)

    def variables(self):
        import tensorflow as tf

        reader = tf.train.load_checkpoint(str(self.model_dir / "final"))
        return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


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
