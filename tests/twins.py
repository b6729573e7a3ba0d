"""Compares a callback with what plain PyTorch gives on a copy of its module."""

import contextlib
import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcb

from support import assert_close

torch = pytest.importorskip("torch")
# The tests run side by side, on tiny tensors.
torch.set_num_threads(1)

X = np.float32([0.4, 1.3, 2.1])


def to_jax(tree):
    return jax.tree.map(lambda t: jnp.array(t.detach().cpu().resolve_conj().numpy()), tree)


def parameters_of(module):
    return to_jax(dict(module.named_parameters()))


def twin_of(module, shift=0.0):
    twin = copy.deepcopy(module)
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter += shift
    return twin


def gradient_of(loss, module):
    names, tensors = zip(*module.named_parameters(), strict=True)
    found = torch.autograd.grad(loss, tensors, materialize_grads=True)
    return to_jax(dict(zip(names, found, strict=True)))


def assert_like_a_first_call(net, pristine, shift=0.0, x=X):
    """In its value and its gradient, at parameters that are moved by `shift`."""
    twin = twin_of(pristine, shift)
    params, expected = parameters_of(twin), twin(torch.tensor(x))
    assert_close(net(params, x), to_jax(expected))
    found = jax.grad(lambda params: (net(params, x) ** 2).sum())(params)
    assert_close(found, gradient_of((expected**2).sum(), twin), 1e-4)


@contextlib.contextmanager
def refused(pattern):
    """By the trial, or when the call runs."""
    with pytest.raises((ValueError, jaxcb.CallbackError), match=pattern), jaxcb.original_errors():
        yield
