"""Train an unmodified script on N ranks, with the result of one.

  din-parallel run -np 2 train.py --data_dir DIR
  horovodrun -np 2 din-parallel run train.py --data_dir DIR

The script runs once, on rank 0, and gets everything after its name untouched.
The exit status is the script's, or 3 if a training step was refused.
"""

import argparse
from typing import List, Optional

from din_parallel.errors import UsageError
from din_parallel.launch import hosts
from din_parallel.launch.job import Job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] SCRIPT [ARGS...]"
    parser.add_argument(
        "-np",
        "--num-proc",
        dest="ranks",
        type=_positive,
        metavar="N",
        help="start N ranks (default: every slot of the hosts, or else join the outer launcher)",
    )
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-H", "--hosts", help="hosts and their slots, as a:2,b:2")
    where.add_argument("--hostfile", metavar="FILE", help="one `host slots=2` or `host:2` a line")
    parser.add_argument(
        "--unsplittable",
        choices=["refuse", "single"],
        help="stop at a training step that cannot be split (default), or run it on rank 0",
    )
    parser.add_argument("--report", metavar="FILE", help="write the closing summary as JSON")
    parser.add_argument(
        "--plain",
        action="store_true",
        help="the baseline: one untuned process, with only the TF1 names added",
    )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS...]",
        help="a Python file and its own arguments",
    )


def execute(arguments: argparse.Namespace) -> int:
    from din_parallel.launch import launcher

    words = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not words:
        raise UsageError("name the script to run: din-parallel run -np 2 SCRIPT [ARGS...]")
    job = Job(words[0], words[1:], arguments.unsplittable or "refuse", arguments.report)
    placement = _placement(arguments)
    if not arguments.plain:
        return launcher.run(job, placement)
    if placement or arguments.report or arguments.unsplittable:
        raise UsageError(
            "--plain runs one process and splits nothing, so it takes no other option."
        )
    return launcher.run_plain(job)


def _placement(arguments: argparse.Namespace) -> Optional[List[hosts.Host]]:
    if arguments.hosts is not None:
        return hosts.place(hosts.parse_list(arguments.hosts), arguments.ranks)
    if arguments.hostfile is not None:
        return hosts.place(hosts.read_file(arguments.hostfile), arguments.ranks)
    return [hosts.Host("localhost", arguments.ranks)] if arguments.ranks else None


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of ranks, 1 or more")
    return int(text)
