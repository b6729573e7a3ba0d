"""What only a GPU can show. Most also run on its stand-in, which keeps them working."""

import ctypes
import runpy
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax.sharding import PartitionSpec as P

import jaxcb
from jaxcb import buffer_callback, native_callback

from support import assert_close, random, run, xp

cupy = pytest.importorskip("cupy")

SLOW_INCREMENT = r"""
extern "C" __global__ void slow_increment(const float* x, float* out, long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
  out[threadIdx.x] = x[threadIdx.x] + 1;
}
"""


KERNEL = cupy.RawKernel(SLOW_INCREMENT, "slow_increment")


def increment_slowly(x, out):
    """Writes its result only after about a tenth of a second."""
    KERNEL((1,), (x.size,), (x, out, np.int64(2e8)))


@pytest.fixture(autouse=True)
def _only_on_a_gpu(on_gpu):
    if not on_gpu:
        pytest.skip("needs a GPU")


@pytest.fixture
def slow_increment():
    return buffer_callback(increment_slowly)


@pytest.mark.real_gpu
def test_the_function_waits_for_a_long_kernel_before_it():
    double = buffer_callback(lambda x, out: cupy.multiply(x, 2, out=out))

    def slow(x):
        return jax.lax.fori_loop(0, 20, lambda i, x: x @ x / len(x), x, unroll=True)

    program = jax.jit(lambda x, scale: double(scale * slow(x)))
    for scale in (1.0, 2.0, 3.0):
        assert (program(jnp.ones((4096, 4096)), scale) == 2 * scale).all()


def test_later_work_waits_for_a_long_kernel_in_the_function(slow_increment):
    program = jax.jit(lambda x: 3 * slow_increment(2 * slow_increment(x)))
    for seed in range(3):
        x = random(32, seed=seed)
        assert_close(program(x), 6 * x + 9)


@pytest.mark.real_gpu
def test_the_call_returns_while_its_kernel_runs(slow_increment):
    busy = []

    @buffer_callback
    def look(x):
        busy.append(not cupy.cuda.get_current_stream().done)
        return x

    program = jax.jit(lambda x: look(slow_increment(x)))
    run(program, random(32))
    run(program, random(32))
    assert busy[-1]


def test_what_the_function_wrote_elsewhere_is_there_once_its_result_is_ready():
    own = cupy.zeros(32, "f4")

    @buffer_callback
    def leave_a_copy(x):
        increment_slowly(x, own)
        return x

    for seed in range(3):
        x = jax.jit(leave_a_copy)(random(32, seed=seed)).block_until_ready()
        assert_close(own.get(), x + 1)


def test_the_users_stream_stays_current(slow_increment):
    stream = cupy.cuda.Stream(non_blocking=True).use()
    try:
        assert_close(slow_increment(random(32)), random(32) + 1)
        assert cupy.cuda.get_current_stream() is stream
    finally:
        cupy.cuda.Stream.null.use()


def test_an_update_in_place_takes_a_donated_buffer_and_spares_any_other():
    step = buffer_callback(lambda u: increment_slowly(u, u), inplace="u")
    u = random(32)
    assert_close(jax.jit(lambda u: (step(u), 2 * u))(u), (random(32) + 1, 2 * random(32)))
    address = u.unsafe_buffer_pointer()
    result = jax.jit(lambda u: step(step(u)), donate_argnums=0)(u)
    assert_close(result, random(32) + 2)
    assert result.unsafe_buffer_pointer() == address


@pytest.mark.parametrize("arrays", ["auto", "numpy"])
def test_a_call_beside_slices_gets_buffers_of_its_own(arrays):
    @buffer_callback(arrays=arrays)
    def reverse(x, out):
        out.fill(0)
        out += x[::-1]

    def replace(i, rows):
        return rows.at[i].set(reverse(rows[i]))

    x = random((4, 1024))
    assert_close(jax.jit(lambda x: replace(1, x), donate_argnums=0)(x + 0), x.at[1].set(x[1, ::-1]))
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 4, replace, x), donate_argnums=0)
    assert_close(loop(x + 0), x[:, ::-1])


