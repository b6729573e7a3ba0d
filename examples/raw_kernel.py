"""A CuPy RawKernel under jit, vmap, jvp and vjp. It needs an NVIDIA GPU and CuPy."""

import os

# XLA would otherwise take most of the memory that CuPy needs.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import cupy
import jax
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


@jax.jit
@jax.vmap
def with_derivatives(u, v):
    """The value of a nonlinear function, and its JVP and VJP with `v`."""

    def squared(u):
        return laplacian(u) ** 2

    value, jvp = jax.jvp(squared, (u,), (v,))
    (vjp,) = jax.vjp(squared, u)[1](v)
    return {"value": value, "JVP": jvp, "VJP": vjp}


def by_numpy(u, v):
    def apply(u):
        return np.roll(u, 1, -1) - 2 * u + np.roll(u, -1, -1)

    return {"value": apply(u) ** 2, "JVP": 2 * apply(u) * apply(v), "VJP": apply(2 * apply(u) * v)}


if __name__ == "__main__":
    u, v = np.random.default_rng(0).normal(size=(2, 4, 10_000)).astype(np.float32)
    found = with_derivatives(u, v)
    for name, expected in by_numpy(u, v).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-5, atol=1e-4)
        print(f"The {name} agrees with NumPy's.")
    print(jaxcb.check(laplacian, u[0]))
