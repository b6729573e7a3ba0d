"""`def_fwd`: how often the solver runs, how long residuals live, and what if they are lost."""

import concurrent.futures
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcb
from jaxcb import buffer_callback
from jaxcb._residuals.store import ResidualStore

from solvers import Sine, Tape, scanned, total
from support import (
    JAX_ERRORS,
    VMAP_METHODS,
    assert_close,
    eager_and_jit,
    raises_in_call,
    random,
    run,
    xp,
)

DERIVATIVES = {
    "grad": lambda f: jax.grad(total(f)),
    "value_and_grad": lambda f: jax.value_and_grad(total(f)),
    "jvp": lambda f: lambda x: jax.jvp(f, [x], [x]),
    "jacfwd": jax.jacfwd,
    "jacrev": jax.jacrev,
}


@eager_and_jit
@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize("name", DERIVATIVES)
def test_one_run_for_each_derivative(name, method, mode):
    sine, x = Sine(vmap_method=method), random((3,))
    assert_close(mode(DERIVATIVES[name](sine.f))(x), DERIVATIVES[name](jnp.sin)(x))
    assert sine.runs == 1


@eager_and_jit
@pytest.mark.parametrize("name", ["value_and_grad", "jvp"])
@pytest.mark.parametrize("loop", [jax.vmap, scanned], ids=["vmap", "scan"])
def test_one_run_for_each_of_many_elements(loop, name, mode, request):
    sine, x = Sine(), random((1000, 2))
    derivative = mode(DERIVATIVES[name](loop(sine.f)))
    if request.config.option.platform == "via-host":  # It learns the length of a loop by a miss.
        run(derivative, x), sine.forward.clear()
    assert_close(derivative(x), DERIVATIVES[name](loop(jnp.sin))(x), 1e-4)
    assert sine.runs == 1000


@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize("name", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_jacobians_of_a_batch(name, method, is_inside):
    sine, x = Sine(vmap_method=method), random((4, 3))

    def program(f):
        jacobian = DERIVATIVES[name]
        return jax.vmap(jacobian(f)) if is_inside else jacobian(jax.vmap(f))

    assert_close(jax.jit(program(sine.f))(x), program(jnp.sin)(x))
    assert sine.runs == (4 if method in ("sequential", "parallel") else 1)


@pytest.mark.cpu_only
@pytest.mark.parametrize("manual", [False, True])
def test_one_run_for_each_element_of_a_sharded_batch(manual):
    mesh, spec = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,)), jax.P("i")
    sine, x = Sine(), jax.device_put(random((40, 2)), jax.NamedSharding(mesh, spec))
    f = jax.vmap(sine.f)
    f = jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=spec) if manual else f
    assert_close(jax.jit(jax.grad(total(f)))(x), jax.grad(total(jnp.sin))(x))
    assert sine.runs == 40


@pytest.mark.parametrize("loop", [jax.vmap, scanned], ids=["vmap", "scan"])
@pytest.mark.parametrize("kind", ["linearize", "vjp"])
@pytest.mark.parametrize("in_one_program", [False, True])
def test_a_linearisation_is_applied_many_times(loop, kind, in_one_program, request):
    def power_method(f, x):
        linear = getattr(jax, kind)(loop(f), x)[1]

        def step(_, v):
            v = jax.tree.leaves(linear(v))[0]
            return v / jnp.abs(v).max()

        if in_one_program:
            return jax.lax.fori_loop(0, 50, step, x)
        step = jax.jit(step)
        for _ in range(50):
            x = step(0, x)
        return x

    sine, x = Sine(), random((20, 2))
    mode = jax.jit if in_one_program else lambda f: f
    assert_close(mode(lambda x: power_method(sine.f, x))(x), power_method(jnp.sin, x), 1e-3)
    learns_by_a_miss = loop is scanned and request.config.option.platform == "via-host"
    assert sine.runs <= (2 + learns_by_a_miss) * 20


