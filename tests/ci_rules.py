"""A pytest plugin with the rules that hold when the variable CI is set.

Random cases are the same in each run. A skip fails, since a machine that lacks a tool or a right
would otherwise pass without testing. The exception is a reason that begins with "stack:", which
says that this TensorFlow cannot have the test.
"""

import os

import hypothesis
import pytest

IN_CI = bool(os.environ.get("CI"))

# The first example that imports TensorFlow would miss any deadline.
hypothesis.settings.register_profile("local", deadline=None)
hypothesis.settings.register_profile(
    "ci",
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("ci" if IN_CI else "local")


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    _fail_if_skipped((yield).get_result())


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_make_collect_report():
    _fail_if_skipped((yield).get_result())


def _fail_if_skipped(report):
    if IN_CI and report.skipped and not hasattr(report, "wasxfail"):
        path, line, reason = report.longrepr
        if not reason.startswith("Skipped: stack:"):
            report.outcome = "failed"
            report.longrepr = f'{path}:{line}: {reason}\nIn CI, only a "stack:" reason may skip.'
