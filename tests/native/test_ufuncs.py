"""Ufuncs, whose inner loops the handler calls with no Python."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxcb import buffer_callback
from jaxcb._model.functions import PythonFunction
from jaxcb._model.nodes import Group, Operand, Output
from jaxcb._model.operation import Call, Callee, Port
from jaxcb._routes.python import python_route
from jaxcb._routes.route import CallOwner, CallSite, make_plan
from jaxcb._routes.ufunc import ufunc_route

from support import JAX_ERRORS, VMAP_METHODS, assert_close, raises_in_call, random, run

pytestmark = pytest.mark.cpu_only

UFUNCS = {
    f"{module.__name__}.{value.__name__}": value
    for module in (np, scipy.special)
    for value in vars(module).values()
    if isinstance(value, np.ufunc) and value.signature is None
}
SHAPES = [(2, 1, 9), (1, 3, 9), (2, 3, 1)]


def values(dtype, shape, seed, is_wild):
    generator = np.random.default_rng(seed)
    found = generator.uniform(0.1, 2.9, shape) + 1j * generator.uniform(0, 1, shape)
    if is_wild:
        found = np.round(found.real - 1.5) * generator.choice([1, 1, 3], shape) + 0j
    return (
        found if dtype.kind == "c" else found.real.astype(int if dtype.kind in "biu" else float)
    ).astype(dtype)


def outcome(function):
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="warn"):
        warnings.simplefilter("always")
        failure = function()
    return bool(failure), {(warning.category, str(warning.message)) for warning in caught}


def compare(ufunc, dtypes, is_wild):
    """Through the plan alone, since compiling thousands of programs would take minutes."""
    shapes = [SHAPES[index % 3] for index in range(ufunc.nin)]
    inputs = [values(dtypes[i], shape, i, is_wild) for i, shape in enumerate(shapes)]
    shape = np.broadcast_shapes(*shapes)
    found, expected = ([np.zeros(shape, dtype) for dtype in dtypes[ufunc.nin :]] for _ in "ab")
    outputs = tuple(map(Output, range(ufunc.nout)))
    call = Call(
        Callee(ufunc.__name__, PythonFunction(ufunc), "auto", "expand_dims", None, False, ()),
        tuple(Port("x", (), dtype) for dtype in dtypes[: ufunc.nin]),
        tuple(Port("out", (), dtype) for dtype in dtypes[ufunc.nin :]),
        tuple(map(Operand, range(ufunc.nin))),
        (),
        Group(outputs) if ufunc.nout > 1 else outputs[0],
        x64=True,
    )
    site = CallSite(call, CallOwner(call), "cpu", batch_rank=3, loop_rank=0, batches=shapes)
    if (route := ufunc_route(site, python_route(site))) is None:
        return False
    handler = make_plan(site, route)

    def from_python():
        try:
            ufunc(*inputs, out=tuple(expected))
        except ValueError as error:
            return error

    buffers = [(array.ctypes.data, array.shape) for array in (*inputs, *found)]
    has_failed, _ = directly = outcome(lambda: handler(buffers))
    assert directly == outcome(from_python), dtypes
    for a, b in zip(found, expected, strict=True) if not has_failed else ():
        # NumPy's vector code for these rounds by the strides that its iterator happens to choose.
        if ufunc in (np.power, np.arctan2) or (
            ufunc in (np.multiply, np.square) and a.dtype.kind == "c"
        ):
            np.testing.assert_allclose(a, b, 1e-3 if a.itemsize == 2 else 1e-6)
        else:
            np.testing.assert_array_equal(a, b, str(dtypes))
    return True


@pytest.mark.parametrize("module", ["numpy", "scipy"])
@pytest.mark.parametrize("is_wild", [False, True])
def test_every_loop_gives_the_values_and_warnings_of_a_call_from_python(module, is_wild):
    faults, direct, names = {}, set(), [name for name in UFUNCS if name.startswith(module)]
    if is_wild:  # Some of SciPy's spheroidal functions never return outside their domain.
        names = [name for name in names if ".obl_" not in name and ".pro_" not in name]
    for name in names:
        for codes in UFUNCS[name].types:
            if set(codes) <= set("?bBhHiIlLefdFD->"):
                try:
                    dtypes = list(map(np.dtype, codes.replace("->", "")))
                    direct |= {name} if compare(UFUNCS[name], dtypes, is_wild) else set()
                except AssertionError as error:
                    faults[name] = str(error)[:300]
    assert not faults
    assert len(direct) > 0.9 * len(names)


@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize("shapes", [((), ()), ((0, 2), (2,)), ((70, 1, 5), (3, 5)), ((999,), ())])
def test_broadcasting(method, shapes):
    x, y = random(shapes[0]), random(shapes[1], seed=1)
    found = jax.vmap(buffer_callback(np.divmod, vmap_method=method), (0, None))(
        jnp.stack([x, -x]), y
    )
    assert_close(
        found,
        tuple(
            map(
                np.stack,
                zip(
                    np.divmod(np.array(x), np.array(y)),
                    np.divmod(-np.array(x), np.array(y)),
                    strict=True,
                ),
            )
        ),
    )


@pytest.fixture
def inline():
    """Error settings belong to a thread, so the call must be made on this one."""
    return lambda f, *args: run(f, *jax.block_until_ready(args))


@pytest.mark.parametrize("method", ["expand_dims", "parallel"])
def test_floating_point_errors(method, inline):
    log, x = buffer_callback(np.log, vmap_method=method), jnp.ones(40).at[37].set(0)
    with pytest.warns(RuntimeWarning, match="divide by zero encountered in log"):
        inline(log, x)
    with np.errstate(divide="ignore"):
        assert inline(log, x)[37] == -np.inf
    with raises_in_call(RuntimeWarning, "divide by zero"):
        inline(log, x)


def test_errstate_raises(inline):
    with np.errstate(invalid="raise"), raises_in_call(FloatingPointError, "invalid value"):
        inline(buffer_callback(np.sqrt), -jnp.ones(3))
    gamma = buffer_callback(scipy.special.gammaln)
    with scipy.special.errstate(singular="raise"):  # noqa: SIM117
        with raises_in_call(scipy.special.SpecialFunctionError, "singularity"):
            inline(gamma, jnp.zeros(3))
    assert inline(gamma, jnp.zeros(3))[0] == np.inf


def test_scipys_errstate_raises_for_any_element_of_a_parallel_batch(inline):
    gamma = buffer_callback(scipy.special.gammaln, vmap_method="parallel")
    for singular in range(0, 4000, 250):
        x = np.ones(4000, "f4")
        x[singular] = 0
        with scipy.special.errstate(singular="raise"):  # noqa: SIM117
            with raises_in_call(scipy.special.SpecialFunctionError, "singularity"):
                inline(gamma, x)


def test_an_exception_from_a_loop_names_its_element():
    power = buffer_callback(np.power, vmap_method="sequential")
    with pytest.raises(JAX_ERRORS, match=r"(?s)on batch element 2 .*negative integer powers"):
        run(power, 2, jnp.array([1, 2, -1]))
