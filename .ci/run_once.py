"""A pytest plugin that leaves out the tests that have passed in an earlier run.

Their names are kept in the file that $PASSED_TESTS names.
"""

import os
from pathlib import Path

PASSED = Path(os.environ["PASSED_TESTS"])


def pytest_collection_modifyitems(config, items):
    passed = set(PASSED.read_text().split("\n")) if PASSED.exists() else set()
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
    items[:] = [item for item in items if item.nodeid not in passed]


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        with PASSED.open("a") as file:
            print(report.nodeid, file=file)
