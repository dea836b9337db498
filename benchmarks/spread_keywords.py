"""Copies the first of DIN's records, with each keyword multiplied by a number.

spread_keywords.py SOURCE TARGET STRIDE KEYWORDS
"""

import sys
from pathlib import Path

import tensorflow as tf

sys.path.append(str(Path(__file__).resolve().parents[1] / "legacy" / "din"))

import records

_ROWS = 32_768


def main() -> None:
    source, target, stride, keywords = Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:])
    splits = []
    with tf.Session() as session:
        for name in ("train", "test"):
            rows = next(records.BatchReader(source / name, _ROWS).batches(session))
            splits.append(
                rows._replace(
                    candidates=rows.candidates * stride, histories=rows.histories * stride
                )
            )
    train, test = splits
    records.write_dataset(target, train, test, records.read_statistics(source).user_count, keywords)


if __name__ == "__main__":
    main()
