"""Benchmark results as files, a web page and terminal text."""

from din_parallel.bench.reports.documents import write_reports
from din_parallel.bench.reports.results_file import FORMAT, VERSION, read, write_results
from din_parallel.bench.reports.text import compare, summary

__all__ = ["FORMAT", "VERSION", "compare", "read", "summary", "write_reports", "write_results"]
