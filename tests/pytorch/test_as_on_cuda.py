"""What PyTorch needs on CUDA, as far as its CPU build can show it."""

import contextlib

import jax.numpy as jnp
import pytest

from jaxcb import buffer_callback
from jaxcb.device.torch_arrays import Torch

import no_gpu
from support import assert_close, random

torch = pytest.importorskip("torch")


def test_the_backward_pass_stays_on_the_calling_thread(monkeypatch):
    for name in ("device", "stream", "ExternalStream"):
        monkeypatch.setattr(torch.cuda, name, lambda *args: contextlib.nullcontext())
    library = Torch(torch, on_device=True, over_numpy=False, records=True)
    with library.enter_scope(0, no_gpu.STREAM):
        assert not torch.autograd.is_multithreading_enabled()
    assert torch.autograd.is_multithreading_enabled()


def test_a_list_of_tensors_that_numpy_refuses_is_an_array():
    def extremes(x):
        with torch.enable_grad():
            return [[x.min() * torch.ones((), requires_grad=True), x.max()], (1.5, x[0])]

    x = random(3)
    expected = jnp.array([[x.min(), x.max()], [1.5, x[0]]])
    assert_close(buffer_callback(extremes, expected, arrays="torch")(x), expected)
