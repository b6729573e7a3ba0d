import re

import jaxcb

from support import run_script


def test_importing_starts_no_backend_and_loads_no_array_library():
    run_script("""
        from jax._src import xla_bridge
        jaxcb.buffer_callback(np.negative)
        assert not xla_bridge.backends_are_initialized()
        assert not {"cupy", "numba", "torch", "tqdm", "scipy.special"} & sys.modules.keys()
    """)


def test_importing_after_the_backend_has_started():
    code = """
        import jax
        jax.devices()
        import jaxcb
        f = jaxcb.buffer_callback(lambda x: -x)
        assert f(1.0) == -1
    """
    run_script(code, preamble="")


def test_public_names():
    names = (
        "buffer_callback pure_callback native_callback BufferCallback Buffer context memoize check "
        "debug original_errors CallbackError torch_callback ProcessPool"
    )
    assert sorted(jaxcb.__all__) == sorted(names.split())
    assert all(getattr(jaxcb, name).__doc__ for name in jaxcb.__all__)


def test_the_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", jaxcb.__version__)


def test_a_jax_that_lacks_private_names_stops_only_their_features():
    code = """
        import importlib, inspect, re
        import jax, numpy as np, pytest
        real_import = importlib.import_module
        def without_private_parts(name, *args):
            if name.startswith(("jax._src", "jax.experimental", "jaxlib.xla_client")):
                if "_compat" in inspect.currentframe().f_back.f_code.co_filename:
                    raise ImportError(name)
            return real_import(name, *args)
        importlib.import_module = without_private_parts

        import jaxcb
        assert not re.search(r"(from|import) jax._src", inspect.getsource(jaxcb._base._compat))
        f = jaxcb.buffer_callback(lambda x: 2 * x)
        f.def_fwd(lambda x: (2 * x, 2))
        f.def_vjp(lambda primals, cotangent, residual: residual * cotangent)
        for mode in (lambda f: f, jax.jit):
            assert mode(jax.vmap(jax.value_and_grad(f)))(np.ones(1, "f4")) == (2, 2)

        lacks = f"needs jax.*, which JAX {jax.__version__} lacks"
        with pytest.raises(NotImplementedError, match=f"side effects {lacks}"):
            jaxcb.buffer_callback(lambda x: x, ordered=True)(1.0)
        placed = jax.sharding.SingleDeviceSharding(jax.devices()[0])
        with pytest.raises(NotImplementedError, match=f"sharding= {lacks}"):
            jaxcb.buffer_callback(lambda x: x, sharding=placed)(1.0)
    """
    run_script(code, preamble="")
