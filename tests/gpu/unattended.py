"""A pytest plugin for a run that may be stopped at any moment, and must still say what it saw."""

import faulthandler
import os
import signal

import pytest

log = None


def pytest_configure():
    global log
    log = os.fdopen(os.dup(2), "w", buffering=1)  # pytest redirects the original during a test.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    faulthandler.register(signal.SIGTERM, log, chain=True)  # This works inside a hung C call too.


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", file=log)
