"""Seeds PyTorch's generators from a JAX key, and finds code that draws from them without one."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from jaxcb._base.errors import CallbackError
from jaxcb._torch import process

_CPU = torch.default_generator


def generators() -> list[Any]:
    if torch.version.cuda and torch.cuda.is_initialized():
        return [_CPU, torch.cuda.default_generators[torch.cuda.current_device()]]
    return [_CPU]


def states() -> list[bytes]:
    return [generator.get_state().numpy().tobytes() for generator in generators()]


def _head_of_cpu_state() -> Callable[[], object]:
    """Reads the engine's counters and first words in place. `get_state` costs a small operation.

    They follow the seed, by which they are found. Every draw from the engine changes them.
    """
    seed, probe = 0x0123456789ABCDEF, torch.Generator()
    probe.manual_seed(seed)
    offset = ctypes.string_at(probe._cdata, 256).index(seed.to_bytes(8, sys.byteorder))
    return memoryview((ctypes.c_char * 64).from_address(_CPU._cdata + offset)).tobytes


_cpu_position = _head_of_cpu_state()


def _all_positions() -> object:
    return _cpu_position(), [x.get_state().numpy().tobytes() for x in generators()[1:]]


#: A quicker sign than `states` of whether anything has drawn.
positions = _all_positions if torch.version.cuda else _cpu_position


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
