import gc
import traceback
import weakref

import jax
import jax.numpy as jnp
import pytest

import jaxcb
from jaxcb import CallbackError, buffer_callback

from support import (
    JAX_ERRORS,
    assert_close,
    eager_and_jit,
    raises_in_call,
    random,
    run,
    run_forked,
    run_script,
)


class Diverged(Exception):
    pass


@buffer_callback
def fragile(x, out):
    if (x < 0).any():
        raise Diverged("negative input", x)
    out[...] = x


@eager_and_jit
def test_only_that_computation_fails(mode):
    f = mode(fragile)
    for _ in range(3):
        with pytest.raises(
            JAX_ERRORS, match=r"(?s)fragile failed.*Traceback.*in fragile.*Diverged"
        ):
            run(f, -1.0)
        assert f(1.0) == 1


@eager_and_jit
@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap], ids=["plain", "vmap"])
@pytest.mark.parametrize(("flag", "bad"), [(jax.debug_nans, "nan"), (jax.debug_infs, "inf")])
def test_jax_blames_the_function_for_an_invalid_value(mode, transform, flag, bad):
    @buffer_callback
    def spoil(x, out):
        out[...] = float(bad)

    with flag(True):
        for _ in range(2):
            with pytest.raises(FloatingPointError, match=rf"\({bad}\) encountered in spoil"):
                run(mode(transform(spoil)), jnp.ones(2))


def test_the_error_names_the_element():
    with pytest.raises(JAX_ERRORS, match=r"batch element \(1, 2\)"):
        run(jax.vmap(jax.vmap(fragile)), jnp.ones((2, 3)).at[1, 2].set(-1))


@pytest.mark.parametrize(
    "error", [Diverged("\0 \udc80 é"), SystemExit(3), StopIteration(), MemoryError()]
)
def test_original_errors_gives_the_same_object(error):
    def fail(x):
        raise error

    f = jax.jit(buffer_callback(fail))
    for _ in range(2):
        with pytest.raises(type(error)) as caught, jaxcb.original_errors():
            run(f, 1.0)
        assert caught.value is error
        assert "fail" in [frame.name for frame in traceback.extract_tb(error.__traceback__)]


def test_original_errors_leaves_other_errors_alone():
    with pytest.raises(ValueError, match="unrelated"), jaxcb.original_errors():
        raise ValueError("unrelated")


def test_an_exception_that_cannot_be_printed():
    class Broken(Exception):
        def __str__(self):
            raise TypeError

    def fail(x):
        raise Broken

    with pytest.raises(JAX_ERRORS, match="Broken"):
        run(buffer_callback(fail), 1.0)


@pytest.mark.cpu_only
def test_the_traceback_and_arguments_hold_copies():
    with raises_in_call(Diverged, "negative") as caught:
        run(jax.jit(lambda x: fragile(x - 2)), random(1000))
    *_, (frame, _) = traceback.walk_tb(caught.value.__traceback__)
    for array in (caught.value.args[1], frame.f_locals["x"]):
        assert array.base.flags.owndata
        assert_close(array, random(1000) - 2)


@pytest.mark.cpu_only
def test_printing_locals_touches_no_freed_memory():
    # Large enough that freeing it unmaps it, so that a stale pointer would be fatal.
    run_script("""
        import traceback
        class Holder:
            def __init__(self, array):
                self.array = array
            def __repr__(self):
                return repr(self.array)

        def inner(holder):
            raise ValueError(holder.array[:3])

        @jaxcb.buffer_callback
        def f(x, out):
            tail, parts, view = x[5:], {"out": [out[::2]]}, memoryview(x)
            try:
                inner(Holder(x[1:]))
            except ValueError as error:
                raise KeyError(tail[:2]) from error

        try:
            with jaxcb.original_errors():
                jax.jit(lambda: f(jnp.arange(12e6)).sum())().block_until_ready()
        except KeyError as error:
            caught = error
        jax.clear_caches(), gc.collect()
        report = traceback.TracebackException.from_exception(caught, capture_locals=True)
        assert "ValueError: [1. 2. 3.]" in "".join(report.format())
        assert caught.args[0].tolist() == [5, 6]
    """)


def test_errors_that_nobody_collects_do_not_pile_up():
    alive = weakref.WeakSet()

    def fail(x):
        alive.add(error := Diverged())
        raise error

    f = buffer_callback(fail)
    for _ in range(200):
        with pytest.raises(JAX_ERRORS):
            run(f, 1.0)
    gc.collect()
    assert len(alive) <= 32


def test_calling_a_callback_inside_one():
    outer = buffer_callback(lambda x: fragile(x))
    with raises_in_call(CallbackError, r"Call fragile\.__wrapped__"):
        run(outer, 1.0)
    through_wrapped = buffer_callback(lambda x, out: fragile.__wrapped__(x, out))
    assert_close(through_wrapped(random(2)), random(2))


def test_debug_reports_a_jax_call_and_does_not_hang():
    code = """
        from jax.sharding import PartitionSpec as P
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "i")
        double, held = jax.jit(lambda x: 2 * x), jnp.ones(2)
        double(held), double(held)
        for function in (lambda x: np.asarray(jnp.sin(x)), lambda x: np.asarray(double(held))):
            f = jaxcb.buffer_callback(function)
            for program, x in [
                (jax.shard_map(f, mesh=mesh, in_specs=P("i"), out_specs=P("i")), np.ones(4, "f4")),
                (lambda x: jax.lax.fori_loop(0, 1000, lambda i, x: f(x), x), np.ones(2, "f4")),
            ]:
                try:
                    with jaxcb.debug(), jaxcb.original_errors():
                        jax.jit(program)(x).block_until_ready()
                except jaxcb.CallbackError as error:
                    print(error)
    """
    assert run_forked(code, jax_platforms="cpu").count("called JAX, which can hang") == 4


def test_ctrl_c_reaches_the_program():
    code = """
        import itertools, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        functions = np.negative, lambda x, out: (np.negative(x, out=out), None)[1]
        for function, size in itertools.product(functions, [4, 100_000]):
            f, x = jaxcb.buffer_callback(function), jnp.ones(size)
            loop = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda i, x: f(x), x))
            loop(x, 1).block_until_ready()
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                for _ in range(3):
                    try:
                        loop(x, 2**31 - 1).block_until_ready()
                    except Exception:
                        pass
            except KeyboardInterrupt:
                print("interrupted")
    """
    assert run_forked(code, jax_platforms="cpu") == "interrupted\n" * 4
