"""Functions that run JAX code. A test whose failure is a hang has a process of its own."""

import jax
import jax.numpy as jnp
import pytest

import jaxcb

from support import run_forked, run_script

MINIMIZE = """
    import warnings, scipy.optimize
    from jax.sharding import PartitionSpec as P
    warnings.simplefilter("error")
    jax.config.update("jax_num_cpu_devices", 4)

    weights = np.float32([1, 2, 3])
    objective = jax.jit(jax.value_and_grad(lambda x, c: jnp.sum(weights * (x - c) ** 2)))

    @jaxcb.buffer_callback(calls_jax=True, thread_safe=True, signature="(n)->(n)")
    def argmin(c):
        return scipy.optimize.minimize(objective, np.zeros(3), args=(c,), jac=True).x

    def check(program, c):
        for _ in range(3):
            np.testing.assert_allclose(program(c), c, atol=1e-3)
"""


def test_minimize_under_each_transformation():
    code = """
    c = jnp.arange(24.0).reshape(8, 3)
    check(argmin, c[0]), check(jax.jit(argmin), c), check(jax.jit(jax.vmap(argmin)), c)
    with jaxcb.debug():
        check(argmin, c[0])
    devices = jax.devices("cpu")
    check(jax.pmap(argmin, devices=devices), c[:4])
    with jax.set_mesh(jax.make_mesh((4,), ("i",), devices=devices)):
        mapped = jax.shard_map(argmin, in_specs=P("i"), out_specs=P("i"))
        for program in (mapped, jax.jit(mapped), jax.jit(argmin)):
            check(program, jax.device_put(np.asarray(c), P("i")))
    """
    run_forked(MINIMIZE + code)


def test_the_inner_code_may_have_callbacks_and_the_rules_may_use_jax():
    run_forked("""
        inner = jaxcb.buffer_callback(np.sin)
        outer = jaxcb.buffer_callback(lambda x: 2 * jax.jit(inner)(x), calls_jax=True)
        outer.def_vjp(lambda primals, cotangent: 2 * jnp.cos(primals.x) * cotangent)
        found = jax.jit(jax.vmap(jax.value_and_grad(outer)))(jnp.arange(3.0))
        np.testing.assert_allclose(found, [2 * np.sin([0, 1, 2]), 2 * np.cos([0, 1, 2])], 1e-6)
    """)


def test_calling_itself_is_an_error_and_no_hang():
    output = run_forked("""
        for call in (lambda x: f(x - 1), lambda x: compiled(x - 1)):
            f = jaxcb.buffer_callback(lambda x: call(x) if x > 0 else x, calls_jax=True)
            compiled = jax.jit(f)
            try:
                compiled(np.float32(2)).block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                print("thread_safe=True" in str(error))
    """)
    assert output == "True\n" * 2


def test_without_the_option_on_every_device():
    run_script(
        """
        import concurrent.futures, warnings
        warnings.simplefilter("error")
        jax.config.update("jax_num_cpu_devices", 4)
        total = jax.jit(lambda a: (a @ a).sum())
        ones, key = np.ones((300, 300), np.float32), jax.random.key(0)
        outside, committed = jnp.asarray(ones), jax.device_put(ones, jax.devices("cpu")[1])
        noise = jax.random.uniform(key, (300, 300)).sum()
        all_inside = threading.Barrier(4)

        pool = concurrent.futures.ThreadPoolExecutor(4)
        for options in ({}, {"calls_jax": True}, {"executor": pool}):
            for inner, expected in [
                (lambda x: total(ones * x), 300**3),
                (lambda x: total(outside * x), 300**3),
                (lambda x: total(committed * x), 300**3),
                (lambda x: jax.grad(lambda x: total(outside * x))(x), 2 * 300**3),
                (lambda x: jax.random.uniform(key, (300, 300)).sum(), noise),
            ]:
                f = jaxcb.buffer_callback(
                    lambda x: (all_inside.wait(), inner(x))[1], thread_safe=True, **options
                )
                np.testing.assert_allclose(jax.pmap(f)(jnp.ones(4)), expected, rtol=1e-3)
        """,
        JAX_PLATFORMS="cpu",
        PJRT_NPROC="2",
    )


@pytest.mark.cpu_only
def test_on_one_device_the_code_stays_on_the_main_backend():
    weights, devices = jnp.arange(4096.0), []

    @jax.jit
    @jaxcb.buffer_callback
    def weigh(x):
        product = jnp.asarray(x) * weights
        devices.append(product.device)
        return product

    for _ in range(3):
        assert (weigh(jnp.ones(4096)) == weights).all()
    assert set(devices) == {weights.device}
