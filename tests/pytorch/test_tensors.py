"""Real PyTorch, on whichever platform the tests run."""

import sys

import jax
import jax.numpy as jnp
import pytest

import jaxcb
from jaxcb import CallbackError, buffer_callback

from support import VMAP_METHODS, Type, assert_close, eager_and_jit, raises_in_call, random, run

torch = pytest.importorskip("torch")


def on_torch(function, *args, **options):
    return buffer_callback(function, *args, arrays="torch", **options)


@eager_and_jit
def test_tensors_over_xlas_buffers(mode):
    seen = []

    def f(x, out):
        assert jaxcb.context().xp is torch
        seen.extend([x.data_ptr(), out.data_ptr()])
        return torch.neg(x, out=out)

    x = random((2, 3))
    negate = mode(on_torch(f))
    run(negate, x)  # The first call gets a copy.
    y = run(negate, x)
    assert_close(y, -x)
    assert seen[2:] == [x.unsafe_buffer_pointer(), y.unsafe_buffer_pointer()]


@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_rules(method, jacobian):
    f = on_torch(lambda x, out: torch.sin(x, out=out), vmap_method=method)
    f.def_jvp(lambda p, t, out: torch.mul(p.x.cos(), t.x, out=out))
    f.def_vjp(lambda p, ct: p.x.cos() * ct)
    x = random((2, 3))
    assert_close(jax.vmap(jacobian(f))(x), jax.vmap(jacobian(jnp.sin))(x))


def test_parameters_that_require_gradients_and_autograd_inside_a_rule(on_gpu):
    weight = torch.nn.Parameter(torch.full((), 3.0, device="cuda" if on_gpu else "cpu"))
    f = on_torch(lambda x, out: torch.mul(x * x, weight, out=out))
    f.def_vjp(lambda p, ct: torch.func.vjp(lambda x: x * x * weight, p.x)[1](ct))
    assert_close(jax.value_and_grad(f)(2.0), (jnp.float32(12), jnp.float32(12)))


def test_inplace_fortran_order_and_zero_out():
    def f(u, out):
        assert u.T.is_contiguous()
        out[0] += u.mul_(2)[0]

    u = random((2, 3))
    found = on_torch(f, "u", inplace="u", order="F", zero_out=True)(u)
    assert_close(found, ((2 * u).at[1].set(0), 2 * u))


@pytest.mark.parametrize("dtype", ["bool", "i1", "u4", "bfloat16", "float8_e5m2", "c8"])
@pytest.mark.parametrize("shape", [(), (0,), (3,)])
def test_dtypes(dtype, shape):
    x = jnp.ones(shape, dtype)
    if dtype == "float8_e5m2" and torch.__version__ < (2, 7):
        with pytest.raises(TypeError, match=r"which torch .* cannot hold"):
            on_torch(lambda x: x.clone())(x)
    else:
        assert on_torch(lambda x: x.clone())(x).tobytes() == x.tobytes()


def test_a_returned_conjugate_view_is_resolved():
    z = random(3, "c8")
    assert_close(on_torch(lambda z: z.conj())(z), z.conj())


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_out_that_pytorch_shrinks_is_an_error():
    with raises_in_call(CallbackError, r"resized or replaced out: its shape is now \(2,\)"):
        run(on_torch(lambda x, out: torch.neg(x, out=out), Type((5,), "f4")), random(2))


def test_a_kept_tensor():
    kept = []
    with raises_in_call(CallbackError, "kept a reference to x"):
        run(on_torch(lambda x: kept.append(x[1:]) or x), random(3))


def test_lowering_fails_with_the_remedy(monkeypatch):
    with pytest.raises(TypeError, match=r"float8_e3m4, which torch .*arrays='numpy'"):
        on_torch(lambda x: x)(jnp.ones(2, "float8_e3m4"))
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="extra torch"):
        on_torch(lambda x: x)(1.0)


def test_a_kept_tensor_and_its_remedies():
    kept = []

    def f(x):
        kept.append(x)
        return -x

    with raises_in_call(CallbackError, r"copy_inputs=True.*\.clone\(\)"):
        run(on_torch(f), random(3))
    assert_close(on_torch(f, copy_inputs=True)(random(3)), -random(3))
    assert_close(kept[1].cpu().numpy(), random(3))
