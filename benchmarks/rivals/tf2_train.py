"""Train DIN as a native TensorFlow 2 program, on one device or under a strategy."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys

import rival_setup
import tf2_workers

from din_parallel.errors import ToolkitError
from din_parallel.runtime.tuning import Tuning


def main() -> int:
    parser = rival_setup.common_flags(__doc__)
    parser.add_argument("--loop", choices=["keras", "custom"], default="custom")
    parser.add_argument("--strategy", choices=["one", "mirrored", "multiworker"], default="one")
    parser.add_argument(
        "--devices", type=rival_setup.positive, help="by default all GPUs, or else 2 on the CPU"
    )
    flags = parser.parse_args()
    if flags.strategy == "one" and (flags.devices or 1) > 1:
        parser.error("--strategy one takes one device")

    place = 0, 1
    if flags.strategy == "multiworker":
        if not os.environ.get("TF_CONFIG"):
            return tf2_workers.launch(flags.devices)
        place = tf2_workers.place_on_host()
    if importlib.util.find_spec("tf_keras"):
        # Keras 2 on every stack: Keras 3 has dropped the SGD that this port uses.
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
    rival_setup.find_legacy_modules()
    with rival_setup.tuned(flags.tuned, *place) as tuning:
        _train(flags, tuning)
    return 0


def _train(flags: argparse.Namespace, tuning: Tuning | None) -> None:
    # Imported late, since the tuning must come before TensorFlow's threads.
    import tf2_loops
    import tf2_strategies
    from records import DataError

    if tuning:
        tf2_strategies.size_pools(tuning)
    try:
        tf2_loops.train(flags, tf2_strategies.make(flags.strategy, flags.devices))
    except DataError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ToolkitError as error:
        sys.exit(f"error: {error}")
