"""Train an unmodified script on N ranks, with the result of one.

  din-parallel run -np 2 train.py --data_dir DIR
  horovodrun -np 2 din-parallel run train.py --data_dir DIR

The script runs once, on rank 0, and gets everything after its name untouched.
The exit status is the script's, or 3 if a training step was refused.
"""

import argparse

from din_parallel.commands import options
from din_parallel.errors import UsageError
from din_parallel.launch.job import Job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_placement(parser)
    parser.add_argument(
        "--unsplittable",
        choices=["refuse", "single"],
        help="stop at a training step that cannot be split (default), or run it on rank 0",
    )
    options.add_report(parser)
    parser.add_argument(
        "--plain",
        action="store_true",
        help="the baseline: one untuned process, with only the TF1 names added",
    )
    options.add_script(parser)


def execute(arguments: argparse.Namespace) -> int:
    from din_parallel.launch import launcher

    script, words = options.script(arguments, "run -np 2")
    job = Job(script, words, arguments.unsplittable or "refuse", arguments.report)
    placement = options.placement(arguments)
    if not arguments.plain:
        return launcher.run(job, placement)
    if placement or arguments.report or arguments.unsplittable:
        raise UsageError(
            "--plain runs one process and splits nothing, so it takes no other option."
        )
    return launcher.run_plain(job)
