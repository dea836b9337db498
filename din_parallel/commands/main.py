"""The `din-parallel` command."""

import argparse
import signal
from typing import Optional, Sequence

from din_parallel import __version__, processes
from din_parallel.commands import bench, deploy, doctor, explain, queue, run, setup, verify
from din_parallel.errors import ToolkitError
from din_parallel.launch import options


def main(argv: Optional[Sequence[str]] = None) -> int:
    parser = argparse.ArgumentParser(
        prog="din-parallel",
        description="Train an unmodified TensorFlow 1 script on N devices, with the result of one.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"din-parallel {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (run, verify, explain, bench, queue, deploy, setup, doctor):
        subparser = options.add_command(commands, command.__name__.rpartition(".")[2], command)
        command.add_arguments(subparser)
        subparser.set_defaults(execute=command.execute)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.execute(arguments))
    except ToolkitError as error:
        return error.report()
    except (KeyboardInterrupt, BrokenPipeError) as error:
        # Those of the user's script must end it as they do under Python.
        if arguments.execute in (run.execute, verify.execute, explain.execute):
            raise
        # Without a traceback, and so that a shell's loop stops too.
        processes.die_of(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGPIPE)
