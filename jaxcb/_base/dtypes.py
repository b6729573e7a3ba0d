"""Facts about element types."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

DType: TypeAlias = np.dtype[Any]

_DLPACK_CODE_BY_KIND = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_DLPACK_CODE_BY_NAME = {
    "bfloat16": 4,
    "complex32": 5,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_INVALID_BITS = {
    "bool": 0x8080_8080_8080_8080,
    "bfloat16": 0x7FE0_7FE0_7FE0_7FE0,
    "float16": 0x7F00_7F00_7F00_7F00,
    "float32": 0x7FE0_0000_7FE0_0000,
    "complex64": 0x7FE0_0000_7FE0_0000,
    "float64": 0x7FFC_0000_0000_0000,
    "complex128": 0x7FFC_0000_0000_0000,
}
_WITHOUT_X64 = {"float64": "f4", "complex128": "c8", "int64": "i4", "uint64": "u4"}


def is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_complex(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def is_key(value: Any) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key)


def is_float0(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype == jax.dtypes.float0


def packed_bits(dtype: DType) -> int | None:
    """The width of a type of which XLA stores several values in a byte, where NumPy stores one."""
    if dtype.itemsize > 1 or dtype.kind != "V":
        return None
    bits = (jnp.finfo(dtype) if is_inexact(dtype) else jnp.iinfo(dtype)).bits
    return int(bits) if bits < 8 else None


def is_x64() -> bool:
    return bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]


def allows_wide() -> bool:
    """Whether an array that is asked to have 64 bits gets them."""
    config: Any = jax.config
    return bool(is_x64() or config.jax_explicit_x64_dtypes.name == "ALLOW")


def canonical(dtype: DType, x64: bool) -> DType:
    return dtype if x64 else np.dtype(_WITHOUT_X64.get(dtype.name, dtype))


@functools.cache
def from_torch(dtype: Any) -> DType:
    return np.dtype(str(dtype).removeprefix("torch."))


def declared(dtype: Any) -> Any:
    """A tensor stands for the array that JAX would make of it."""
    if type(dtype).__module__ == "torch":
        return canonical(from_torch(dtype), is_x64())
    return dtype


def is_wide(dtype: DType) -> bool:
    """Whether JAX has the type only with x64 on."""
    return dtype.name in _WITHOUT_X64


def at_precision(dtype: DType, precision: DType | None) -> DType:
    """The type in which a function with `compute_dtype=precision` sees `dtype`."""
    if precision is None or not is_inexact(dtype):
        return dtype
    if is_complex(dtype):
        return np.dtype("c16" if precision.itemsize == 8 else "c8")
    return precision


def with_wide_indices(dtype: DType) -> DType:
    """PyTorch code expects int64 where JAX has int32."""
    return np.dtype(np.int64) if dtype == np.int32 else dtype


def holds_kind(dtype: DType, other: DType) -> bool:
    """Whether `dtype` is no lower than `other` among booleans, integers, reals and complex."""

    def rank(of: DType) -> int:
        return (of.kind != "b") + is_inexact(of) + is_complex(of)

    return rank(dtype) >= rank(other)


def outlier(integers: np.ndarray[Any, Any], dtype: DType) -> int | None:
    """One of the integers that `dtype` cannot hold, if there is one."""
    limits = np.iinfo(dtype)
    extremes = (int(integers.min()), int(integers.max())) if integers.size else ()
    return next((value for value in extremes if not limits.min <= value <= limits.max), None)


def dlpack_code(dtype: DType) -> int | None:
    if dtype.type.__module__ == "numpy":
        return _DLPACK_CODE_BY_KIND[dtype.kind]
    return _DLPACK_CODE_BY_NAME.get(dtype.name)


def invalid_bits(dtype: DType) -> int:
    """Bits that turn any 8 bytes into values that no computation yields, such as unusual NaNs."""
    return _INVALID_BITS.get(dtype.name, 0)
