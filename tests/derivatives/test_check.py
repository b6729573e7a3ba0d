import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import buffer_callback, check

from cases import CASES
from support import Type, random


def elementwise(function, forward, reverse=None, **options):
    f = buffer_callback(lambda x: function(x), **options)
    f.def_jvp(lambda p, t: forward(p.x) * t.x)
    f.def_vjp(lambda p, ct: (reverse or forward)(p.x) * ct)
    return f


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_correct_rules_pass(name, dtype):
    f = CASES[name].make(adjoint=True, vmap_method="expand_dims")
    lines = str(check(f, random(4, dtype), y=random(4, dtype, 1))).splitlines()[1:]
    assert len(lines) >= 6
    assert all(line.startswith("  ok: ") for line in lines)


@pytest.mark.parametrize(
    ("function", "derivative", "x"),
    [
        (np.exp, np.exp, [1e-6, 0]),
        (np.exp, np.exp, [40, 41]),
        (np.log, np.reciprocal, [1e-8, 1e-7]),
        (np.sin, np.cos, [1000, 3000]),
        (np.sin, np.cos, 1.0),
        (np.abs, np.sign, [-1e-3, 5]),
        (lambda x: 100 + np.tanh(x), lambda x: np.cosh(x) ** -2, [0.5, -1]),
        (lambda x: np.sin(300 * x), lambda x: 300 * np.cos(300 * x), [0.3, 0.7]),
    ],
)
def test_float32_needs_no_tuning_and_a_wrong_sign_is_still_found(function, derivative, x):
    assert "inconclusive" not in str(check(elementwise(function, derivative), np.float32(x)))
    with pytest.raises(AssertionError, match=r"def_jvp in x disagrees with finite .* wrong sign"):
        check(elementwise(function, lambda x: -derivative(x)), np.float32(x))


def test_a_stationary_point_and_a_noisy_function_raise_no_alarm():
    check(elementwise(lambda x: x**3, lambda x: 3 * x * x), jnp.zeros(2))
    report = check(elementwise(lambda x: 1e6 + np.sin(x), np.cos), random(20))
    assert "inconclusive" in str(report)


def test_the_number_of_calls_does_not_grow_with_size():
    calls = []
    f = buffer_callback(lambda x: (calls.append(1), np.sin(x).sum())[1], Type((), "f4"))
    f.def_vjp(lambda p, ct: np.cos(p.x) * ct)
    assert "ok: def_vjp in x agrees with finite differences" in str(check(f, random(100_000)))
    assert len(calls) < 100


def test_a_jvp_and_a_vjp_that_disagree():
    with pytest.raises(AssertionError, match=r"def_vjp in x disagrees with def_jvp .* wrong sign"):
        check(elementwise(np.sin, np.cos, lambda x: -np.cos(x)), random(5))
    with pytest.raises(AssertionError, match=r"dot-product identity.* wrong or missing term"):
        check(elementwise(np.sin, np.cos, np.sin), 2 * random(5))


def test_a_wrong_factor():
    f = buffer_callback(lambda x: np.fft.fft(x))
    f.def_transpose(lambda y: np.fft.ifft(y), adjoint=True)
    with pytest.raises(AssertionError, match=r"def_transpose .* 0\.125 times the right value"):
        check(f, random(8, "c8"))


@pytest.mark.parametrize(
    ("rule", "adjoint", "message"),
    [
        (lambda y: -1j * y, False, "conjugate is missing.*adjoint=True"),
        (lambda y: (1 + 1j) * y, True, "conjugate too many"),
    ],
)
def test_conjugates(rule, adjoint, message):
    f = buffer_callback(lambda x: (adjoint + 1j) * x)
    f.def_transpose(rule, adjoint=adjoint)
    with pytest.raises(AssertionError, match=message):
        check(f, random(3, "c8"))


def test_a_conjugated_jvp():
    with pytest.raises(AssertionError, match=r"def_jvp .* conjugate"):
        check(elementwise(np.exp, lambda x: np.exp(x).conj()), random(3, "c8"))


def test_a_wrong_jax_jvp():
    f = buffer_callback(lambda x, y: x * y)
    f.def_jax_jvp(lambda p, t: t.x * p.y)
    with pytest.raises(AssertionError, match=r"def_jax_jvp in y .* gives zero"):
        check(f, random(3), random(3))


@pytest.mark.parametrize("function", [np.sin, lambda x: x + 1, np.abs])
def test_declared_linear_but_is_not(function):
    f = buffer_callback(lambda x: function(x))
    f.def_transpose(lambda y: y)
    with pytest.raises(AssertionError, match="declares it linear in x, but it is not"):
        check(f, 1e-3 * random(10))


def test_a_partly_written_output():
    def partly(x, out):
        out[:-1] = x[1:]

    with pytest.raises(AssertionError, match="wrote only part of out: element 4"):
        check(buffer_callback(partly), random(5))


@pytest.mark.parametrize("method", ["expand_dims", "broadcast_all"])
@pytest.mark.parametrize(
    "function", [lambda x: x / x.max(), lambda x: x[::-1], lambda x: x[[0, 1]]]
)
def test_a_wrong_vmap_method(method, function):
    with pytest.raises(AssertionError, match=f"vmap_method='{method}' promises"):
        check(buffer_callback(function, vmap_method=method), random(2))


def test_a_rule_that_does_not_batch():
    f = buffer_callback(lambda x: x[..., ::-1], vmap_method="expand_dims")
    f.def_transpose(lambda y: y[::-1])
    with pytest.raises(AssertionError, match="def_transpose under vmap"):
        check(f, random(4))


def test_an_impure_function():
    counter = itertools.count()
    with pytest.raises(AssertionError, match="not pure"):
        check(buffer_callback(lambda x: x + next(counter)), random(2))


def test_methods_statics_keys_integers_and_refs():
    class Model:
        @buffer_callback(inplace="u", static_argnames="power")
        def step(self, u, key, n, power, scale=1.0):
            u *= scale * n**power

        step.def_transpose(step)

    ref = jax.new_ref(jnp.ones(2))
    assert "linear in u" in str(check(Model().step, ref, jax.random.key(0), 2, power=3))
    assert ref[...].tolist() == [1, 1]


def test_an_effect_runs_once():
    calls = []
    log = buffer_callback(lambda x: calls.append(1), (), has_side_effect=True)
    assert "skipped" in str(check(log, 1.0))
    assert calls == [1]


def test_only_callbacks_are_checked():
    with pytest.raises(TypeError, match="check: got f="):
        check(np.sin, 1.0)
