import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcb
from jaxcb import buffer_callback

from cases import CASES
from support import JAX_ERRORS, VMAP_METHODS, Type, assert_close, eager_and_jit, hlo, random, run

pytestmark = pytest.mark.cpu_only


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def axis_type(request):
    return request.param


@pytest.fixture
def mesh(axis_type):
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("i",), (axis_type,))):
        yield mesh


@pytest.fixture
def grid(axis_type):
    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("i", "j"), (axis_type,) * 2)):
        yield mesh


def put(x, *spec):
    return jax.device_put(x, P(*spec))


def counting(function, **options):
    sizes = []

    def counted(*args):
        sizes.append(args[0].size)
        return function(*args)

    return buffer_callback(counted, **options), sizes


@pytest.mark.sampled
@eager_and_jit
@pytest.mark.usefixtures("mesh")
@pytest.mark.parametrize("name", [*CASES, "finite_difference"])
def test_shard_map_sums_the_gradient_of_a_replicated_parameter(mode, name):
    case = CASES.get(name, CASES["bilinear"])
    f = case.make(signature="(),()->()")
    if name == "finite_difference":
        f = buffer_callback(np.multiply, compute_dtype="f8")
        f.def_finite_difference()

    def derivatives(f, mode):
        sharded = jax.shard_map(f, in_specs=(P("i"), P()), out_specs=P("i"))
        args = put(jnp.arange(1.0, 9), "i"), jnp.float32(2)
        gradient = jax.grad(lambda x, w: sharded(x, w).sum(), (0, 1))
        return mode(gradient)(*args), mode(
            lambda *args: jax.jvp(sharded, args, (args[0] * 3, args[1]))
        )(*args)

    assert_close(derivatives(f, mode), derivatives(case.reference, jax.jit))


@pytest.mark.usefixtures("mesh")
def test_the_gradient_is_28():
    scale = buffer_callback(lambda x, w: x * w)
    scale.def_vjp(lambda p, ct: (ct * p.w, (ct * p.x).sum()))
    sharded = jax.shard_map(scale, in_specs=(P("i"), P()), out_specs=P("i"))
    assert jax.jit(jax.grad(lambda w, x: sharded(x, w).sum()))(1.0, put(jnp.arange(8.0), "i")) == 28


@pytest.mark.usefixtures("grid")
def test_varying_axes_propagate_and_scan_carries_type_check():
    add = buffer_callback(lambda x, y: x + y)

    @jax.shard_map(in_specs=(P("i"), P("j")), out_specs=(P("i"), P(("i", "j")), P()))
    def f(x, y):
        assert jax.typeof(add(x, y)).manual_axis_type.varying == {"i", "j"}
        return (
            jax.lax.scan(lambda c, _: (add(c, 1.0), None), x, length=3)[0],
            add(x, y),
            add(1.0, 2.0),
        )

    x = jnp.arange(2.0)
    expected = x + 3, jnp.array([0.0, 1, 1, 2]), jnp.float32(3)
    assert_close(jax.jit(f)(put(x, "i"), put(x, "j")), expected)


@pytest.mark.usefixtures("mesh")
def test_each_shard_sees_its_own_data_and_device():
    f = buffer_callback(lambda x: x * 10 + jaxcb.context().device_id, Type((1,), "i4"))
    sharded = jax.jit(jax.shard_map(f, in_specs=P("i"), out_specs=P("i")))
    assert sharded(put(jnp.arange(4), "i")).tolist() == [0, 11, 22, 33]


@pytest.mark.usefixtures("grid")
def test_a_partly_manual_mesh():
    f = buffer_callback(np.negative)
    sharded = jax.jit(jax.shard_map(f, in_specs=P("i"), out_specs=P("i"), axis_names={"i"}))
    x = random((4, 6))
    assert_close(sharded(put(x, "i", "j")), -x)


