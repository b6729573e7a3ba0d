"""What PyTorch keeps for the whole process, and that calls on several threads must share."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _python_dispatch

#: For the default generators, and the level of forward mode.
LOCK = threading.RLock()
NO_SCOPE = contextlib.nullcontext()


class _Setting:
    """It is in force for as long as any thread is within it."""

    def __init__(self, scope: Callable[[], AbstractContextManager[Any]]) -> None:
        self._scope, self._users = scope, 0
        self._lock, self._stack = threading.Lock(), contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._scope())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


@contextlib.contextmanager
def _without_cudnn() -> Any:
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


@contextlib.contextmanager
def _restoring_mode_flags() -> Any:
    """Each dispatch mode saves and restores these globals, which goes wrong if threads interleave.

    One that stayed set would turn `torch.compile` off for the rest of the process.
    """
    flags = {k: v for k, v in vars(_python_dispatch).items() if k.startswith("_is_in_")}
    try:
        yield
    finally:
        vars(_python_dispatch).update(flags)


within_a_mode = _Setting(_restoring_mode_flags)
uncompiled = _Setting(lambda: torch.compiler.set_stance("force_eager"))
unfused_attention = _Setting(lambda: sdpa_kernel(SDPBackend.MATH))
without_cudnn = _Setting(_without_cudnn)
