"""What a running function can ask of jaxcb, and the switches that act on running code."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from jaxcb import _core

UNKNOWN_DEVICE = -1


@dataclass(frozen=True)
class Context:
    """Where a call is running.

    Attributes:
        platform: "cuda" if the arrays are on a GPU, else "cpu".
        device_id: XLA's number for the device, within this process. Reading it is an error in host
            code of a process with several accelerators, unless the callback has a `sharding`.
        stream: XLA's `cudaStream_t` as an integer; `None` on the CPU.
        xp: The array module: `numpy`, `cupy` or `torch`. `None` for raw CUDA buffers.
        index: The element's position in the batch; `()` if the function sees the whole batch.
        batch_shape: The shape of the batch. Like `index`, it is that of this device's shard.
    """

    platform: str
    device_id: int
    stream: int | None
    xp: Any
    index: tuple[int, ...]
    batch_shape: tuple[int, ...]


class _Unplaced(Context):
    def __getattribute__(self, name: str) -> Any:
        if name == "device_id":
            raise RuntimeError(
                "jaxcb.context: device_id is unknown, since JAX does not tell code on the host "
                "which of several devices has called it. Pin the callback with sharding=, or pass "
                "jax.lax.axis_index(...) as an argument."
            )
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        return f"Context({self.platform!r}, index={self.index}, batch_shape={self.batch_shape})"


@dataclass(frozen=True, slots=True)
class Position:
    device_id: int
    index: tuple[int, ...]
    batch_shape: tuple[int, ...]


@dataclass(frozen=True)
class RunningCall:
    """What `_core.running_call` gives for the plan that a thread is running."""

    name: str
    platform: str
    xp: Any
    calls_jax: bool
    locks: tuple[_core.Lock, ...]
    position: Callable[[], Position]


def context() -> Context:
    """Describes the call that is running. Use it inside a callback's function or rule.

    ```python
    position = jaxcb.buffer_callback(lambda x: jaxcb.context().index[0])
    assert jax.vmap(position)(jnp.zeros(3)).tolist() == [0, 1, 2]
    ```
    """
    running: RunningCall | None = _core.running_call()
    if running is None:
        raise RuntimeError(
            "jaxcb.context: no callback is running on this thread. Call it inside the function, "
            "and hand its values to any thread that the function starts."
        )
    at = running.position()
    stream = None if running.platform == "cpu" else _core.current_stream()
    kind = _Unplaced if at.device_id == UNKNOWN_DEVICE else Context
    return kind(running.platform, at.device_id, stream, running.xp, at.index, at.batch_shape)


@contextlib.contextmanager
def debug() -> Iterator[None]:
    """A context manager that audits every call in full, in all threads and in compiled code too.

    Any write to an input is then an error, and so is JAX code in a function without `calls_jax`.
    Each CUDA call is synchronised. `JAXCB_DEBUG=1` does the same for a whole process.

    ```python
    with jaxcb.debug():
        jaxcb.buffer_callback(np.sin)(jnp.ones(3)).block_until_ready()
    ```
    """
    _core.add_debug_depth(1)
    try:
        yield
    finally:
        _core.add_debug_depth(-1)


class _Closer:
    """Closes the handler at exit.

    atexit releases it after the last exit function, which may still need callbacks, and before the
    interpreter stops other threads. A forked worker releases it too, but without calling it.
    """

    _close: Callable[[], None] | None = None

    def __call__(self) -> None:
        self._close = _core.close

    def __del__(self) -> None:
        if self._close:
            self._close()


atexit.register(_Closer())

if os.environ.get("JAXCB_DEBUG", "").lower() not in ("", "0", "false", "no", "off"):
    _core.add_debug_depth(1)
