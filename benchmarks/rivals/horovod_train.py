"""Train DIN as a hand-written Horovod port. Start it with horovodrun."""

from __future__ import annotations

import argparse
import logging
import os
import sys

import rival_setup

from din_parallel.compat import tf1_names
from din_parallel.runtime.tuning import Tuning


def main() -> None:
    flags = rival_setup.common_flags(__doc__).parse_args()
    if flags.tuned:
        os.environ.setdefault("HOROVOD_CYCLE_TIME", "0.1")
    tf1_names.install()
    rival_setup.find_legacy_modules()
    with rival_setup.tuned(flags.tuned, _local("RANK", 0), _local("SIZE", 1)) as tuning:
        _train(flags, tuning)


def _local(what: str, alone: int) -> int:
    """Horovod would tell, but only after it has started the thread that is to be pinned."""
    names = f"OMPI_COMM_WORLD_LOCAL_{what}", f"HOROVOD_LOCAL_{what}"
    return next((int(os.environ[name]) for name in names if name in os.environ), alone)


def _train(flags: argparse.Namespace, tuning: Tuning | None) -> None:
    # Imported late, since the tuning must come before TensorFlow's threads.
    import horovod_loop
    from records import DataError

    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    try:
        horovod_loop.train(flags, tuning)
    except DataError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
