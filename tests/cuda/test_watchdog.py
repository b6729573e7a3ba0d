"""`make test-gpu` gets through a test that hangs."""

import subprocess
import sys

import pytest

TESTS = """
import ctypes, signal

def test_fails():
    assert "a wrong value" == ""

def test_hangs_with_the_gil():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.PyDLL(None).sleep(100)

def test_passes():
    pass
"""


@pytest.mark.parametrize("options", [[], ["-n", "1"]], ids=["alone", "xdist"])
def test_a_hang_is_ended_and_named_and_the_rest_runs(options, tmp_path, request):
    (tmp_path / "test_all.py").write_text(TESTS)
    command = [sys.executable, request.config.rootpath / "tests/watchdog.py", "1", "-q", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert done.returncode == 1
    verdict = "FAILED" if options else "HUNG OR CRASHED"
    assert f"{verdict} test_all.py::test_hangs_with_the_gil" in done.stdout
    for expected in ("FAILED test_all.py::test_fails", "a wrong value", "1 passed"):
        assert expected in done.stdout
    assert "in test_hangs_with_the_gil" in done.stderr
