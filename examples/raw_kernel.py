"""A CuPy RawKernel inside jit, vmap and grad. It needs an NVIDIA GPU and CuPy."""

import os

# XLA would otherwise take most of the memory that CuPy needs.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import cupy
import jax
import jax.numpy as jnp
import numpy as np

import jaxcb

kernel = cupy.RawKernel(
    r"""
    extern "C" __global__ void laplacian(const float* u, float* out, int n) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < n) out[i] = u[(i + n - 1) % n] - 2 * u[i] + u[(i + 1) % n];
    }
    """,
    "laplacian",
)


@jaxcb.buffer_callback(signature="(n)->(n)", compute_dtype=np.float32)
def laplacian(u, out):
    # XLA's stream is current, so the launch is in order with the rest of the program.
    kernel((-(-u.size // 256),), (256,), (u, out, np.int32(u.size)))


# The operator is symmetric, so it is its own transpose.
laplacian.def_transpose(laplacian)


def reference(u):
    return jnp.roll(u, 1, -1) - 2 * u + jnp.roll(u, -1, -1)


def value_and_gradient(operator, u):
    return jax.jit(jax.vmap(jax.value_and_grad(lambda u: jnp.mean(operator(u) ** 2))))(u)


if __name__ == "__main__":
    u = jax.random.normal(jax.random.key(0), (4, 10_000))
    found, expected = value_and_gradient(laplacian, u), value_and_gradient(reference, u)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-7)
    print(jaxcb.check(laplacian, u[0]))
