"""Times the contenders of a case in turn, checks their results, and prints the tables."""

import collections
import gc
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

UNITS = {"µs": 1e6, "ms": 1e3}


@dataclass(frozen=True)
class Case:
    """Each run makes `count` calls, and returns what must equal `expected`, unless that is None.

    A run called "limit" is the same work with no callback.
    """

    title: str
    runs: Mapping[str, Callable[[], Any]]
    expected: Any
    count: int = 1
    unit: str = "µs"
    #: Smaller counts for contenders that would take too long.
    counts: Mapping[str, int] | None = None
    #: If set, the limit is the alternative's time divided by it.
    cores: int | None = None


def best_times(case: Case, rounds: int) -> dict[str, float]:
    """The best time per call. Taking turns spreads a busy moment over all the contenders."""
    for name, run in case.runs.items():
        found = _on_host(run())
        if case.expected is not None:
            expected = np.broadcast_to(case.expected, found.shape)
            np.testing.assert_allclose(found, expected, 1e-4, err_msg=name)
    best = dict.fromkeys(case.runs, np.inf)
    turns = collections.deque(case.runs.items())
    for _ in range(rounds):
        gc.collect()
        turns.rotate()  # The collection leaves the processor's caches cold for whoever is first.
        for name, run in turns:
            start = time.perf_counter()
            result = jax.block_until_ready(run())
            elapsed = time.perf_counter() - start
            del result
            best[name] = min(best[name], elapsed / (case.counts or {}).get(name, case.count))
    return {name: seconds * UNITS[case.unit] for name, seconds in best.items()}


def compare(cases: Iterable[Case], rounds: int) -> None:
    """Prints a row for each case. The speed-up is over the fastest other run but the limit."""
    rows = []
    for case in cases:
        times = best_times(case, rounds)
        rivals = [value for name, value in times.items() if name not in ("jaxcb", "limit")]
        if case.cores:
            times["limit"] = min(rivals) / case.cores
        row = {"Case": f"{case.title}, {case.unit}"} | {k: number(t) for k, t in times.items()}
        if rivals:
            row["Speed-up"] = f"{min(rivals) / times['jaxcb']:.2f}×"
        if "limit" in times:
            row["Over the limit"] = f"{times['jaxcb'] / times['limit']:.2f}×"
        rows.append(row)
    header = max(rows, key=len)
    print_table([*header], [[row.get(column, "") for column in header] for row in rows])


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """In Markdown, so that it can go into the manual as it is."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
    print(flush=True)


def _on_host(array: Any) -> Any:
    return array.get() if hasattr(array, "get") else np.asarray(array)
