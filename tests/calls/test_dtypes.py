import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcb
from jaxcb import buffer_callback

from support import Type, assert_close, eager_and_jit, run

NAMES = sorted(
    {np.dtype(kind).name for kind in vars(jnp).values() if isinstance(kind, type(jnp.float32))}
)
PACKED = [name for name in NAMES if name[-4:] in ("int1", "int2", "int4") or "_e" in name[6:8]]
PACKED = [name for name in PACKED if not name.startswith("float8")]
# JAX names these, but XLA's CPU compiler takes no operation on them.
NOT_COMPILED = ["complex32", "bcomplex32", "float8_e5m3fnu"]
WHOLE = [name for name in NAMES if name not in PACKED + NOT_COMPILED]

copy = buffer_callback(lambda x, out: np.copyto(out, x), arrays="numpy")


@pytest.mark.usefixtures("x64")
@pytest.mark.cpu_only
@pytest.mark.parametrize("name", WHOLE)
def test_every_bit_pattern_passes_through(name):
    dtype = np.dtype(name)
    data = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, 4096, np.uint8)
    x = data.view(dtype)
    for function in (copy, jax.vmap(copy), buffer_callback(lambda x: x)):
        result = np.asarray(function(x))
        assert (result.dtype, result.tobytes()) == (dtype, x.tobytes())
    with jaxcb.debug():
        assert np.asarray(jax.vmap(copy)(x)).tobytes() == x.tobytes()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", [name for name in WHOLE if np.dtype(name).isbuiltin == 1])
def test_numpys_own_dtypes_on_every_platform(name):
    x = jnp.arange(5).astype(name)
    assert_close(buffer_callback(lambda x: x[::-1])(x), x[::-1])


@pytest.mark.parametrize("name", [name for name in PACKED if "int1" in name or "float6" in name])
def test_types_of_one_or_six_bits_are_refused(name):
    with pytest.raises(TypeError, match=f"x has dtype {name}, which XLA packs"):
        jax.eval_shape(copy, Type((4,), name))
    with pytest.raises(TypeError, match=f"out has dtype {name}, which XLA packs"):
        buffer_callback(lambda out: None, Type((4,), name))()


@eager_and_jit
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3), (1,) * 20])
def test_0d_and_empty(mode, shape):
    negate = buffer_callback(lambda x, out: np.negative(x, out=out))
    x = jnp.ones(shape)
    assert_close(mode(negate)(x), -x)
    if shape:
        assert_close(mode(jax.vmap(negate))(x), -x)


@pytest.mark.exhaustive
@pytest.mark.cpu_only
def test_more_than_2_to_the_31_elements():
    size = 2**31 + 5

    @buffer_callback(result_shape_dtypes=Type((size,), "u1"), zero_out=True)
    def ends(out):
        out[0], out[-1] = 1, 2

    read = buffer_callback(lambda x: np.array([x[0], x[-1], x.size - 2**31]), Type((3,), "i4"))
    assert jax.jit(lambda: read(ends()))().tolist() == [1, 2, 5]


@pytest.mark.cpu_only
def test_elements_beyond_4_gib_of_a_batch():
    memory = mmap.mmap(-1, 3 * 2**31, mmap.MAP_PRIVATE)  # Pages that are only read take no room.
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    x = np.frombuffer(memory, "u1").reshape(3, -1)
    x[:, -1] = 4, 5, 6
    last = buffer_callback(lambda x: x[-1], Type((), "u1"))
    assert jax.jit(jax.vmap(last))(jnp.from_dlpack(x)).tolist() == [4, 5, 6]


@pytest.mark.usefixtures("x64")
@pytest.mark.cpu_only
@pytest.mark.parametrize("method", ["sequential", "parallel"])
def test_subnormals_are_not_flushed(method):
    f = buffer_callback(lambda x, out: np.log(x * 1e-10, out=out), vmap_method=method)
    x = np.full(64, 1e-300)
    np.testing.assert_array_equal(run(jax.jit(jax.vmap(f)), x), np.log(x * 1e-10))
