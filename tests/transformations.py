"""Each takes an elementwise function of two arguments to another."""

import jax
import jax.numpy as jnp

from support import random


def like(x, seed):
    return random(x.shape, x.dtype, seed)


def jvp(f):
    return lambda x, y: jax.jvp(f, (x, y), (like(x, 2), like(y, 3)))[1]


def jvp_in_y(f):
    return lambda x, y: jax.jvp(lambda y: f(x, y), (y,), (like(y, 3),))[1]


def vjp(f):
    def pulled_back(x, y):
        result, pullback = jax.vjp(f, x, y)
        dx, dy = pullback(like(result, 4))
        return dx + 2 * dy

    return pulled_back


def vjp_in_x(f):
    return lambda x, y: jax.vjp(lambda x: f(x, y), x)[1](like(x, 4))[0]


def transposed_linearization(f):
    def transposed(x, y):
        result, linear = jax.linearize(f, x, y)
        return sum(jax.linear_transpose(linear, x, y)(like(result, 5)))

    return transposed


def vmap_both(f):
    return lambda x, y: jax.vmap(f)(jnp.stack([x, y]), jnp.stack([y, 2 * y])).sum(0)


def vmap_x(f):
    return lambda x, y: jax.vmap(f, (-1, None))(jnp.stack([x, 2 * x, y], -1), y).sum(0)


def vmap_y(f):
    return lambda x, y: jax.vmap(f, (None, 0))(x, y[None])[0]


def scan(f):
    return lambda x, y: jax.lax.scan(
        lambda c, s: (f(x * s, c), c), y, jnp.array([1.0, 0.75], x.dtype)
    )[0]


def cond(f):
    return lambda x, y: jax.lax.cond(x.real.sum() > 0, f, lambda x, y: 2 * f(y, x), x, y)
