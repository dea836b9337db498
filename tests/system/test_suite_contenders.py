"""The benchmark suite's contenders train alike."""

import sys
from pathlib import Path

from din_data import write_synthetic

from din_parallel.bench.timing import Settings, time_run

sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))

import line_ups


def test_the_limit_and_replicas_keep_the_global_batch(tmp_path):
    data = write_synthetic(tmp_path / "data", train_rows=64, test_rows=8)
    din = line_ups.Training(line_ups.DIN, [f"--data_dir={data}"], batch=8, ranks=2)

    for contender in (din.limit(warm_up=1), din.ours()[1]):
        timing = time_run(contender, Settings(4, 1, 1, 120), tmp_path / contender.kind, abs)

        assert [step.rows for step in timing.steps] == [8, 8, 8]
