"""Numba kernels, which the handler calls with no Python."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcb
from jaxcb import CallbackError, buffer_callback
from jaxcb._routes import choice

from support import (
    JAX_ERRORS,
    VMAP_METHODS,
    Type,
    assert_close,
    raises_in_call,
    random,
    run,
    run_forked,
)

numba = pytest.importorskip("numba")
pytestmark = pytest.mark.cpu_only


@pytest.fixture
def direct(monkeypatch):
    """Makes the route through Python fail."""
    build = choice.numba_route

    def without_python(site, through_python):
        route = build(site, dataclasses.replace(through_python, for_handler=None))
        assert route is not None
        return route

    monkeypatch.setattr(choice, "numba_route", without_python)


@numba.njit
def blend(x, y, out):
    y = np.broadcast_to(y, out.shape)
    for index in np.ndindex(out.shape):
        out[index] = np.sin(x[index]) * y[index]


@pytest.mark.sampled
@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize("order", ["C", "F"])
def test_the_same_bits_as_through_python(method, order, request):
    def program(function):
        f = buffer_callback(function, vmap_method=method, order=order)
        return jax.vmap(f, (0, None))(random((4, 2, 3)), random((2, 3), seed=1))

    expected = program(lambda x, y, out: blend(x, y, out))
    request.getfixturevalue("direct")
    assert program(blend).tobytes() == expected.tobytes()


def test_static_numbers_defaults_and_nested_tuples(direct):
    Pair = collections.namedtuple("Pair", "a b")

    @numba.njit
    def kernel(arrays, out, count, rate, flag, z, small, pair, nothing, default=7):
        first, (second, _) = arrays
        out[0], out[1], out[2], out[3], out[4] = count, rate, flag, z.real, z.imag
        out[5], out[6], out[7], out[8] = small, pair.a, pair.b, nothing is None
        out[9], out[10], out[11] = default, first[1], second[()]

    f = buffer_callback(kernel, Type((12,), np.float32), static_argnums=tuple(range(1, 8)))
    arrays = jnp.array([0.0, 9]), (jnp.int32(-4), None)
    found = f(arrays, -3, 0.5, True, 1 + 2j, np.float32(1.5), Pair(np.int8(-2), 2.5), None)
    assert found.tolist() == [-3, 0.5, 1, 1, 2, 1.5, -2, 2.5, 1, 7, 9, -4]


def test_explicit_signatures(direct):
    def scale(x, k, out):
        np.multiply(x, k, out)

    read_only = numba.types.Array(numba.float32, 1, "A", readonly=True)
    typed = numba.njit(numba.void(read_only, numba.float32, numba.float32[:]))(scale)
    x = random((3,))
    assert_close(buffer_callback(typed, static_argnames="k")(x, 2), 2 * x)

    @numba.njit("f4(f4[::1])")
    def last_total(x):
        for i in range(1, x.size):
            x[i] += x[i - 1]
        return x[-1]

    xs, f = random((4, 3)), buffer_callback(last_total, signature="(n)->()", copy_inputs=True)
    assert_close(f(xs), random((4, 3)).sum(1))
    assert_close(xs, random((4, 3)))


def test_inplace_and_rules(direct):
    @numba.njit
    def square(u):
        u *= u

    f = buffer_callback(square, inplace="u")

    @f.def_jvp
    @numba.njit
    def _(primals, tangents, out):
        np.multiply(2 * primals.u, tangents.u, out)

    @f.def_vjp
    @numba.njit
    def _(primals, cotangent, out):
        np.multiply(2 * primals.u, cotangent, out.u)

    u = random((3,))
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert_close(jax.jit(jacobian(lambda u: f(f(u))))(u), jnp.diag(4 * u**3))


def test_a_sharded_batch(direct):
    x, f = (
        random((8, 3)),
        buffer_callback(blend, signature="(n),(n)->(n)", vmap_method="expand_dims"),
    )
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i"))
    assert_close(jax.jit(f)(jax.device_put(x, sharding), x[0]), jnp.sin(x) * x[0])


class Unstable(Exception):
    pass


@numba.njit(boundscheck=True)
def failing(u):
    u += 1
    if u[0] == 2:
        raise Unstable("at", u[0])
    if u[0] == 3:
        u[5] = 0
    if u[0] == 4:
        with numba.objmode():
            int("four")
    u[1] = 1 // (int(u[0]) - 5)


@pytest.mark.parametrize(
    ("start", "kind", "message"),
    [
        (1, Unstable, "'at', 2.0"),
        (2, IndexError, "out of bounds"),
        (3, ValueError, "four"),
        (4, ZeroDivisionError, "zero"),
    ],
)
@pytest.mark.parametrize("method", ["sequential", "parallel"])
def test_exceptions(start, kind, message, method, direct):
    f = jax.vmap(buffer_callback(failing, inplace="u", vmap_method=method))
    u = jnp.zeros((3, 2)).at[1].set(start)
    with raises_in_call(kind, message):
        run(f, u)
    with pytest.raises(JAX_ERRORS, match="failing failed on batch element 1"):
        run(f, u)


def test_an_unwritten_result(direct):
    with raises_in_call(CallbackError, "never wrote to out"):
        run(buffer_callback(numba.njit(lambda x, out: None)), random((4,)))


def test_what_goes_through_python():
    x = random((3,))
    assert_close(buffer_callback(numba.njit(lambda x: -x))(x), -x)
    by_name = numba.njit(lambda x, name, out: out.fill(len(name)))
    assert buffer_callback(by_name, static_argnames="name")(x, "abcd")[0] == 4
    with raises_in_call(numba.TypingError, "setitem"):
        run(buffer_callback(numba.njit(lambda x, out: x.__setitem__(0, 1))), x)
    with jaxcb.debug(), raises_in_call(CallbackError, "only part of out"):
        run(buffer_callback(numba.njit(lambda x, out: out[:1].fill(0))), x)


def test_ctrl_c_stops_a_loop():
    code = """
        import numba, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        jax.config.update("jax_cpu_enable_async_dispatch", False)

        # The run starts the timer, so that the signal cannot come while JAX still compiles.
        @jaxcb.buffer_callback(has_side_effect=True)
        def interrupt_soon(x):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            return x

        for function in (numba.njit(lambda x, out: out.fill(1)), np.negative):
            f = jaxcb.buffer_callback(function)
            loop = jax.jit(lambda x: jax.lax.while_loop(lambda x: x[0] < 2, f, interrupt_soon(x)))
            try:
                loop(jnp.ones(4)).block_until_ready()
            except KeyboardInterrupt:
                print("stopped")
    """
    assert run_forked(code) == "stopped\n" * 2


@numba.njit
def raise_with(x):
    raise Unstable("bad", x)


LEAKS = {
    "array": lambda x, out: raise_with(x),
    "slice": lambda x, out: raise_with(x[2:]),
    "result": lambda x, out: (out.fill(7), raise_with(out[2:]))[1],
}


@pytest.mark.parametrize("name", LEAKS)
@pytest.mark.parametrize("copy_inputs", [False, True])
def test_an_array_in_an_exception_outlives_the_call(name, copy_inputs):
    f = buffer_callback(numba.njit(LEAKS[name]), copy_inputs=copy_inputs)
    with raises_in_call(Unstable, "bad") as caught:
        run(jax.jit(lambda x: f(x + 6)), jnp.ones(10**6))
    jax.block_until_ready([jnp.full(10**6, -1.0) for _ in range(3)])
    kept = caught.value.args[1]
    assert kept.size >= 10**6 - 2
    assert (kept == 7).all()


HISTORY = []


def remember(x):
    HISTORY.append(x)


@numba.njit
def remember_tail(x):
    with numba.objmode():
        remember(x[1:])


def test_an_array_that_goes_through_objmode_is_a_copy_or_an_error(monkeypatch):
    monkeypatch.setitem(globals(), "HISTORY", [])  # The first is frozen, and so cannot be searched.
    kernel = numba.njit(lambda x, out: (remember_tail(x), out.fill(0))[1])
    run(jax.vmap(buffer_callback(kernel, copy_inputs=True)), jnp.arange(6.0).reshape(2, 3))
    with raises_in_call(CallbackError, "kept a reference to x"):
        run(jax.jit(lambda x: buffer_callback(kernel)(x + 1)), jnp.ones(3))
    jax.block_until_ready([jnp.full(3, -1.0) for _ in range(9)])
    assert [x.tolist() for x in HISTORY] == [[1, 2], [4, 5], [2, 2]]


def test_a_recompiled_kernel_or_rule_runs_its_new_code(request):
    rate = 2.0
    kernel = numba.njit(lambda x: np.float32(rate * x[()]))

    @numba.njit
    def rule(primals, cotangent, out):
        out.x[()] = rate * cotangent[()]

    f = buffer_callback(kernel)
    f.def_vjp(rule)
    compiled = jax.jit(jax.value_and_grad(f))
    assert compiled(1.0) == jax.value_and_grad(f)(1.0) == (2, 2)
    rate = 3.0
    kernel.recompile(), rule.recompile()
    assert compiled(1.0) == jax.value_and_grad(f)(1.0) == (3, 3)
    request.getfixturevalue("direct")
    assert jax.jit(jax.value_and_grad(f))(1.0) == (3, 3)
