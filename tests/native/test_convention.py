"""Which functions the handler can call on Apple's Arm, where narrow integers pack on the stack."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import buffer_callback
from jaxcb._routes import choice, convention

REGISTERS = [64] * 8


@pytest.mark.parametrize(
    ("bits", "expected"),
    [
        ([], False),
        ([64] * 30, False),
        ([8, 16, 32, 8, 8, 32, 32, 8], False),
        ([*REGISTERS[1:], 32, 32], False),
        ([*REGISTERS, 32], False),
        ([*REGISTERS, 8, 64, 16, 64, 32], False),
        ([*REGISTERS, 32, 32], True),
        ([*REGISTERS, 64, 8, 32, 64], True),
    ],
)
def test_only_narrow_neighbours_on_the_stack_share_a_word(bits, expected):
    assert convention.shares_a_word(bits, is_apple_arm=True) is expected
    assert not convention.shares_a_word(bits, is_apple_arm=False)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("numbers", "is_direct"),
    [((3, 2, 1), True), ((np.int32(3), 2, True), True), ((np.int32(3), 2.0, True), False)],
    ids=["words", "a word between", "only a float between"],
)
def test_a_numba_kernel_goes_through_python_only_if_it_has_such(numbers, is_direct, monkeypatch):
    @pytest.importorskip("numba").njit
    def kernel(x, a, b, c, out):
        out[0] = x[0] + 100 * a + 10 * b + c

    routes, build = [], choice.numba_route
    monkeypatch.setattr(convention, "IS_APPLE_ARM", True)
    monkeypatch.setattr(
        choice, "numba_route", lambda *args: routes.append(build(*args)) or routes[-1]
    )
    assert buffer_callback(kernel, static_argnums=(1, 2, 3))(jnp.zeros(1), *numbers) == 321
    assert [route is not None for route in routes] == [is_direct]
