import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import buffer_callback

from support import VMAP_METHODS, Type, address, assert_close, eager_and_jit, random, run


def decay(u, dt):
    u *= 1 - dt


step = buffer_callback(decay, inplace="u")


@eager_and_jit
@pytest.mark.parametrize("convert", [np.array, jnp.array])
def test_the_callers_array_is_unchanged(mode, convert):
    u = convert(np.ones(1024, "f4"))
    assert_close(mode(step)(u, 0.5), u / 2)
    assert_close(u, np.ones(1024, "f4"))


def test_a_later_use_sees_the_old_value():
    u = random(4)
    assert_close(jax.jit(lambda u: step(u + 1, 0.5) + (u + 1))(u), 1.5 * (u + 1))


def test_one_array_as_both_arguments():
    @buffer_callback(inplace="a")
    def add_reversed(a, b):
        for index in range(4):
            a[index] += b[3 - index]

    x = jnp.arange(4.0)
    assert_close(jax.jit(lambda x: add_reversed(x, x), donate_argnums=0)(x + 0), x + x[::-1])


@eager_and_jit
def test_several_arguments_and_a_result(mode):
    @buffer_callback(inplace=("b", "a"), result_shape_dtypes=Type((), "f4"))
    def f(a, b, out):
        a["x"][...] += 1
        b *= 2
        out[...] = b.sum()

    x = random(3)
    assert_close(mode(f)({"x": x}, x), (2 * x.sum(), (2 * x, {"x": x + 1})))


@pytest.mark.parametrize("method", VMAP_METHODS)
def test_an_unmapped_argument_is_updated_per_element(method):
    f = buffer_callback(
        lambda u, dt: decay(u, dt[..., None]),
        inplace="u",
        vmap_method=method,
        signature="(n),()->(n)",
    )
    u, dt = random(3), random(4)
    assert_close(jax.vmap(f, (None, 0))(u, dt), u * (1 - dt[:, None]))
    assert_close(f(u, dt), u * (1 - dt[:, None]))


@eager_and_jit
def test_a_ref_is_updated(mode):
    ref = jax.new_ref(jnp.ones(3))
    assert_close(mode(step)(ref, 0.5), jnp.full(3, 0.5, "f4"))
    assert_close(ref[...], jnp.full(3, 0.5, "f4"))
    assert_close(mode(buffer_callback(lambda x: -x))(ref), -ref[...])


def test_a_key_stays_a_key():
    @buffer_callback(inplace="key")
    def advance(key):
        key[1] += 1

    assert advance(jax.random.key(1)) == jax.random.key(2)


@eager_and_jit
def test_input_output_aliases(mode):
    @buffer_callback(input_output_aliases={1: 0})
    def accumulate(x, total, out):
        assert address(total) == address(out) or np.array_equal(total, out)
        out += x

    x = random(3)
    assert_close(mode(accumulate)(x, 2 * x), 3 * x)


def test_aliased_results_may_be_returned_swapped():
    swap = buffer_callback(lambda a, b: (b, a), ("a", "b"), input_output_aliases={0: 0, 1: 1})
    assert_close(swap(random(3), jnp.zeros(3)), (jnp.zeros(3), random(3)))


@pytest.fixture
def traced_step(request):
    if request.config.option.platform == "via-host":
        request.applymarker(pytest.mark.xfail(reason="the host route copies", strict=True))
    addresses = []

    @buffer_callback(inplace="u")
    def f(u):
        addresses.append(address(u))
        u += 1

    return f, addresses


def test_a_donated_call_copies_nothing(traced_step):
    f, addresses = traced_step
    u = jnp.zeros(10_000) + 0
    start = u.unsafe_buffer_pointer()
    u = run(jax.jit(f, donate_argnums=0), u)
    assert [*addresses, u.unsafe_buffer_pointer()] == [start] * 2


def test_an_inplace_scan_copies_nothing(traced_step):
    f, addresses = traced_step
    u = jnp.zeros(10_000) + 0
    start = u.unsafe_buffer_pointer()
    loop = jax.jit(
        lambda u: jax.lax.scan(lambda u, _: (f(u), None), u, length=5)[0], donate_argnums=0
    )
    u = run(loop, u)
    assert u[0] == 5
    assert [*addresses, u.unsafe_buffer_pointer()] == [start] * 6


def test_a_ref_under_jit_copies_nothing(traced_step):
    f, addresses = traced_step
    ref = jax.new_ref(jnp.zeros(10_000))
    start = ref.unsafe_buffer_pointer()
    jax.jit(lambda ref: (f(ref), None)[1])(ref)
    assert ref[0] == 1
    assert addresses == [start]


@pytest.mark.cpu_only
def test_inputs_and_results_are_xlas_own_buffers():
    seen = []

    @buffer_callback
    def f(x, out):
        seen.extend([address(x), address(out)])
        out[...] = x

    x = random(10_000)
    first, second = run(f, x), run(f, x)
    assert seen[0] != x.unsafe_buffer_pointer()
    assert seen[1:] == [array.unsafe_buffer_pointer() for array in (first, x, second)]


def test_one_ref_cannot_take_two_updates():
    both = buffer_callback(lambda u, v: None, inplace=("u", "v"))
    ref = jax.new_ref(jnp.ones(2))
    with pytest.raises(ValueError, match="u and v are the same Ref"):
        jax.jit(lambda: both(ref, ref))()