def test_effects_beside_slices_happen_once_and_in_order():
    seen = []
    log = buffer_callback(lambda x: seen.append(float(x[0])), (), ordered=True)
    jax.jit(lambda x: jax.lax.map(log, x))(jnp.arange(8.0).reshape(4, 2))
    jax.effects_barrier()
    assert seen == [0, 2, 4, 6]


@pytest.mark.parametrize("with_residual", [False, True])
def test_rules_wait_for_the_forward_pass(with_residual):
    passes = []

    def forward(x):
        passes.append(None)
        slope = cupy.empty_like(x)
        increment_slowly(x, slope)
        return slope * slope / 2, slope

    f = buffer_callback(lambda x: forward(x)[0])
    if with_residual:
        f.def_fwd(forward)
        f.def_jvp(lambda primals, tangents, residual: residual * tangents.x)
        f.def_vjp(lambda primals, cotangent, residual: residual * cotangent)
    else:
        f.def_jvp(lambda primals, tangents: (primals.x + 1) * tangents.x)
        f.def_vjp(lambda primals, cotangent: (primals.x + 1) * cotangent)

    def derivatives(f):
        gradient = jax.value_and_grad(lambda x: jnp.sin(f(x)).sum())
        return jax.jit(jax.vmap(gradient))(x), jax.jit(lambda x: jax.jvp(f, [x], [x]))(x[0])

    x = random((2, 32))
    assert_close(derivatives(f), derivatives(lambda x: (x + 1) ** 2 / 2), 1e-4)
    assert len(passes) == 3


def test_cupys_own_kernels(slow_increment):
    square = buffer_callback(cupy.ElementwiseKernel("T x", "T y", "y = x * x"), inplace="x")
    total = buffer_callback(cupy.ReductionKernel("T x", "T y", "x", "a + b", "y = a", "0"))
    root = buffer_callback(cupy.sqrt)
    x = random((2, 32))
    found = jax.jit(jax.vmap(lambda x: root(total(square(slow_increment(x))))))(x)
    assert_close(found, jnp.linalg.norm(x + 1, axis=1))


@pytest.mark.real_gpu
def test_temporaries_under_memory_pressure(slow_increment):
    @buffer_callback
    def churn(x, out):
        out[...] = x
        for _ in range(8):
            out += cupy.full(2**24, 1, "f4")[: x.size]

    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(size=3 * 2**26)
    try:
        x = random(32)
        result = jax.jit(lambda x: churn(churn(slow_increment(x))))(x)
        # The default stream must not get a block that XLA's stream has yet to use.
        for _ in range(20):
            cupy.full(2**24, np.nan, "f4")
            time.sleep(0.01)
        assert_close(result, x + 17)
    finally:
        pool.set_limit(size=0)


@pytest.mark.real_gpu
def test_scipy_on_the_cpu_and_cupyx_on_cuda():
    import cupyx.scipy.special

    erf = buffer_callback(scipy.special.erf)
    erf.def_platform("cuda")(cupyx.scipy.special.erf)
    for platform in ("cpu", "cuda"):
        x = jax.device_put(random(5), jax.devices(platform)[0])
        assert_close(erf(x), jax.scipy.special.erf(x))


def test_cublas_and_cufft_run_on_the_stream():
    f = buffer_callback(lambda x: xp().fft.fft(x @ x), jax.ShapeDtypeStruct((64, 64), "c8"))
    x = random((64, 64))
    assert_close(f(x), np.fft.fft(np.asarray(x) @ np.asarray(x)).astype("c8"), rtol=1e-4)


@pytest.mark.real_gpu
def test_work_queued_on_the_default_stream_is_visible():
    weights = cupy.zeros(32, "f4")
    program = jax.jit(buffer_callback(lambda x, out: cupy.add(x, weights, out=out)))
    x = run(program, jnp.zeros(32))
    for step in (1, 2, 3):
        KERNEL((1,), (32,), (weights, weights, np.int64(5e8)))
        result = program(x)
        assert not cupy.cuda.Stream.null.done, "The host waited."
        assert (result == step).all()


