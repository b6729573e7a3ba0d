"""What `check` says of finite differences, kinks, edges and NaN."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import buffer_callback, check

from black_box import METHODS, chain, recorded
from support import random, xp

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

BAND = abs(np.subtract.outer(range(40), range(40))) <= 1


def doubts(f, x):
    return [line for line in check(f, x).lines if not line.startswith("ok: ")]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("method", METHODS)
def test_right_options_pass_and_no_call_leaves_the_bounds(method, dtype):
    f, points = recorded(chain, method=method, sparsity=BAND, bounds=(0.75, 1.25))
    assert doubts(f, random(40, dtype).clip(0.75, 1.25)) == []
    assert 0.75 <= np.min(np.real(points)) <= np.max(np.real(points)) <= 1.25


@pytest.mark.parametrize(("entry", "dtype"), [((0, 1), "f8"), ((17, 17), "f4"), ((39, 38), "f8")])
def test_a_pattern_that_lacks_an_entry(entry, dtype):
    pattern = BAND.copy()
    pattern[entry] = False
    with pytest.raises(AssertionError, match=rf"lacks that entry. Add \({entry[0]}, {entry[1]}\)"):
        check(recorded(chain, sparsity=pattern)[0], random(40, dtype))


def test_the_pattern_of_an_exact_jvp_is_checked_and_the_unused_step_is_not():
    f, _ = recorded(lambda x: np.sin(x[::-1]), sparsity=np.eye(2)[::-1], scale=1e5)
    f.def_jvp(lambda p, t: (np.cos(p.x) * t.x)[::-1])
    assert doubts(f, random(2, float)) == []
    f.def_finite_difference(sparsity=np.eye(2))
    with pytest.raises(AssertionError, match="sparsity lacks that entry"):
        check(f, random(2, float))


@pytest.mark.parametrize(
    "function", [lambda x: x * np.abs(x), lambda x: x * x.conj(), lambda x: x + 0.01 * x.real]
)
def test_code_that_is_not_analytic(function):
    with pytest.raises(AssertionError, match="not analytic"):
        check(recorded(function, method="complex")[0], random(3, float))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("method", ["central", "forward"])
def test_a_derivative_that_is_zero_is_not_doubted(method, dtype):
    f, _ = recorded(lambda x: xp().stack([np.cos(x[0]), x[1] ** 3, 0 * x[2]]), method=method)
    assert doubts(f, jnp.array([np.pi, 0, 1], dtype)) == []


def test_a_kink_is_a_line_until_bounds_choose_a_side():
    def kinked(x):
        return x * x + 0.01 * np.abs(x - 1)

    x = jnp.array([3.0, 1.0])
    (line,) = doubts(recorded(kinked)[0], x)
    assert "kink" in line
    assert "bounds=" in line
    assert doubts(recorded(kinked, bounds=(1, None))[0], x) == []


def test_a_kink_does_not_condemn_an_exact_rule():
    f = buffer_callback(lambda x: np.maximum(x, 0))
    f.def_jvp(lambda p, t: (p.x > 0) * t.x)
    assert "kink" in doubts(f, 0.0)[0]


@pytest.mark.parametrize("root", [np.sqrt, math.sqrt])
def test_the_edge_of_a_domain(root):
    (line,) = doubts(recorded(lambda x: x * root(x) + x)[0], 0.0)
    assert "domain" in line
    assert "bounds=" in line


def test_a_rule_is_not_approved_by_differences_that_are_nan():
    f = buffer_callback(np.sqrt)
    f.def_jvp(lambda p, t: 0 * t.x)
    assert doubts(f, 0.0)[0].startswith("inconclusive: def_jvp")


@pytest.mark.parametrize("x", [[-1.0], [-1.0, 2.0]])
@pytest.mark.parametrize("rule", ["residual", "jacobian", "differences"])
def test_nothing_that_was_compared_with_nan_is_ok(rule, x):
    f = buffer_callback(lambda x: np.log(x))
    if rule == "residual":
        f.def_fwd(lambda x: (np.log(x), np.exp(-np.log(x))))
        f.def_jvp(lambda p, t, residual: residual * t.x)
        f.def_vjp(lambda p, ct, residual: residual * ct)
    elif rule == "jacobian":
        f.def_value_and_jacobian(lambda x: (np.log(x), xp().diag(1 / x)))
    else:
        f.def_finite_difference()
    assert doubts(f, jnp.array(x)) == [*check(f, jnp.array(x)).lines[1:]]


def test_linearity_is_not_approved_at_nan():
    f = buffer_callback(np.negative)
    f.def_transpose(f)
    assert any(line.startswith("inconclusive: whether linear") for line in doubts(f, np.nan))


def test_a_number_does_not_pass_for_nan():
    f = buffer_callback(lambda x: np.log(x))
    f.def_value_and_jacobian(lambda x: (np.log(abs(x)), 1 / x))
    with pytest.raises(AssertionError, match="gives another result than the function"):
        check(f, -1.0)
