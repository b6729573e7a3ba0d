# Written by hand: nanobind's generator would type every Python object, a Buffer's dtype included,
# as `object`.
import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

MAX_WORDS: int
MAX_FLOAT_WORDS: int
cpu_handler: object
cuda_handler: object

class Buffer:
    """One of XLA's buffers, as a DLPack producer. Valid only during the call."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype."""
    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as in NumPy."""
    @property
    def ndim(self) -> int:
        """The number of axes."""
    @property
    def size(self) -> int:
        """The number of elements."""
    @property
    def nbytes(self) -> int:
        """The number of bytes."""
    @property
    def writeable(self) -> bool:
        """False for an input."""
    @property
    def ptr(self) -> int:
        """The address of the first element."""
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def _private_copy(self) -> Buffer: ...

class Role(enum.Enum):
    INPUT = ...
    DONOR = ...
    FRESH = ...
    SCRATCH = ...
    ZEROED = ...
    UPDATED = ...

class PlannedPort:
    def __init__(
        self,
        role: Role,
        donor: int,
        passed: bool,
        fortran: bool,
        dtype: np.dtype[Any],
        dlpack_code: int | None,
        component_size: int,
        invalid_bits: int,
    ) -> None: ...

class RecipeKind(enum.Enum):
    CONSTANT = ...
    WEAK_CONSTANT = ...
    PORT = ...
    COPY = ...
    TUPLE = ...
    TREE = ...

class Recipe:
    def __init__(
        self,
        kind: RecipeKind,
        object: object = None,
        port: int = 0,
        children: Sequence[Recipe] = (),
        list_leaves: Callable[[Any], list[Any]] | None = None,
    ) -> None: ...

class ArrayKind(enum.Enum):
    NUMPY = ...
    OVER_NUMPY = ...
    OVER_BUFFERS = ...
    MOVABLE = ...

class ArrayLibrary:
    def __init__(
        self,
        kind: ArrayKind,
        make: Callable[[Any], Any] | None = None,
        store: Callable[..., Any] | None = None,
        fingerprint: Callable[[Any], Any] | None = None,
    ) -> None: ...

class PythonTarget:
    def __init__(
        self,
        function: Callable[..., Any],
        weak: bool,
        arguments: Sequence[Recipe],
        keywords: tuple[str, ...],
        library: ArrayLibrary,
        returns_result: bool,
        returned: Recipe | None,
        enter_scope: Callable[[int, int], Any] | None,
        through_hook: bool,
        calls_jax: bool,
    ) -> None: ...

class WordKind(enum.Enum):
    CONSTANT = ...
    PORT = ...
    FLOAT = ...
    COPY = ...
    PORT_LIST = ...
    STREAM = ...
    SCRATCH = ...
    EXCEPTION = ...

class Status(enum.Enum):
    NOTHING = ...
    ZERO_IS_SUCCESS = ...
    NUMBA = ...

class Word:
    def __init__(self, kind: WordKind, value: int = 0) -> None: ...
    @property
    def kind(self) -> WordKind: ...

class NativeTarget:
    def __init__(
        self, address: int, words: Sequence[Word], status: Status, words_follow_shapes: bool
    ) -> None: ...

class UfuncLoop: ...

def ufunc_loop(
    ufunc: np.ufunc, index: int, may_use_threads: Callable[[], bool], /
) -> UfuncLoop | None: ...

class Lock: ...

class Plan:
    def __init__(
        self,
        preferred_key: int,
        ports: Sequence[PlannedPort],
        num_operands: int,
        batch_rank: int,
        loop_rank: int,
        parallel: bool,
        pure: bool,
        mask: int | None,
        locks: Sequence[Lock],
        hooks: object,
        python: PythonTarget | None,
        native: NativeTarget | None,
        shortcut: UfuncLoop | None,
    ) -> None: ...
    @property
    def key(self) -> int: ...
    def __call__(self, arrays: Sequence[tuple[int, Sequence[int]]], /) -> str | None:
        """Runs on the host address and shape of each port; returns the error's text, if any."""

def current_call() -> tuple[Any, int, int] | None:
    """The hooks, device and stream of the call that this thread is in."""

def current_visit() -> tuple[int | None, int, int]:
    """Numbers for XLA's run if known, this entry into the handler, and the device."""

def current_position() -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The index of the element that the handler has reached, and the shape of its batch."""

def is_debugging() -> bool: ...
def add_debug_depth(change: int, /) -> None: ...
def add_interrupt_watchers(change: int, /) -> None: ...
def hold_interrupt() -> None: ...
def release_interrupt() -> None: ...
def interrupt_count() -> int:
    """How often SIGINT has come while there were watchers."""

def detach_array(array: np.ndarray[Any, Any], /) -> None:
    """Moves a view onto a private copy of its values, or empties it if it is large."""

def close_on_release() -> object:
    """An object whose release waits for running calls and refuses later ones."""
