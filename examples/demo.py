"""Upsamples images with SciPy under jit and vmap, through jaxcb and through jax.pure_callback."""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import scipy.ndimage

import jaxcb

BATCH, SIDE, FACTOR = 4, 512, 8
LARGE = jax.ShapeDtypeStruct((SIDE * FACTOR, SIDE * FACTOR), np.float32)


@jaxcb.buffer_callback(result_shape_dtypes=LARGE)
def with_jaxcb(image, out):
    scipy.ndimage.zoom(image, FACTOR, output=out, order=0)


def upsample(image):
    return scipy.ndimage.zoom(np.asarray(image), FACTOR, order=0)


def with_pure_callback(image):
    return jax.pure_callback(upsample, LARGE, image, vmap_method="sequential")


def peak_mib():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def measure(name):
    function = with_jaxcb if name == "jaxcb" else with_pure_callback
    jax.config.update("jax_platforms", "cpu")
    images = np.random.default_rng(0).random((BATCH, SIDE, SIDE), np.float32)
    program = jax.jit(jax.vmap(function)).lower(images).compile()

    before, times = peak_mib(), []
    for _ in range(3):
        result = None
        start = time.perf_counter()
        result = np.asarray(program(images))
        times.append(time.perf_counter() - start)
        if len(times) == 1:
            memory = peak_mib() - before
    for image, large in zip(images, result, strict=True):
        np.testing.assert_array_equal(large, upsample(image))
    return f"{name:18} {min(times):6.2f} s {memory:9.0f} MiB"


if __name__ == "__main__":
    size = BATCH * LARGE.size * LARGE.dtype.itemsize // 2**20
    print(f"scipy.ndimage.zoom under jit(vmap(...)): {BATCH} images, a {size} MiB result")
    print(f"{'':18} {'time':>8} {'peak memory':>13}")
    for name in ("jaxcb", "jax.pure_callback"):
        # A process's peak memory never falls, so each gets its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            print(pool.submit(measure, name).result())
    print("Both results equal SciPy's own.")
