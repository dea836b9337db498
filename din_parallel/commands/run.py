"""Train an unmodified script on N ranks, with the result of one.

  din-parallel run -np 2 train.py --data_dir DIR
  horovodrun -np 2 din-parallel run train.py --data_dir DIR

The script gets everything after its name untouched. In split mode it runs once, and its
batches are divided. With --mode replicate every rank runs it, on a shard of its tf.data
input, with the result of one process at N times the batch.
The exit status is the script's, or 3 if a training step was refused.
"""

import argparse
from typing import Any, Dict

from din_parallel.commands import options
from din_parallel.errors import UsageError
from din_parallel.launch.job import Job
from din_parallel.replicate.options import COMPRESSIONS, LR_SCALES, Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_placement(parser)
    parser.add_argument("--mode", choices=["split", "replicate"], help="default: split")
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
    replicate = parser.add_argument_group("replicate mode")
    replicate.add_argument(
        "--lr-scale",
        choices=list(LR_SCALES),
        help="scale the learning rate with the growth of the batch, or its root (default: none)",
    )
    replicate.add_argument(
        "--warmup-steps",
        type=options.count_of("steps", least=0),
        metavar="W",
        help="raise the learning rate linearly over the first W updates",
    )
    replicate.add_argument(
        "--compression", choices=COMPRESSIONS, help="how gradients travel (default: none)"
    )
    replicate.add_argument(
        "--accumulate",
        type=options.count_of("steps"),
        metavar="K",
        help="make one update of the gradients of K steps",
    )
    options.add_script(parser)


def execute(arguments: argparse.Namespace) -> int:
    from din_parallel.launch import launcher

    script, words = options.script(arguments, "run -np 2")
    wishes = {name: getattr(arguments, name, None) for name in Options._fields}
    given: Dict[str, Any] = {name: value for name, value in wishes.items() if value is not None}
    mode = getattr(arguments, "mode", None)
    job = Job(script, words, arguments.unsplittable or "refuse", arguments.report)
    placement = options.placement(arguments)
    if arguments.plain:
        if placement or arguments.report or arguments.unsplittable or mode or given:
            raise UsageError(
                "--plain runs one process and splits nothing, so it takes no other option."
            )
        return launcher.run_plain(job)
    if mode == "replicate":
        if arguments.unsplittable:
            raise UsageError("--unsplittable is for split mode.")
        return launcher.run(job._replace(mode=mode, options=Options(**given)), placement)
    for name in given:
        raise UsageError(
            f"--{name.replace('_', '-')} needs --mode replicate. Split mode keeps the script's "
            "own batch and its result."
        )
    return launcher.run(job, placement)
