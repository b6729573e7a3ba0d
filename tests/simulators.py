"""Functions that the workers of the standard process pool can import."""

import ctypes
import faulthandler
import os
import time

import numpy as np

import jaxcb


class Stubborn(Exception):
    """It pickles, but cannot be unpickled."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def affine(x, w, b, out):
    np.add(x * w, b, out=out)


def step(u, k):
    u *= k


def whereabouts(x):
    context = jaxcb.context()
    return np.array([os.getpid(), context.device_id, *context.index, *context.batch_shape], "i4")


def sine(x):
    return np.sin(x)


def sine_with_array(x):
    return np.sin(x), (np.cos(x), time.time_ns())


def sine_with_closure(x):
    return np.sin(x), lambda: np.cos(x)


def from_array(primals, cotangent, residual):
    return residual[0] * cotangent


def age_of_residual(primals, cotangent, residual):
    return np.float32((time.time_ns() - residual[1]) / 1e9)


def from_closure(primals, cotangent, residual):
    return residual() * cotangent


def misbehave(x, out, how):
    if x != 3:
        out[...] = x
    elif how == "raise":
        raise KeyError("three")
    elif how == "stubborn":
        raise Stubborn(1, 2)
    elif how == "segfault":
        ctypes.string_at(0)
    elif how == "keep":
        out[...] = x
        misbehave.kept = x


def partly(x, out):
    out[0] = x[0]


def look_up(index, table):
    time.sleep(0.06)
    return table[index]


def fragile(x):
    """-1 segfaults, -2 exits as Fortran's STOP does, and -3 waits until it is ended."""
    if x == -1:
        faulthandler.disable()
        ctypes.string_at(0)
    if x == -2:
        os._exit(0)
    if x == -3:
        faulthandler.dump_traceback_later(0.2, exit=True, file=open(os.devnull, "w"))  # noqa: SIM115
        time.sleep(100)
    return 2 * x


def times_residual(primals, cotangent, residual):
    return residual * cotangent


WORK = np.zeros(())


def sine_with_work_array(x):
    WORK[...] = np.cos(x)
    return np.sin(x), WORK
