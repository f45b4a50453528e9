"""With FAIL_SKIPS=1, as in CI, a skip is a failure unless expected_skips.txt lists it."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

import pytest


def is_expected(test, reason):
    lines = Path(__file__).with_name("expected_skips.txt").read_text().splitlines()
    rows = [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]
    return any(fnmatchcase(test, pattern) and reason == listed for pattern, listed in rows)


def judge(report):
    if report.skipped and os.environ.get("FAIL_SKIPS") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not is_expected(report.nodeid, reason):
            report.outcome = "failed"
            report.longrepr = f"skipped, and not listed in expected_skips.txt: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return judge((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return judge((yield))