@pytest.mark.real_gpu
def test_work_queued_on_pytorchs_default_stream_is_visible():
    torch = pytest.importorskip("torch")
    weights = torch.zeros(32, device="cuda")
    program = jax.jit(buffer_callback(lambda x: x + weights, arrays="torch"))
    x = run(program, jnp.zeros(32))
    for step in (1, 2, 3):
        torch.cuda._sleep(int(5e8))
        weights.fill_(step)
        assert (program(x) == step).all()


@pytest.mark.parametrize("name", ["rfft", "rfft2"])
def test_an_fft_of_batch_elements_that_are_misaligned(name):
    f = buffer_callback(lambda x: getattr(cupy.fft, name)(x), jax.ShapeDtypeStruct((3, 4), "c8"))
    x = random((3, 3, 7))
    assert_close(jax.vmap(f)(x), getattr(jnp.fft, name)(x), rtol=1e-4)


def test_an_fft_of_several_axes_of_an_argument_that_is_updated():
    def step(u):
        u += cupy.fft.rfft2(u)[0, 0].real

    x = random((3, 3, 7))
    found = jax.vmap(buffer_callback(step, inplace="u"))(x)
    assert_close(found, x + x.sum((1, 2), keepdims=True), rtol=1e-4)


def test_a_native_function_launches_on_xlas_stream(slow_increment):
    copy = native_callback(
        ctypes.CDLL("libcuda.so.1").cuMemcpyAsync,
        dtypes="f4",
        arguments=lambda x, out, stream: (out, x, x.nbytes, stream),
        returns_status=True,
        platform="cuda",
    )
    x = random((2, 32))
    assert_close(jax.jit(jax.vmap(lambda x: 2 * copy(slow_increment(x))))(x), 2 * x + 2)


@pytest.mark.two_gpus
def test_two_devices_beside_a_collective():
    @buffer_callback
    def add_device(x):
        assert x.device.id == cupy.cuda.Device().id == jaxcb.context().device_id
        return x + cupy.full(x.shape, x.device.id, x.dtype)

    with jax.set_mesh(jax.make_mesh((2,), ("i",), devices=jax.devices()[:2])):
        total = jax.shard_map(
            lambda x: jax.lax.psum(add_device(x), "i"), in_specs=P("i"), out_specs=P()
        )
        for _ in range(20):
            assert jax.jit(total)(jax.device_put(jnp.ones(2), P("i"))).tolist() == [3]


def test_the_raw_kernel_example(request):
    runpy.run_path(str(request.config.rootpath / "examples" / "raw_kernel.py"), run_name="__main__")


@pytest.mark.real_gpu
def test_a_pytorch_module_and_its_derivatives_run_on_xlas_stream():
    torch = pytest.importorskip("torch")
    streams = []

    def note(*_):
        streams.append(torch.cuda.current_stream().cuda_stream)

    class Slow(torch.nn.Linear):
        def forward(self, x):
            if type(x) is torch.Tensor:
                torch.cuda._sleep(int(1e8))
                note()
                streams.append(jaxcb.context().stream)
            y = super().forward(x)
            if type(y) is torch.Tensor and y.requires_grad:
                y.register_hook(note)
            return y

    net, x = jaxcb.torch_callback(Slow(3, 3).cuda()), random((3,))
    params = {"weight": random((3, 3)), "bias": random((3,))}

    def program(net):
        def loss(x):
            return jnp.sin(net(params, x + 1)).sum()

        return jax.jit(lambda x: (jax.value_and_grad(loss)(x), jax.jacfwd(loss)(x)))

    assert_close(program(net)(x), program(lambda p, x: p["weight"] @ x + p["bias"])(x), 1e-3)
    assert len(set(streams)) == 1
    assert streams[0] != torch.cuda.default_stream().cuda_stream


@pytest.mark.real_gpu
def test_second_derivatives_of_a_pytorch_module_do_not_hang():
    torch = pytest.importorskip("torch")
    net = jaxcb.torch_callback(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh()).cuda())
    params = {"0.weight": random((2, 3)) - 1, "0.bias": random(2) - 1}

    def second(f):
        return jax.jit(jax.jacrev(jax.jacfwd(f)))(random(3))

    expected = second(lambda x: jnp.tanh((params["0.weight"] * x).sum(1) + params["0.bias"]))
    assert_close(second(lambda x: net(params, x)), expected, 1e-3)
