"""What only the accelerators' route through the host, or another jaxlib, would show."""

import ctypes

import jax
import numpy as np
import pytest

import jaxcb
from jaxcb._lowering import lowering, via_host

from support import raises_in_call, run

pytestmark = pytest.mark.cpu_only


def test_the_device_of_host_code_is_right_or_an_error(monkeypatch):
    monkeypatch.setattr(via_host, "is_needed", lambda call, platform: True)

    def where(x):
        return np.float32(jaxcb.context().device_id + len(jaxcb.context().index))

    x = jax.device_put(1.0, jax.devices()[2])
    assert jaxcb.buffer_callback(where, sharding=x.sharding)(x) == 2
    with raises_in_call(RuntimeError, "device_id is unknown.* sharding="):
        run(jaxcb.buffer_callback(where), 1.0)


def test_a_handler_of_a_version_that_jaxlib_has_dropped_names_the_remedy():
    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    def handler(call_frame):
        """Leaves the version that XLA asks for at 0.0."""

    with pytest.raises(ImportError, match=r"(?s)refuses its handler.*version.*no-build-isolation"):
        lowering.register("jaxcb_outdated", jax.ffi.pycapsule(handler), "cpu")
