"""The click model of `table.py`, with five million rows of 64."""

import functools

import table
import zoo_loop

if __name__ == "__main__":
    zoo_loop.main(functools.partial(table.build, rows=5_000_000, width=64), batch_size=1024)