@pytest.mark.sampled
@pytest.mark.usefixtures("mesh")
@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize("source", ["vmap", "signature"])
def test_batch_axes_stay_partitioned_in_rules_too(method, source):
    signature = "(n),(n)->(n)" if source == "signature" else None
    f, sizes = counting(lambda x, w: np.sin(x) * w, vmap_method=method, signature=signature)

    @f.def_vjp
    def _(primals, cotangent):
        x, w = primals
        sizes.append(x.size)
        return np.cos(x) * w * cotangent, np.sin(x) * cotangent

    def program(f):
        batched = f if signature else jax.vmap(f, (0, None))
        return jax.value_and_grad(lambda x, w: (batched(x, w) ** 2).sum(), (0, 1))

    args = put(random((8, 3)), "i"), random(3)
    found = jax.jit(program(f))(*args)
    assert_close(found, jax.jit(program(lambda x, w: jnp.sin(x) * w))(*args))
    assert sum(sizes) == 2 * 8 * 3
    assert found[1][0].sharding.is_equivalent_to(args[0].sharding, 2)
    assert "all-gather" not in hlo(program(f), *args)


@eager_and_jit
@pytest.mark.usefixtures("grid")
@pytest.mark.parametrize("spec", [("i", "j"), ("j", "i"), (("j", "i"),), (None, "j")])
def test_a_ufunc_on_two_mesh_axes(mode, spec):
    subtract = buffer_callback(np.subtract)
    x, row = put(random((4, 6)), *spec), random(6)
    result = mode(subtract)(x, row)
    assert_close(result, np.asarray(x) - np.asarray(row))
    assert result.sharding.is_equivalent_to(x.sharding, 2)
    assert "all-gather" not in hlo(subtract, x, row)


@pytest.mark.sampled
@eager_and_jit
@pytest.mark.usefixtures("grid")
def test_a_sharded_core_axis_gives_the_right_answer(mode):
    f = buffer_callback(lambda x: np.cumsum(x), signature="(n)->(n)")
    f.def_transpose(lambda y: np.cumsum(y[::-1])[::-1])
    x = random((4, 6))
    for value, spec in [(x, ("i", "j")), (x[0], ("j",))]:
        found = mode(lambda x: (f(x), jax.grad(lambda x: (f(x) ** 2).sum())(x)))(put(value, *spec))
        gradient = jax.grad(lambda x: (x.cumsum(-1) ** 2).sum())(value)
        assert_close(found, (value.cumsum(-1), gradient))


@pytest.mark.usefixtures("mesh")
def test_a_donated_sharded_batch_is_updated_in_place():
    addresses = []

    @buffer_callback(inplace="u", signature="(m,n)->(m,n)", order="C")
    def step(u):
        addresses.append(u.ctypes.data)
        u += 1

    u = put(jnp.zeros((4, 30, 30)), "i") + 0
    before = sorted(shard.data.unsafe_buffer_pointer() for shard in u.addressable_shards)
    assert (jax.jit(step, donate_argnums=0)(u) == 1).all()
    assert sorted(addresses) == before


@pytest.mark.usefixtures("mesh")
def test_fortran_order_compute_dtype_and_several_results():
    @buffer_callback(signature="(m,n)->(n,m),()", order="F", compute_dtype="f8")
    def f(x, out):
        assert (x.dtype, x.flags.f_contiguous) == ("f8", True)
        out[0][...], out[1][...] = x.T, x.sum()

    x = random((8, 2, 3))
    assert_close(jax.jit(f)(put(x, "i")), (x.mT, x.sum((1, 2))))


def test_the_function_never_sees_padding():
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
    f, _ = counting(lambda x: np.log(x) if x > 0 else pytest.fail("It got padding."))

    @jax.jit
    def program(x):
        return jax.vmap(f)(jax.lax.with_sharding_constraint(x[:7], NamedSharding(mesh, P("i"))))

    x = jax.device_put(random(8), NamedSharding(mesh, P("i")))
    assert_close(program(x), jnp.log(random(8)[:7]))


@pytest.mark.usefixtures("mesh")
@pytest.mark.parametrize("option", ["has_side_effect", "ordered"])
def test_an_effect_happens_once_or_once_per_shard(option):
    shapes = []
    log = buffer_callback(lambda x: shapes.append(x.shape), (), **{option: True})
    x = put(random(8), "i")
    jax.jit(log)(x)
    jax.effects_barrier()
    assert shapes == [(8,)]
    jax.jit(jax.vmap(log))(x)
    jax.jit(jax.shard_map(log, in_specs=P("i"), out_specs=()))(x)
    jax.effects_barrier()
    assert sorted(shapes) == [()] * 8 + [(2,)] * 4 + [(8,)]


