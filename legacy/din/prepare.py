"""Turn the Complete Journey grocery purchases into records for train.py.

python prepare.py --out_dir DIR
"""

import json
import sys
from pathlib import Path
from typing import List

import numpy as np
from absl import app, flags
from complete_journey import load_purchases
from metrics import auc
from records import DataError, write_dataset
from sampling import sample_rows

BASELINE_FILE = "baseline.json"
BASELINE_FORMAT_VERSION = 1
# The purchases cover 2017, so the last two months are the test period.
CUT = np.datetime64("2017-11-01", "ns")

FLAGS = flags.FLAGS
flags.DEFINE_string("out_dir", None, "Directory to write the records to.")
flags.DEFINE_enum("keywords", "category", ["category", "product"], "What a keyword stands for.")
flags.DEFINE_integer("history", 30, "Most keywords in a history.", lower_bound=1)
flags.DEFINE_integer("train_rows", 102400, "Training rows, half of them positive.", lower_bound=2)
flags.DEFINE_integer("test_rows", 20480, "Test rows, half of them positive.", lower_bound=2)
flags.DEFINE_integer("seed", 0, "Seed of the sampling.", lower_bound=0, upper_bound=2**32 - 1)


def prepare(out_dir: Path) -> None:
    samples = sample_rows(
        load_purchases(FLAGS.keywords),
        cut=int(CUT.astype(np.int64)),
        history=FLAGS.history,
        train_rows=FLAGS.train_rows,
        test_rows=FLAGS.test_rows,
        seed=FLAGS.seed,
    )
    user_count, item_count = len(samples.user_ids), len(samples.keyword_ids)
    write_dataset(out_dir, samples.train, samples.test, user_count, item_count)

    popularity_auc = auc(samples.test.labels, samples.popularity[samples.test.candidates])
    settings = ("keywords", "history", "train_rows", "test_rows", "seed")
    baseline = {
        "format_version": BASELINE_FORMAT_VERSION,
        "popularity_auc": popularity_auc,
        **{name: FLAGS[name].value for name in settings},
    }
    (out_dir / BASELINE_FILE).write_text(json.dumps(baseline, indent=2) + "\n")
    print(
        f"wrote {FLAGS.train_rows} training and {FLAGS.test_rows} test rows "
        f"({user_count} users, {item_count} keywords) to {out_dir}"
    )
    print(f"popularity baseline AUC {popularity_auc:.6f}")


def main(argv: List[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    try:
        prepare(Path(FLAGS.out_dir))
    except (DataError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    flags.mark_flag_as_required("out_dir")
    app.run(main)
