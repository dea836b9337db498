"""Say what ranks would gain, and how a script's training would be divided. It needs no cluster.

  din-parallel explain train.py --data_dir DIR

Prints an estimated gain, what is sharded, each collective with its source line and bytes, and what
stays on rank 0 and why. The script is stopped after six training steps. The exit status is 3 if one
would be refused. With --mode replicate it prints how the input is dealt, and what is exchanged.

Whatever the script writes or deletes is discarded, so your files stay as they are.
"""

import argparse

from din_parallel.config import AUTO
from din_parallel.launch import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_mode(parser)
    options.add_shard(parser)
    options.add_rowwise(parser)
    options.add_script(parser)


def execute(arguments: argparse.Namespace) -> int:
    from din_parallel.launch import launcher

    job = options.script(arguments, "explain")._replace(
        explains=True,
        mode=arguments.mode or "split",
        rowwise=options.rowwise(arguments),
        shard=arguments.shard or AUTO,
    )
    return launcher.run_alone(job.checked())
