"""How a tensor differs from rank to rank, and so how the ranks' values make the job's."""

from __future__ import annotations

from typing import NamedTuple

# The forms. A maximum over rows and its like go by their ops: "Max", "Min", "All" and "Any".
SAME = "same"
# Differs, but holds no rows and has no value for the job, like a shape or a loop's counter.
LOCAL = "local"
# An integer whose sum over the ranks is the job's.
COUNT = "count"
# An estimate whose average, weighted by the ranks' rows, is the job's.
AVERAGE = "average"
ROWS = "rows"
EXTREMES = ("Max", "Min", "All", "Any")

# What an op's result is multiplied by to make it such an estimate.
TO_JOB = "all rows / own rows"
TO_SHARE = "own rows / all rows"
PER_RANK = "1 / ranks"

USE_SPLIT_MODE = "Split mode, the default of `din-parallel run`, has no such limit."


class Spread(NamedTuple):
    form: str = SAME
    # Whether it depends on what is in the rows, and not only on how many there are.
    of_data: bool = False
    # The power of the batch size that it grows with.
    degree: int = 0
    # The sums over rows in it that have not been divided by a count.
    sums: frozenset[str] = frozenset()
    # Whether it comes from a gradient that is still this rank's own.
    unreduced: bool = False
    # Whether it is of a single row that was taken out of the batch, as in `tf.map_fn`.
    one_row: bool = False


ALIKE = Spread()
DATA = Spread(ROWS, of_data=True)
