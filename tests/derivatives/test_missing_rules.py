import jax
import jax.numpy as jnp
import pytest

from jaxcb import CallbackError, buffer_callback

from cases import sine_with_rules
from support import assert_close, eager_and_jit, raises_in_call, random, run


@pytest.fixture
def cube():
    calls = []

    @buffer_callback
    def cube(x, y):
        calls.append(1)
        return x**3 * y

    yield cube
    jax.effects_barrier()
    assert not calls


@eager_and_jit
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_an_argument_that_no_rule_covers(cube, mode, derivative):
    cube.def_jvp(lambda p, t: t.x, wrt="x")
    cube.def_vjp(lambda p, ct: (ct, None), wrt="x")
    with pytest.raises(TypeError, match=r"cube: .* respect to y.*def_jvp.*nondiff_argnames='y'"):
        mode(derivative(cube, 1))(1.0, 2.0)


@eager_and_jit
def test_no_vjp(cube, mode):
    cube.def_jvp(lambda p, t: t.x)
    with pytest.raises(TypeError, match=r"reverse-mode .* respect to x .* cube.def_vjp"):
        mode(jax.grad(cube))(1.0, 2.0)


@eager_and_jit
def test_no_jvp(cube, mode):
    cube.def_vjp(lambda p, ct: (ct, ct))
    with pytest.raises(TypeError, match=r"forward-mode .* respect to x .* cube.def_jvp"):
        mode(jax.jacfwd(cube))(1.0, 2.0)


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("inner", [jax.grad, jax.jacfwd])
def test_no_second_order(outer, inner):
    with pytest.raises(TypeError, match=r"second derivative.*sine.def_jax_jvp"):
        jax.jit(outer(inner(sine_with_rules())))(1.0, 2.0)


def test_no_transpose(cube):
    with pytest.raises(TypeError, match=r"cube.def_transpose\(rule, wrt='y'\)"):
        jax.linear_transpose(lambda y: cube(1.0, y), 1.0)(1.0)


def test_linear_in_each_is_not_jointly_linear(cube):
    cube.def_transpose(lambda ct, y: ct, wrt="x")
    cube.def_transpose(lambda x, ct: ct, wrt="y")
    with pytest.raises(TypeError, match="not declared linear"):
        jax.linear_transpose(cube, 1.0, 1.0)(1.0)


def test_effects_and_refs_are_not_differentiable():
    noisy = buffer_callback(lambda x: x + 0, has_side_effect=True)
    with pytest.raises(TypeError, match="side effects"):
        jax.grad(noisy)(1.0)
    with pytest.raises(TypeError, match="side effects"):
        noisy.def_jvp(lambda p, t: t.x)
    with pytest.raises(TypeError, match="it is a Ref"):
        jax.grad(lambda x: sine_with_rules()(jax.new_ref(x), 1.0))(1.0)


def test_a_forgotten_cotangent_is_not_a_silent_zero():
    f = buffer_callback(lambda x, y: x * y)
    f.def_vjp(lambda p, ct: (ct * p.y, None))
    with raises_in_call(CallbackError, r"def_vjp returned None for out\.y"):
        run(jax.grad(f, 1), 1.0, 2.0)


@pytest.mark.cpu_only
def test_an_unwritten_cotangent_is_an_error():
    f = buffer_callback(lambda x, y: x * y)
    f.def_vjp(lambda p, ct, out: out.x.fill(1))
    with raises_in_call(CallbackError, r"def_vjp never wrote to out\.y"):
        run(jax.grad(f, 1), 1.0, 2.0)


def test_a_complex_cotangent_for_a_real_argument_is_an_error():
    f = buffer_callback(lambda x: x * 1j, jnp.zeros((), "c8"))
    f.def_transpose(lambda ct: ct * 1j)
    with raises_in_call(CallbackError, "returned complex64"):
        run(jax.vjp(f, random())[1], random((), "c8"))


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda f: f.def_jvp(lambda primals: 0), r"def_jvp: the rule's parameters"),
        (lambda f: f.def_vjp(lambda p, ct: 0, wrt="z"), "wrt names 'z'"),
        (lambda f: f.def_jax_jvp(lambda p, t, out: 0), "must be JAX code"),
        (lambda f: f.def_jvp(3), "Pass a callable"),
        (lambda f: f.def_finite_difference(step=2), "step=2"),
    ],
)
def test_bad_declarations(cube, define, message):
    with pytest.raises((TypeError, ValueError), match=message):
        define(cube)


def test_a_jax_jvp_that_returns_the_primal_too():
    f = buffer_callback(lambda x: 2 * x)
    f.def_jax_jvp(lambda p, t: (f(p.x), 2 * t.x))
    with pytest.raises(TypeError, match="not the primal result too"):
        jax.grad(f)(1.0)


@pytest.mark.cpu_only
@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_rule_that_does_not_sum_over_broadcast_axes(shape):
    def gradient(f):
        return run(jax.grad(lambda x, y: f(x, y).sum(), (0, 1)), random(3), random(shape))

    with raises_in_call(ValueError, r"sine.def_vjp has the shape.*signature='\(\),\(\)->\(\)'"):
        gradient(sine_with_rules())
    remedied = sine_with_rules(signature="(),()->()", vmap_method="expand_dims")
    assert_close(gradient(remedied), gradient(lambda x, y: jnp.sin(x) * y))
