"""Every kind of rule, under stacks of transformations, against jax.numpy."""

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cases
from support import VMAP_METHODS, assert_close, random
from transformations import (
    cond,
    jvp,
    jvp_in_y,
    scan,
    transposed_linearization,
    vjp,
    vjp_in_x,
    vmap_both,
    vmap_x,
    vmap_y,
)

CASES = cases.CASES | cases.WRAPPED_CASES


DERIVATIVES = [jvp, jvp_in_y, vjp, vjp_in_x, transposed_linearization]
STRUCTURES = [jax.jit, jax.checkpoint, vmap_both, vmap_x, vmap_y, scan, cond]


def compare(case, stack, shape=(2,), dtype="f4", **options):
    found, expected = case.make(**options), case.reference
    for transform in stack:
        found, expected = transform(found), transform(expected)
    x, y = random(shape, dtype), random(shape, dtype, seed=1)
    assert_close(found(x, y), jax.jit(expected)(x, y), rtol=1e-3)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("derivative", [jvp, vjp, transposed_linearization])
def test_first_derivatives_inside_and_outside_each_structure(derivative, structure):
    compare(CASES["rules"], [structure, derivative, structure])


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobians_with_an_unmapped_argument(name, method, jacobian):
    def of(f):
        return jacobian(jax.vmap(f, (0, None)), (0, 1))(random((3, 2)), random(2, seed=1))

    assert_close(of(CASES[name].make(vmap_method=method)), of(CASES[name].reference))


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].is_smooth])
@pytest.mark.parametrize("stack", [[jvp, jvp, vjp], [vjp, jvp, vjp], [vjp, vjp, vjp]])
def test_third_derivatives_with_complex_adjoints(name, stack):
    compare(CASES[name], [*stack, jax.jit], dtype="c8", adjoint=True)


@pytest.mark.sampled
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_derivatives_of_a_vjp_function(name, derivative):
    def of(f):
        return derivative(jax.vjp(f, random(2), random(2, seed=1))[1])(random(2, seed=2))

    assert_close(of(CASES[name].make()), of(CASES[name].reference))


@pytest.mark.parametrize("count", [30, pytest.param(300, marks=pytest.mark.exhaustive)])
def test_random_stacks(count):
    search = settings(max_examples=count, derandomize=True, deadline=None, database=None)
    search(given(st.data())(compare_a_random_stack))()


def compare_a_random_stack(data):
    case = CASES[data.draw(st.sampled_from(list(CASES)))]
    most = 2 if case.is_smooth else 1
    derivatives = data.draw(st.lists(st.sampled_from(DERIVATIVES), min_size=1, max_size=most))
    structures = data.draw(st.lists(st.sampled_from(STRUCTURES), max_size=3))
    options = {
        "shape": st.sampled_from([(), (0,), (3,), (2, 3), (3, 0), (0, 2)]),
        "dtype": st.sampled_from(["f4", "c8"]),
        "adjoint": st.booleans(),
        "vmap_method": st.sampled_from(VMAP_METHODS),
        "order": st.sampled_from(["C", "F", {"x": "F"}, {"out": "F"}]),
        "compute_dtype": st.sampled_from([None, "f8"]),
        "zero_out": st.booleans(),
        "signature": st.sampled_from([None, "(),()->()"]),
    }
    stack = data.draw(st.permutations(derivatives + structures))
    compare(case, stack, **data.draw(st.fixed_dictionaries(options)))
