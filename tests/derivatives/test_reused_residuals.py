"""A residual with a part that a later call changes."""

import concurrent.futures
import ctypes
import dataclasses
import hashlib
import logging
import random as python_random
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg

import jaxcb
from jaxcb import buffer_callback

from solvers import Tape
from support import assert_close, run, xp

X = jnp.linspace(0.1, 1, 20)


def gradient_runs_and_warnings(keep, read, **options):
    """`keep` makes a residual of a slope, and `read` gets the slope back."""
    f, runs = buffer_callback(lambda x: np.sin(x), **{"arrays": "numpy"} | options), []
    f.def_fwd(lambda x: (runs.append(1), (np.sin(x), keep(np.cos(x))))[1])
    f.def_vjp(lambda primals, cotangent, residual: read(residual) * cotangent)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_close(run(jax.vmap(jax.grad(f)), X), jnp.cos(X))
    return len(runs) / (2 * X.size), [str(warning.message) for warning in caught]


def in_array(wrap, unwrap, size=2):
    work = np.zeros(size)
    return lambda slope: (work.__setitem__(-2, slope), wrap(work))[1], lambda r: unwrap(r)[-2]


def in_attribute():
    solver = Tape(None)
    return lambda slope: (setattr(solver, "slope", float(slope)), solver)[1], lambda r: r.slope


def in_history():
    history = []
    return lambda slope: (history.append(float(slope)), Tape(history))[1], lambda r: r.slope[-1]


def in_compiled_object():
    generator = python_random.Random()

    def keep(slope):
        generator.setstate((3, (int(slope * 2**30),) * 624 + (0,), None))
        return generator, None

    return keep, lambda residual: residual[0].getstate()[1][0] / 2**30


def in_ctypes():
    work = (ctypes.c_double * 1)()
    return lambda slope: (work.__setitem__(0, slope), work)[1], lambda residual: residual[0]


REUSES = {
    "array": lambda: in_array(lambda w: w, lambda r: r),
    "one entry of many": lambda: in_array(lambda w: w, lambda r: r, 100_003),
    "view": lambda: in_array(lambda w: w[:], lambda r: r),
    "nested": lambda: in_array(lambda w: {"a": [(Tape(w), 3)]}, lambda r: r["a"][0][0].slope),
    "closure": lambda: in_array(lambda w: lambda: w, lambda r: r()),
    "method": lambda: in_array(lambda w: w.copy, lambda r: r()),
    "attribute": in_attribute,
    "history": in_history,
    "compiled": in_compiled_object,
    "ctypes": in_ctypes,
}


@pytest.mark.parametrize("reuse", REUSES)
def test_the_derivative_is_right_and_one_warning_names_the_cost(reuse):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for options in ({}, {"executor": pool}):
            runs, (message,) = gradient_runs_and_warnings(*REUSES[reuse](), **options)
            assert runs <= 2
            assert "doubles its cost" in message


@pytest.mark.filterwarnings("ignore:.*later calls reuse")
def test_a_work_array_of_the_platforms_library():
    f, work = buffer_callback(lambda x: np.sin(x)), {}
    f.def_fwd(lambda x: (np.sin(x), np.cos(x, out=work.setdefault(0, xp().empty_like(x)))[...]))
    f.def_vjp(lambda primals, cotangent, residual: residual * cotangent)
    x = X.reshape(4, 5)
    assert_close(jax.vmap(jax.jacrev(f))(x), jax.vmap(jax.jacrev(jnp.sin))(x))


@dataclasses.dataclass(frozen=True)
class Settings:
    tolerance: float


def test_what_does_not_change_costs_no_second_run():
    log, arena, rows = [], np.zeros((2 * X.size, 2)), iter(range(2 * X.size))
    factors = scipy.sparse.linalg.splu(scipy.sparse.eye_array(2, format="csc"))
    compiled = jaxcb.memoize(lambda: (hashlib.md5(), np.eye(2)))
    constants = [None, ("a", 1), np.cos, Settings(0.1), np.eye(2), Tape(np.eye(2)), factors]
    constants += [threading.Lock(), logging.getLogger(), compiled()[0], log]

    def keep(slope):
        log.append("solved")
        row = arena[next(rows)]
        row[0] = slope
        return row, hashlib.md5(), Tape(0), *constants

    def read(residual):
        residual[2].slope += 1
        return residual[0][0]

    assert gradient_runs_and_warnings(keep, read) == (1, [])