@eager_and_jit
def test_an_effect_with_no_mesh_in_context(mode, axis_type):
    calls = []
    f = buffer_callback(lambda x: calls.append(1) or -x, has_side_effect=True)
    x = jax.device_put(random(8), NamedSharding(jax.make_mesh((4,), ("i",), (axis_type,)), P("i")))
    assert_close(mode(f)(x), -x)
    assert calls == [1]


@pytest.mark.usefixtures("grid")
@pytest.mark.parametrize("dtype", ["f4", "c8", "bool", "bfloat16"])
def test_an_effects_result_reaches_every_device_bit_for_bit(dtype):
    value = np.array([-0.0, 1e-40, np.nan, 3]).astype(dtype)
    read = buffer_callback(lambda x: (value, value[0]), (value, value[0]), has_side_effect=True)
    vector, scalar = jax.jit(read)(put(random((2, 2)), "i", "j"))
    for found, expected in [(vector, value), (scalar, value[0])]:
        shards = [np.asarray(shard.data).tobytes() for shard in found.addressable_shards]
        assert shards == [expected.tobytes()] * 4


@pytest.mark.usefixtures("mesh")
def test_ordered_effects_on_several_devices():
    entries = []
    log = buffer_callback(lambda x: (entries.append(x.sum()), x)[1], ordered=True)
    x = put(jnp.ones(8), "i")
    assert_close(jax.jit(lambda x: log(2 * x) + log(x))(x), 3 * x)
    assert entries == [16, 8]


@pytest.mark.usefixtures("mesh")
def test_pure_callback_runs_on_the_device_that_it_is_given():
    devices = []

    def host(x):
        devices.append(jaxcb.context().device_id)
        return -x

    sharding = jax.sharding.make_single_device_sharding(jax.devices()[2])
    x = put(random(8), "i")
    assert_close(jax.jit(lambda x: jaxcb.pure_callback(host, x, x, sharding=sharding))(x), -x)
    assert devices == [2]


@pytest.mark.usefixtures("mesh")
def test_a_shards_error_is_logged_at_once(caplog):
    f = buffer_callback(lambda x: 1 / int(x[0]) * x)
    sharded = jax.jit(jax.shard_map(f, in_specs=P("i"), out_specs=P("i")))
    with caplog.at_level(logging.ERROR, "jaxcb"), pytest.raises(JAX_ERRORS, match="ZeroDivision"):
        run(sharded, put(jnp.arange(4.0), "i"))
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.cpu_only
@pytest.mark.parametrize("option", ["has_side_effect", "ordered"])
def test_an_effect_on_the_device_that_sharding_names(option):
    seen = []
    log = buffer_callback(
        lambda x: seen.append((jaxcb.context().device_id, x.tolist())),
        (),
        sharding=jax.NamedSharding(jax.sharding.Mesh(jax.devices()[2:3], "one"), jax.P()),
        **{option: True},
    )
    x = jax.device_put(
        jnp.arange(4.0), jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), P("i"))
    )
    jax.jit(lambda x: (log(x), x)[1])(x).block_until_ready()
    jax.effects_barrier()
    assert seen == [(2, [0, 1, 2, 3])]


def test_call_sites_that_repeat_follow_the_mesh_that_they_are_in(axis_type):
    double = buffer_callback(lambda x: 2 * x)
    x = jnp.arange(8.0)

    def twice(x):
        return double(double(x))

    def inside_and_outside(x):
        return twice(jax.shard_map(twice, in_specs=P("i"), out_specs=P("i"))(x))

    assert_close(jax.jit(twice)(x[:2]), 4 * x[:2])
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (axis_type,))):
        assert_close(jax.jit(inside_and_outside)(put(x, "i")), np.float32(16 * np.arange(8)))
    assert_close(jax.jit(twice)(x), 4 * x)
