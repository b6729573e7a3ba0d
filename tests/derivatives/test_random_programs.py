"""Random rules, options and transformations, against a twin in jax.numpy.

It compares the numbers, the points at which the function runs, and the residuals that stay alive.
`JAXCB_SEEDS=1000:3000 pytest <this file>` searches further.
"""

import concurrent.futures
import functools
import os
import pickle
import weakref
from random import Random

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxcb import buffer_callback

import recorded
import transformations as t
from support import VMAP_METHODS, assert_close, random, run

pytestmark = pytest.mark.usefixtures("x64")

SEEDS = range(*map(int, os.environ.get("JAXCB_SEEDS", "0:30").split(":")))
EXTRAS = ("executor", "nan_on", "declared again", "pickled")
#: More than the runs whose residuals are kept.
LATER_RUNS = 45

RULES = {
    "residual": lambda f: recorded.declare_residual(f, 1, ("forward", "reverse")),
    "residual in reverse": lambda f: (
        f.def_jvp(recorded.jvp),
        recorded.declare_residual(f, 1, ("reverse",)),
    ),
    "two def_fwd": lambda f: (
        recorded.declare_residual(f, 1, ("forward", "reverse")),
        recorded.declare_residual(f, -1, ("reverse",)),
    ),
    "jacobian": lambda f: f.def_value_and_jacobian(recorded.with_jacobian, wrt=("x", "y")),
    # Loops can feed sin a large value, at which it varies as fast as at 1.
    "differences": lambda f: f.def_finite_difference(scale=1),
}


def cond(f):
    """The predicate depends on the values, so under vmap both branches run."""
    return lambda x, y: lax.cond(x.sum() > y.sum(), lambda: f(x + 2, y + 2), lambda: x * y)


def switch(f):
    def switched(x, y):
        branches = [lambda: f(x + 3, y), lambda: jnp.sin(-x) * jnp.exp(-y), lambda: f(y * x, x + 4)]
        return lax.switch(jnp.int32(7 * x.sum()) % 3, branches)

    return switched


def while_loop(f):
    def looped(x, y):
        steps = 1 + jnp.int32(7 * x.sum()) % 2
        return lax.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, f(x, s[1])), (0, y))[1]

    return looped


def vmap_three(f):
    return lambda x, y: jax.vmap(f)(jnp.stack([x, y, x + 0.3]), jnp.stack([y, x, y - 0.3])).sum(0)


def jacrev(f):
    return lambda x, y: jax.jacrev(f)(x, y).sum(range(x.ndim))


def jacfwd(f):
    return lambda x, y: jax.jacfwd(f, 1)(x, y).sum(range(x.ndim))


def pulled_back_later(f, meanwhile):
    def pulled_back(x, y):
        pullback = jax.vjp(f, x, y)[1]
        first = pullback(x)[0]
        meanwhile()
        return first + pullback(y)[1]

    return pulled_back


FORWARD = [t.jvp, t.jvp_in_y, jacfwd]
REVERSE = [t.vjp, jacrev, t.transposed_linearization, pulled_back_later]
STRUCTURES = [jax.jit, jax.checkpoint, t.scan, cond, switch, while_loop]
STRUCTURES += [vmap_three, vmap_three, t.vmap_x]


def draw_stack(draw):
    """From the innermost transformation to the outermost."""
    derivative = draw.choice(FORWARD + REVERSE)
    inside, outside = (draw.choices(STRUCTURES, k=draw.randint(0, 2)) for _ in range(2))
    # JAX has no reverse mode for a while_loop.
    inside = [s for s in inside if derivative in FORWARD or s is not while_loop]
    return [*inside, derivative, *outside]


def transformed(f, stack, meanwhile):
    for transform in stack:
        f = transform(f, meanwhile) if transform is pulled_back_later else transform(f)
    return f


def assert_only_asked_points(step):
    found, asked = (
        np.unique(points, axis=0) for points in (recorded.points, recorded.twins_points)
    )
    for point in found:
        # XLA's threads are outside the x64 block, so the twin's record can be in float32.
        is_near = np.isclose(asked, point, rtol=1e-7, atol=step)
        assert is_near.all(1).any(), f"Nobody asked for {point}."


def assert_residuals_are_let_go(f):
    """Those of an idle thread wait for it, so only the threads that go on working count."""
    forward, one = jax.jit(lambda x: jax.vjp(f, x, x)), np.float64(1)
    earlier = weakref.WeakSet(recorded.tapes)
    for _ in range(LATER_RUNS):
        run(forward, one)
    working = {tape.thread for tape in recorded.tapes if tape not in earlier}
    assert not [tape for tape in earlier if tape.thread in working]
    assert len(recorded.tapes) - len(earlier) < LATER_RUNS


@pytest.fixture
def room_for_programs(seed):
    if seed % 200 == 199:  # The programs in JAX's caches would use up Linux's memory mappings.
        jax.clear_caches()


@pytest.mark.usefixtures("room_for_programs")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(seed):
    draw = Random(seed)
    rule, stack, method = draw.choice(list(RULES)), draw_stack(draw), draw.choice(VMAP_METHODS)
    signature, shape = draw.choice([None, "(),()->()"]), draw.choice([(), (2,)])
    extras = [extra for extra in EXTRAS if draw.random() < 0.3]
    print(rule, method, signature, shape, extras, [transform.__name__ for transform in stack])

    recorded.clear()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        f = buffer_callback(
            recorded.function,
            vmap_method=method,
            signature="(),()->()" if rule == "jacobian" else signature,
            executor=pool if "executor" in extras else None,
            nan_on=ArithmeticError if "nan_on" in extras else None,
        )
        RULES[rule](f)
        if "pickled" in extras:
            f = pickle.loads(cloudpickle.dumps(functools.wraps(f)(lambda: None))).__wrapped__

        def meanwhile():
            if "declared again" in extras and "residual" in rule:
                recorded.declare_residual(f, -1, ("forward", "reverse"))

        x, y = random(shape, "f8"), random(shape, "f8", seed=1)
        expected = run(jax.jit(transformed(recorded.twin, stack, lambda: None)), x, y)
        jax.effects_barrier()
        assert_close(run(transformed(f, stack, meanwhile), x, y), expected, 1e-6)
        assert_only_asked_points(1e-3 if rule == "differences" else 1e-9)
        if rule == "residual in reverse" and set(stack) & set(FORWARD):
            assert not recorded.tapes
        if recorded.tapes:
            assert_residuals_are_let_go(f)