@eager_and_jit
def test_the_first_pass_under_checkpoint_makes_no_residual(mode):
    sine, x = Sine(), random((5, 2))
    found = mode(jax.value_and_grad(total(jax.checkpoint(jax.vmap(sine.f)))))(x)
    assert_close(found, jax.value_and_grad(total(jnp.sin))(x))
    assert (len(sine.plain), len(sine.forward)) == (5, 5)


@eager_and_jit
def test_a_plain_call_makes_no_residual(mode):
    sine = Sine()
    run(mode(sine.f), random((2,)))
    assert (len(sine.plain), len(sine.forward)) == (1, 0)


@pytest.mark.parametrize("in_one_program", [False, True])
def test_residuals_do_not_pile_up_over_many_steps(in_one_program):
    sine, x = Sine(), random((3, 2))
    step = jax.jit(lambda x: x - jax.grad(total(jax.vmap(sine.f)))(x) / 1000)
    if in_one_program:
        run(jax.lax.fori_loop, 0, 1000, lambda _, x: step(x), x)
    else:
        for _ in range(1000):
            x = run(step, x)
    assert (sine.runs, sine.most_alive) == (3000, 3)


def test_residuals_of_pullbacks_that_are_never_called_do_not_pile_up():
    sine, x = Sine(), random((2,))
    alive = []
    for _ in range(2):
        for _ in range(150):
            run(jax.vjp, sine.f, x)
        alive.append(sine.most_alive)
    assert alive[0] == alive[1] < 50


def test_pullbacks_that_are_kept_keep_their_residuals():
    sine, x = Sine(), random((2,))
    pullbacks = [jax.vjp(sine.f, x + k)[1] for k in range(40)]
    assert_close([p(x)[0] for p in pullbacks], [jnp.cos(x + k) * x for k in range(40)])
    assert sine.runs == 40


def test_residuals_of_failed_computations_do_not_pile_up():
    sine, failing = Sine(), buffer_callback(lambda x: 1 / 0)
    failing.def_vjp(lambda primals, cotangent, result: cotangent)
    program = jax.jit(jax.grad(total(lambda x: failing(sine.f(x)))))
    for _ in range(150):
        with pytest.raises(JAX_ERRORS, match="ZeroDivisionError"):
            run(program, random((2,)))
    assert sine.runs == 150
    assert sine.most_alive < 50


def test_residuals_go_with_their_callback():
    sine = Sine()
    run(jax.grad(total(sine.f)), random((2,)))
    tapes = sine.tapes
    del sine
    jax.clear_caches(), gc.collect(), gc.collect()
    assert not tapes


@pytest.fixture
def forgetful(monkeypatch):
    monkeypatch.setattr(ResidualStore, "withdraw", lambda *_: None)


@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize("name", DERIVATIVES)
def test_every_residual_is_lost(forgetful, name, method):
    sine, x = Sine(vmap_method=method), random((4, 3))
    derivative = DERIVATIVES[name]
    assert_close(jax.jit(derivative(jax.vmap(sine.f)))(x), derivative(jnp.sin)(x))
    assert sine.runs > (4 if method in ("sequential", "parallel") else 1)


def test_threads_share_a_callback():
    sine = Sine(thread_safe=True)
    gradient = jax.jit(jax.grad(total(jax.vmap(sine.f))))
    points = [random((5, 2), seed=seed) for seed in range(100)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: run(gradient, x), points))
    assert_close(found, [jnp.sin(2 * x) for x in points])
    assert sine.runs == 500


def test_a_branch_that_is_not_taken():
    sine, x = Sine(), random((6,)) - 1

    def program(f):
        return jax.jit(jax.vmap(jax.grad(lambda x: jax.lax.cond(x > 0, f, jnp.exp, x))))

    assert_close(program(sine.f)(x), program(jnp.sin)(x))


