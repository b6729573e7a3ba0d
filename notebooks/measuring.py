"""The time and peak memory of a call, for the notebooks."""

import ctypes
import gc
import math
import pathlib
import re
import time

import jax


def _peak_mib():
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


def _added_peak_mib(run):
    """NaN except on Linux with glibc, where a process can reset its peak."""
    time.sleep(0.05)  # XLA frees the last run's buffers only after its result is ready.
    gc.collect()
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        pathlib.Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return math.nan
    before = _peak_mib()
    run()
    return _peak_mib() - before


def measure(function, *args, repeats=3):
    """Returns the result of the jitted function, its best time in seconds, and its peak in MiB."""
    program = jax.jit(function)

    def run():
        return jax.block_until_ready(program(*args))

    run()  # The first call compiles.
    peak, times = _added_peak_mib(run), []
    for _ in range(repeats):
        result = None
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    return result, min(times), peak
