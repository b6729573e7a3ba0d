"""Two processes on one machine, each running a NumPy callback on its own shards.

Run it with no arguments. On a cluster, call `jax.distributed.initialize` as usual.
"""

import socket
import subprocess
import sys

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import jaxcb

rows_computed = 0


@jaxcb.buffer_callback(signature="(n),(n)->()")
def response(x, w, out):
    global rows_computed
    rows_computed += 1
    np.tanh(x @ w, out=out)


@response.def_vjp(wrt="w")
def _(primals, cotangent, result, out):
    np.multiply(primals.x, cotangent * (1 - result**2), out=out.w)


def work(address, process):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)

    x = np.linspace(-1, 2, 24, dtype="f4").reshape(8, 3)
    w = np.float32([0.1, 0.2, 0.3])
    step = jax.jit(jax.value_and_grad(lambda w, x: response(x, w).sum()))
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        value, gradient = jax.block_until_ready(step(w, jax.device_put(x, P("rows"))))
    own_rows = rows_computed

    for sharded, alone in zip((value, gradient), step(w, x), strict=True):
        np.testing.assert_allclose(sharded, alone, rtol=1e-5)
    print(f"process {process}: computed {own_rows} of {len(x)} rows; value and gradient match")


def launch():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, __file__, address, str(i)]) for i in range(2)]
    sys.exit(any([worker.wait() for worker in workers]))  # noqa: C419


if __name__ == "__main__":
    if len(sys.argv) == 1:
        launch()
    else:
        work(sys.argv[1], int(sys.argv[2]))
