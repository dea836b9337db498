"""Check TensorFlow, MPI, Horovod and the devices, and print the cure for what is wrong.

The last check runs real collectives between two ranks on this machine.
The exit status is 1 if any check fails.
"""

import argparse
import textwrap

from din_parallel.errors import EXIT_FAILED
from din_parallel.launch import options

_VERDICTS = {True: "ok", False: "FAILED", None: "skipped"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=options.seconds,
        default=120,
        metavar="SECONDS",
        help="how long one check may take (default: %(default)s)",
    )


def execute(arguments: argparse.Namespace) -> int:
    from din_parallel.install import checkup

    status = 0
    for finding in checkup.examine(arguments.timeout):
        label = f"{_VERDICTS[finding.passed]:8}{finding.part:12}"
        print(label + textwrap.indent(finding.detail, " " * len(label)).lstrip(), flush=True)
        if not finding.passed:
            status = EXIT_FAILED
    return status
