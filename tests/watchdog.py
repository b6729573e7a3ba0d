"""Runs pytest so that a test that hangs or crashes is ended and named, and the others still run.

    python tests/watchdog.py SECONDS [arguments of pytest]

A wait inside a driver may hold the GIL and ignore signals, so the whole process is ended, and
another goes on with the remaining tests. This file is also the plug-in in those processes.
"""

import faulthandler
import json
import os
import pathlib
import subprocess
import sys
import tempfile

import pytest

#: Taken before pytest captures it.
_STDERR = os.dup(2)


def _note(event, test="", details=""):
    """Under xdist, the main process hears of each test, and itself replaces a lost worker."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        with open(os.environ["WATCHDOG_JOURNAL"], "a") as journal:
            print(json.dumps([event, test, details]), file=journal)


def _read(journal, event):
    entries = map(json.loads, pathlib.Path(journal).read_text().splitlines())
    return {test: details for kind, test, details in entries if kind == event}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        started = _read(os.environ["WATCHDOG_JOURNAL"], "started")
        items[:] = [item for item in items if item.nodeid not in started]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    faulthandler.dump_traceback_later(float(os.environ["WATCHDOG_LIMIT"]), exit=True, file=_STDERR)


# After a failure, pytest cancels the alarm.
@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown():
    pytest_runtest_setup()


def pytest_runtest_logstart(nodeid):
    _note("started", nodeid)


def pytest_runtest_logreport(report):
    if report.failed:
        _note("failed", report.nodeid, report.longreprtext)


def pytest_runtest_logfinish(nodeid):
    faulthandler.cancel_dump_traceback_later()
    _note("finished", nodeid)


def pytest_sessionfinish():
    _note("done")


def main(limit, *arguments):
    # Only this folder goes on the path, since the source tree has no compiled core.
    code = f"import sys; sys.path.append({os.path.dirname(__file__)!r}); import pytest; "
    command = [sys.executable, "-P", "-c", code + "sys.exit(pytest.main())", "-p", "watchdog"]
    with tempfile.NamedTemporaryFile() as file:
        journal, lost, unreported = file.name, [], {}
        environment = os.environ | {"WATCHDOG_JOURNAL": journal, "WATCHDOG_LIMIT": limit}
        environment.pop("PYTEST_XDIST_WORKER", None)
        while True:
            status = subprocess.run([*command, *arguments], env=environment).returncode
            unfinished = _read(journal, "started").keys() - _read(journal, "finished").keys()
            if _read(journal, "done") or len(unfinished) == len(lost):
                break
            lost, unreported = sorted(unfinished), _read(journal, "failed")
    for test, details in unreported.items():
        print(f"{details}\nFAILED {test}")
    for test in lost:
        print(f"HUNG OR CRASHED {test}")
    return 1 if lost else status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