@pytest.mark.parametrize("is_lost", [False, True])
@pytest.mark.parametrize("order", ["C", "F"])
def test_out_and_inplace(is_lost, order, request):
    if is_lost:
        request.getfixturevalue("forgetful")

    def forward(u, k, out):
        before = u.copy()
        out[...] = u * u
        u *= k
        return before

    f = buffer_callback(lambda u, k, out: forward(u, k, out).sum, "u", inplace="u", order=order)
    f.def_fwd(forward)

    @f.def_vjp(needs="k")
    def _(primals, cotangent, residual):
        assert primals.u is None
        return 2 * residual * cotangent[0] + primals.k * cotangent[1], xp().sum(
            residual * cotangent[1]
        )

    def gradient(f):
        return jax.grad(lambda u, k: jnp.sum(jnp.multiply(*f(u, k))), (0, 1))

    u, k = random((2, 3)), random()
    assert_close(jax.jit(gradient(f))(u, k), gradient(lambda u, k: (u * u, u * k))(u, k))


def test_the_residual_may_keep_its_inputs():
    f = buffer_callback(lambda x: x * x)
    f.def_fwd(lambda x: (x * x, lambda: 2 * x))
    f.def_vjp(lambda primals, cotangent, residual: residual() * cotangent)
    x = random((4, 2))
    assert_close(jax.jit(jax.grad(lambda x: jax.vmap(f)(x + 0).sum()))(x), 2 * x)

    f.def_fwd(lambda x: (x * x, lambda: 2 * x), copy_inputs=False)
    with raises_in_call(jaxcb.CallbackError, "def_fwd kept a reference to x"):
        run(jax.grad(lambda x: f(x).sum()), x)


def test_a_residual_that_nothing_makes():
    f = buffer_callback(np.sin)
    f.def_vjp(lambda primals, cotangent, residual: cotangent)
    with pytest.raises(TypeError, match=r"sin.def_vjp: .* `residual`.* Add sin.def_fwd"):
        jax.grad(f)(1.0)


def test_a_static_argument_that_is_called_residual():
    f = buffer_callback(lambda x, residual: x * residual, static_argnames="residual")
    f.def_vjp(lambda primals, cotangent, residual: cotangent * residual)
    assert_close(jax.grad(f)(1.0, 3), jnp.float32(3))


def test_a_forward_pass_that_returns_no_pair():
    sine = Sine()
    sine.f.def_fwd(lambda x: np.sin(x))
    with raises_in_call(jaxcb.CallbackError, r"def_fwd returned .* Return \(result, residual\)"):
        run(jax.grad(total(sine.f)), random((2,)))


class TestCheck:
    def test_passes_a_right_one(self):
        report = repr(jaxcb.check(Sine().f, random((3,))))
        assert "ok: def_fwd gives the function's result" in report
        assert "ok: the residual serves def_vjp twice" in report

    def test_finds_another_result(self):
        f = Sine().f
        f.def_fwd(lambda x: (np.cos(x), Tape(np.cos(x))))
        with pytest.raises(AssertionError, match="def_fwd gives another result"):
            jaxcb.check(f, random((3,)))

    def test_finds_a_residual_that_is_used_up(self):
        f = Sine().f
        f.def_vjp(lambda primals, cotangent, residual: vars(residual).pop("slope") * cotangent)
        with pytest.raises(AssertionError, match="def_vjp uses up its residual"):
            jaxcb.check(f, random((3,)))

    def test_finds_a_solver_that_is_reused(self):
        f, shared = Sine().f, Tape(None)
        f.def_fwd(lambda x: (vars(shared).update(slope=np.cos(x)), (np.sin(x), shared))[1])
        assert "a part that later calls reuse" in str(jaxcb.check(f, random((3,))))

    def test_finds_state_that_the_residual_only_names(self):
        f, slopes = buffer_callback(lambda x: np.sin(x)), {}
        f.def_fwd(lambda x: (slopes.update(last=np.cos(x)), (np.sin(x), "last"))[1])
        f.def_vjp(lambda primals, cotangent, residual: slopes[residual] * cotangent)
        with pytest.raises(AssertionError, match="a residual that a later call changes"):
            jaxcb.check(f, random((3,)))
