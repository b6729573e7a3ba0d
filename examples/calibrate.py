"""Calibrates a pure-Python epidemic model by ensemble Kalman inversion, on all cores."""

import math
import os
from concurrent.futures import BrokenExecutor

import jax
import jax.numpy as jnp

import jaxcb

WEEKS, STEPS_PER_WEEK, MEMBERS, NOISE = 10, 5000, 48, 0.002


@jaxcb.buffer_callback(
    signature="(k)->(10)",
    executor=jaxcb.ProcessPool(),
    nan_on=(OverflowError, BrokenExecutor),
    progress=True,
)
def infected(log_rates, out):
    contact, recovery = map(math.exp, log_rates)
    if contact > 8:
        raise OverflowError(f"the model is unstable at a contact rate of {contact:.1f}")
    if recovery > 50:
        os._exit(0)  # As Fortran's STOP would.
    susceptible, ill = 0.99, 0.01
    for week in range(WEEKS):
        for _ in range(STEPS_PER_WEEK):
            new = contact * susceptible * ill / STEPS_PER_WEEK
            susceptible, ill = susceptible - new, ill + new - recovery * ill / STEPS_PER_WEEK
        out[week] = ill


@jax.jit
def update(members, observed, key):
    predicted = infected(members)
    # A member that has failed starts again from the best one.
    has_failed = jnp.isnan(predicted).any(1, keepdims=True)
    best = jnp.nanargmin(((predicted - observed) ** 2).sum(1))
    members = jnp.where(has_failed, members[best], members)
    predicted = jnp.where(has_failed, predicted[best], predicted)

    covariance = jnp.cov(members.T, predicted.T)
    gain = covariance[:2, 2:] @ jnp.linalg.inv(covariance[2:, 2:] + NOISE**2 * jnp.eye(WEEKS))
    perturbed = observed + NOISE * jax.random.normal(key, predicted.shape)
    return members + (perturbed - predicted) @ gain.T


if __name__ == "__main__":
    truth = jnp.array([1.5, 0.5])
    observed = infected(jnp.log(truth))
    members = 0.5 * jax.random.normal(jax.random.key(0), (MEMBERS, 2))
    members = members.at[0, 0].set(math.log(10)).at[30, 1].set(math.log(100))
    for key in jax.random.split(jax.random.key(1), 4):
        members = update(members, observed, key)
    estimate = jnp.exp(members.mean(0))
    print(f"estimated rates {estimate}, true rates {truth}")
    assert jnp.allclose(estimate, truth, rtol=0.05)
