"""Seeds PyTorch's generators from a JAX key, and finds code that draws from them without one."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from jaxcb._base.errors import CallbackError
from jaxcb._torch import process

_CPU = torch.default_generator
_CPU_STATE = ctypes.c_char * _CPU.get_state().numel()


def generators() -> list[Any]:
    if torch.version.cuda and torch.cuda.is_initialized():
        return [_CPU, torch.cuda.default_generators[torch.cuda.current_device()]]
    return [_CPU]


def _cpu_state() -> bytes:
    """As bytes, which compare many times faster than tensors."""
    state = _CPU.get_state()
    found: bytes = _CPU_STATE.from_address(state.data_ptr()).raw
    return found


def _all_states() -> tuple[bytes, ...]:
    return _cpu_state(), *(x.get_state().numpy().tobytes() for x in generators()[1:])


states: Callable[[], object] = _all_states if torch.version.cuda else _cpu_state


@contextlib.contextmanager
def seeded(name: str, key: Any) -> Iterator[None]:
    if getattr(key, "dtype", None) != torch.uint32 or key.ndim != 1:
        raise CallbackError(
            f"{name}: rng_key is not one JAX key. Give jax.random.key(seed), and vmap over several."
        )
    # The CPU's generator reads only 32 bits of its seed, so those must depend on the whole key.
    seed = int.from_bytes(hashlib.sha256(repr(key.tolist()).encode()).digest()[:8])
    with process.LOCK:
        before = [(generator, generator.get_state()) for generator in generators()]
        for generator, _ in before:
            generator.manual_seed(seed)
        try:
            yield
        finally:
            for generator, state in before:
                generator.set_state(state)


def missing_key(name: str, operation: object) -> CallbackError:
    return CallbackError(
        f"{name} draws random numbers ({operation}), but the call has no rng_key. Pass "
        "rng_key=jax.random.key(seed); or, to turn a module's dropout off, call its eval()."
    )
