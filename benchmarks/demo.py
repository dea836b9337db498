"""Trains DIN on one rank and on two, and compares the models and the times."""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np
from trainer import ONE_RANK, TWO_RANKS, train

STEPS = 200


def largest_difference(one: Path, other: Path) -> tuple[float, str]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    ours, theirs = (tf.train.load_checkpoint(str(path / "final")) for path in (one, other))
    return max(
        (float(np.abs(ours.get_tensor(name) - theirs.get_tensor(name)).max()), name)
        for name in ours.get_variable_to_shape_map()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True)
    data_dir = parser.parse_args().data_dir
    results = []
    with tempfile.TemporaryDirectory() as directory:
        models = [Path(directory, name) for name in ("one", "two")]
        for contender, model_dir in zip((ONE_RANK, TWO_RANKS), models):
            print(f"==> Training for {STEPS} steps: {contender.name}", flush=True)
            results.append(train(contender, data_dir, model_dir, STEPS))
        difference, variable = largest_difference(*models)
    one, two = results
    baseline = json.loads((data_dir / "baseline.json").read_text())["popularity_auc"]
    print(f"\n{'':22}{'test AUC':>10}{'ms a step':>11}")
    for contender, result in zip((ONE_RANK, TWO_RANKS), results):
        print(f"{contender.name:22}{result.auc:10.6f}{1000 * result.seconds_per_step:11.0f}")
    print(f"{'popularity baseline':22}{baseline:10.6f}")
    print(f"\nLargest weight difference: {difference:.1e} (in {variable})")
    print(f"Speed-up: {one.seconds_per_step / two.seconds_per_step:.2f}x")


if __name__ == "__main__":
    main()
