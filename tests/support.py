"""Helpers that the tests share."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcb

Type = jax.ShapeDtypeStruct

#: JAX's error for a failed call is the second one once `jit` has taken its fast path.
JAX_ERRORS = (jax.errors.JaxRuntimeError, ValueError)
VMAP_METHODS = ["sequential", "parallel", "expand_dims", "broadcast_all"]

eager_and_jit = pytest.mark.parametrize("mode", [lambda f: f, jax.jit], ids=["eager", "jit"])

_PREAMBLE = """
import gc, os, sys, threading, time
import jax, jax.numpy as jnp, numpy as np
import jaxcb
"""


def xp():
    """The array module of the running call. Most NumPy functions take CuPy's arrays as well."""
    return jaxcb.context().xp


def to_host(array):
    return array.get() if hasattr(array, "get") else np.array(array)


def address(array):
    return array.data.ptr if hasattr(array.data, "ptr") else array.ctypes.data


def random(shape=(), dtype=np.float32, seed=0):
    real, imaginary = np.random.default_rng(seed).uniform(0.5, 1.5, (2, *np.empty(shape).shape))
    return jnp.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real, dtype)


def assert_close(found, expected, rtol=2e-5, atol=0):
    """Compares structure, shapes, dtypes and values.

    Each entry has to be right in itself, up to the rounding of the largest, which can cancel in it.
    """
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if b.dtype != jax.dtypes.float0:
            epsilon = float(jnp.finfo(b.dtype).eps) if jnp.issubdtype(b.dtype, jnp.inexact) else 0
            largest = np.abs(b).max(initial=0, where=np.isfinite(b))
            np.testing.assert_allclose(a, b, rtol, atol + min(rtol, 8 * epsilon) * float(largest))


@contextlib.contextmanager
def raises_in_call(kind, match):
    """Expects a running callback to fail. Wait for its result inside the block."""
    with pytest.raises(kind, match=match) as caught, jaxcb.original_errors():
        yield caught


def run(function, *args, **kwargs):
    return jax.block_until_ready(function(*args, **kwargs))


def start_script(code, *, preamble=_PREAMBLE, stdin=False, **environment):
    """Starts a fresh interpreter, outside the checkout."""
    return subprocess.Popen(
        [sys.executable, "-c", preamble + textwrap.dedent(code)],
        cwd=tempfile.gettempdir(),
        env=os.environ | environment,
        stdin=subprocess.PIPE if stdin else None,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, timeout=120):
    """Returns the output of a process that ends cleanly and in time."""
    try:
        output, errors = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.kill()
        pytest.fail(f"The script hung.\n{''.join(process.communicate())}")
    assert process.returncode == 0, output + errors
    return output


def run_script(code, **options):
    return finish(start_script(code, **options))


def run_forked(code, **settings):
    """A quicker `run_script`, for code that needs no real start or exit of the interpreter."""
    with tempfile.NamedTemporaryFile("r") as output, tempfile.NamedTemporaryFile("r") as errors:
        prelude = f"""
            import os, jax
            for descriptor, name in enumerate({(output.name, errors.name)!r}, 1):
                os.dup2(os.open(name, os.O_WRONLY), descriptor)
            for setting in {settings!r}.items():
                jax.config.update(*setting)
        """
        script = textwrap.dedent(prelude) + _PREAMBLE + textwrap.dedent(code)
        process = quick_processes().Process(target=exec, args=(script, {"__name__": "script"}))
        process.start()
        process.join(120)
        status = process.exitcode
        process.kill()
        assert status == 0, f"The script ended with {status}.\n{output.read()}{errors.read()}"
        return output.read()


def quick_processes():
    """A `multiprocessing` context whose workers need not import JAX, which takes a second."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jax", "jaxcb", "distributed", "pebble"])
    return context


@contextlib.contextmanager
def dask_executor(workers):
    dask, distributed = map(pytest.importorskip, ("dask", "distributed"))
    settings = {
        "distributed.scheduler.allowed-failures": 0,
        "distributed.worker.multiprocessing-method": quick_processes().get_start_method(),
    }
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        dask.config.set(settings),
        distributed.LocalCluster(n_workers=workers, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client.get_executor()


def hlo(function, *args):
    return jax.jit(function).lower(*args).compile().as_text()


def compile_library(source, target, *flags):
    compiler = os.environ.get("CXX", "c++")
    command = [compiler, "-std=c++17", "-shared", "-fPIC", source, "-o", target, *flags]
    subprocess.run(command, check=True)
    return str(target)
