"""Chooses among the cases of a parametrised test, and orders the tests."""

import zlib


def covering(cases):
    """Few of one test's cases, among which each value of each parameter occurs."""
    values = {case: {(name, id(v)) for name, v in case.callspec.params.items()} for case in cases}
    missing, chosen = set().union(*values.values()), []
    while missing:
        chosen.append(max(cases, key=lambda case: len(values[case] & missing)))
        missing -= values[chosen[-1]]
    return chosen


def repeats(items, extent):
    """The tests that `--cases=extent` leaves out."""
    if extent == "all":
        return set()
    left_out = {item for item in items if item.get_closest_marker("exhaustive")}
    by_function = {}
    for item in items:
        if item not in left_out:
            by_function.setdefault(item.function, []).append(item)
    for function, cases in by_function.items():
        if extent == "one":  # Not always the first, so that `jit` and each method get their turn.
            left_out |= set(cases) - {cases[zlib.crc32(function.__name__.encode()) % len(cases)]}
        elif cases[0].get_closest_marker("sampled"):
            left_out |= set(cases) - set(covering(cases))
    return left_out


def calls(item, *names):
    return not set(names).isdisjoint(item.function.__code__.co_names)
