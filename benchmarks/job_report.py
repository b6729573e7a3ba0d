"""Measures the time, the memory and the solver's runs of each job, as a table and a plot."""

import ctypes
import functools
import gc
import pathlib
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

from contenders import BUFFER, PURE
from footprint import MIB, forget_peak, in_new_process, peak_bytes
from jobs import BY_HAND, JOBS
from timing import Case, best_times, number, print_table

COLOURS = {"jaxcb": "#0072b2", BUFFER: "#999999", PURE: "#cccccc", BY_HAND: "#666666"}


def _unchanged(function: Any) -> Any:
    return function


def _count_runs(job: Callable[..., Any], contender: str) -> int:
    """Through a file, which worker processes can append to."""
    with tempfile.NamedTemporaryFile() as tally:
        path = tally.name

        def counted(function: Any) -> Any:
            @functools.wraps(function, updated=())
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                with open(path, "ab", buffering=0) as file:
                    file.write(b".")
                return function(*args, **kwargs)

            return wrapper

        jax.block_until_ready(job(contender, counted)())
        return pathlib.Path(path).stat().st_size


def _peak_growth(title: str, contender: str) -> float:
    # Another instance of the job first loads and compiles whatever is done only once, such as a
    # Numba kernel that one contender compiles with the program and another at its first call.
    jax.block_until_ready(JOBS[title][0](contender, _unchanged)())
    jax.clear_caches()
    program = JOBS[title][0](contender, _unchanged)
    program.func.lower(*program.args).compile()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = forget_peak()
    jax.block_until_ready(program())
    return (peak_bytes() - before) / MIB


def report(rounds: int, plot: str | None) -> None:
    rows, all_times = [], {}
    for title, (job, peers) in JOBS.items():
        runs = {name: job(name, _unchanged) for name in ("jaxcb", *peers)}
        case = Case(title, runs, np.asarray(runs[peers[0]]()), unit="ms")
        times = all_times[title] = best_times(case, min(rounds, 7))
        for name, time in times.items():
            memory = in_new_process(_peak_growth, title, name)
            figures = [number(time), f"{time / times['jaxcb']:.2f}×", f"{memory:.0f}"]
            rows.append([title * (name == "jaxcb"), name, *figures, f"{_count_runs(job, name):,}"])
    print_table(
        ["Job", "Through", "Time, ms", "Over jaxcb's", "Peak memory, MiB", "Solver runs"], rows
    )
    if plot:
        _draw(all_times, plot)


def _draw(all_times: dict[str, dict[str, float]], path: str) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxcb", "font.size": 9})
    heights = [len(times) for times in all_times.values()]
    figure, rows = plt.subplots(
        len(heights), figsize=(7, 3.9), height_ratios=heights, layout="constrained"
    )
    for axes, (title, times) in zip(rows, all_times.items(), strict=True):
        bars = axes.barh([*times], [*times.values()], 0.8, color=[COLOURS[name] for name in times])
        axes.bar_label(bars, [f"{number(time)} ms" for time in times.values()], padding=3)
        axes.set_title(title, loc="left", fontsize=9, fontweight="bold", pad=2)
        axes.set(xticks=[], xlim=(0, 1.15 * max(times.values())), frame_on=False)
        axes.tick_params(length=0)
        axes.invert_yaxis()
    figure.savefig(path, metadata={"Date": None, "Creator": None, "Type": None, "Format": None})
