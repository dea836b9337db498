"""Benchmark results as files, a web page and terminal text.

Only the standard library is used: a plotting package would move NumPy in a TF1 environment.
"""

from din_parallel.bench.reports.comparison import compare
from din_parallel.bench.reports.reading import FORMAT, VERSION, read
from din_parallel.bench.reports.terminal import summary
from din_parallel.bench.reports.writing import write

__all__ = ["FORMAT", "VERSION", "compare", "read", "summary", "write"]
