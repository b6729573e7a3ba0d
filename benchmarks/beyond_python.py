"""Machine code that the handler calls by itself: Numba kernels, ufuncs and C functions."""

import ctypes
import functools
import os
import pathlib
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numba
import numpy as np
import scipy.special

import jaxcb

from contenders import PURE, in_fori_loop, peers_calling
from timing import Case

FFI = "a jax.ffi handler"


@numba.njit
def _negate(x: Any, out: Any) -> None:
    for index in range(x.size):
        out[index] = -x[index]


def _native_negation() -> Callable[[Any], Any]:
    pointer = numba.types.CPointer(numba.float32)

    @numba.cfunc(numba.void(pointer, pointer, numba.int64))
    def negate(x: Any, out: Any, size: int) -> None:
        for index in range(size):
            out[index] = -x[index]

    return jaxcb.native_callback(
        negate, dtypes=np.float32, arguments=lambda x, out: (x, out, x.size)
    )


def _ffi_negation() -> Callable[[Any], Any]:
    source = pathlib.Path(__file__).with_name("negate_handler.cc")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++17", "-O3", "-DNDEBUG", "-shared", "-fPIC", "-isystem"]
        command = [os.environ.get("CXX", "c++"), *flags, jax.ffi.include_dir(), source]
        subprocess.run([*command, "-o", library := f"{folder}/negate.so"], check=True)
        jax.ffi.register_ffi_target("negate", jax.ffi.pycapsule(ctypes.CDLL(library).Negate))
    return lambda x: jax.ffi.ffi_call("negate", x)(x)


def cases() -> Iterator[Case]:
    x = jnp.linspace(0.1, 1, 16)
    counts = {"jaxcb": 100_001, FFI: 100_001, "limit": 100_001, PURE: 101}
    for title, ours, function, twin in (
        ("Numba kernel", jaxcb.buffer_callback(_negate), _negate, jnp.negative),
        ("np.negative", jaxcb.buffer_callback(np.negative), np.negative, jnp.negative),
        ("C function", _native_negation(), _negate, jnp.negative),
    ):
        rival = {FFI: _ffi_negation()} if title == "C function" else {}
        steps = {"jaxcb": ours, **peers_calling(function, x.size), **rival, "limit": twin}
        runs = {name: in_fori_loop(f, x, counts.get(name, 10_001)) for name, f in steps.items()}
        yield Case(f"{title}, in fori_loop", runs, -x, count=10_001, counts=counts)

    # Every count of steps ends at the same fixed point.
    erf = scipy.special.erf
    steps = {"jaxcb": jaxcb.buffer_callback(erf), **peers_calling(erf, x.size)}
    steps["limit"] = jax.scipy.special.erf
    runs = {name: in_fori_loop(f, x, counts.get(name, 10_001)) for name, f in steps.items()}
    fixed_point = functools.reduce(lambda x, _: erf(x), range(200), np.asarray(x))
    yield Case("scipy.special.erf, in fori_loop", runs, fixed_point, count=10_001, counts=counts)

    steps = {"jaxcb": jaxcb.buffer_callback(_negate), **peers_calling(_negate, x.size)}
    steps["limit"] = jnp.negative
    runs = {
        name: functools.partial(jax.jit(jax.vmap(f)), jnp.tile(x, (counts.get(name, 10_001), 1)))
        for name, f in steps.items()
    }
    yield Case("Numba kernel, per element of vmap", runs, -x, count=10_001, counts=counts)
