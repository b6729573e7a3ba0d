"""Addresses of C functions and of data, from ctypes, capsules, Numba and NumPy."""

from __future__ import annotations

import ctypes
import itertools
import operator
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

_CFunction: Any = ctypes._CFuncPtr  # type: ignore[attr-defined]
_POINTERS: Any = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p, ctypes._Pointer, _CFunction)
_BYREF: Any = type(ctypes.byref(ctypes.c_int()))
_CYTHONS_OWN = ("__pyx_skip_dispatch", "__pyx_optional_args")
#: With NumPy's codes.
_C_NUMBERS = {
    "float": "f",
    "double": "d",
    "long double": "g",
    "bool": "?",
    "size_t": "P",
    "char": "b",
    "signed char": "b",
    "short": "h",
    "int": "i",
    "long": "l",
    "long long": "q",
    "unsigned char": "B",
    "unsigned short": "H",
    "unsigned": "I",
    "unsigned long": "L",
    "unsigned long long": "Q",
    "PY_LONG_LONG": "q",
    "unsigned PY_LONG_LONG": "Q",
    "Py_ssize_t": "p",
    "ssize_t": "p",
    "ptrdiff_t": "p",
    "npy_intp": "p",
    "uintptr_t": "P",
}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class CType:
    """The type of a parameter or of a result."""

    name: str
    #: Set for a real number or an integer.
    dtype: np.dtype[Any] | None = None
    #: If it is neither that nor a pointer: what it is, such as "a struct".
    obstacle: str | None = None


@dataclass(frozen=True)
class Prototype:
    """What a target tells of itself."""

    address: int
    name: str
    #: None if unknown.
    parameters: tuple[CType, ...] | None = None
    #: None if unknown. It is `VOID` for none.
    returns: CType | None = None
    #: How many parameters at the end are Cython's own, and get zero.
    hidden: int = 0


VOID = CType("void")


def prototype_of(target: Any) -> Prototype | None:
    """None if the target is no C function."""
    if _is_capsule(target):
        return _from_capsule(target)
    function = getattr(target, "ctypes", None) if hasattr(target, "address") else target
    if not isinstance(function, _CFunction):
        return None
    kinds = function.argtypes
    return Prototype(
        address=_address(function),
        name=getattr(target, "__name__", "native_callback"),
        parameters=None if kinds is None else tuple(map(_from_ctypes, kinds)),
        returns=VOID if function.restype is None else _from_ctypes(function.restype),
    )


def _from_ctypes(kind: Any) -> CType:
    name = getattr(kind, "__name__", repr(kind))
    if not isinstance(kind, type) or issubclass(kind, (*_POINTERS, ctypes.py_object)):
        return CType(name)
    if issubclass(kind, ctypes.Structure | ctypes.Union):
        return CType(name, obstacle="a struct")
    if not issubclass(kind, ctypes._SimpleCData):
        return CType(name)
    code = {"c": "b", "u": "i"}.get(kind._type_, kind._type_)  # type: ignore[attr-defined]
    return _number(name, np.dtype(code))


def _number(name: str, dtype: np.dtype[Any]) -> CType:
    if dtype.kind == "c" or dtype.itemsize > 8:
        return CType(name, obstacle="a complex number" if dtype.kind == "c" else "a long double")
    return CType(name, np.dtype(dtype.name))


def _from_text(text: str) -> CType:
    """From a type in the name of a Cython capsule."""
    words = [word for word in text.split() if word != "const"]
    name = " ".join(words)
    if "*" in name or name == "void":
        return VOID if name == "void" else CType(name)
    # SciPy names its types after the letters of BLAS.
    letter = re.fullmatch(r"__pyx_t_\w*scipy\w*_([sdcz])", name)
    if letter or "complex" in name.lower():
        return _number(
            name, np.dtype({"s": "f4", "d": "f8"}.get(letter[1] if letter else "", "c16"))
        )
    sized = re.fullmatch(r"(?:\w+_)?((?:u?int|float)(?:8|16|32|64))(?:_t)?", name)
    known = sized[1] if sized else _C_NUMBERS.get(name.removesuffix(" int"))
    if known:
        return _number(name, np.dtype(known))
    if words[0] == "enum":
        return _number(name, np.dtype("i"))
    kind = "a struct" if words[0] in ("struct", "union") else "of a type that jaxcb does not know"
    return CType(name, obstacle=kind)


def _address(value: Any) -> int:
    return ctypes.cast(value, ctypes.c_void_p).value or 0


def _is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule"


def _from_capsule(capsule: object) -> Prototype:
    label = _capsule_name(capsule)
    address = _capsule_pointer(capsule, label) or 0
    # Cython names the capsule of a function after its C type.
    declaration = re.fullmatch(r"([^()]+)\(([^()]*)\)", (label or b"").decode(errors="replace"))
    if declaration is None:
        return Prototype(address, "native_callback")

    texts = [text.strip() for text in declaration[2].split(",") if text.strip() not in ("", "void")]
    own = [*itertools.takewhile(lambda text: not text.endswith(_CYTHONS_OWN), texts)]
    parameters = tuple(_from_text(text.removesuffix(_CYTHONS_OWN[0])) for text in texts)
    returns = _from_text(declaration[1])
    return Prototype(address, "native_callback", parameters, returns, len(texts) - len(own))


def as_integer(value: Any) -> int | None:
    """The value of a Python, NumPy or ctypes integer; None for anything else."""
    if isinstance(value, ctypes._SimpleCData) and not isinstance(value, _POINTERS):
        value = value.value
        return ord(value) if isinstance(value, bytes) else value if isinstance(value, int) else None
    if isinstance(value, int | np.integer | np.bool_):
        return operator.index(value.item() if isinstance(value, np.generic) else value)
    return None


def as_pointer(value: Any) -> int | None:
    """The address that C would get for a value; None if it would not get one."""
    if value is None:
        return 0
    if isinstance(value, np.ndarray):
        return int(value.ctypes.data) if value.flags.forc else None
    if _is_capsule(value):
        return _capsule_pointer(value, _capsule_name(value)) or 0
    if isinstance(value, (*_POINTERS, ctypes.Array, _BYREF, bytes)):
        return _address(value)
    if hasattr(value, "_as_parameter_"):
        return as_pointer(value._as_parameter_)
    prototype = prototype_of(value)
    return prototype.address if prototype else None


def memory_of(value: Any) -> tuple[int, int] | None:
    """The address and size of the array or `ctypes` value that a value points into.

    None if that is unknown, or if a copy of it would point to the same further objects.
    """
    owner = getattr(value, "_arr", value)  # What NumPy's `.ctypes` is over.
    owner = owner._obj if isinstance(owner, _BYREF) else owner
    if owner is value and isinstance(owner, ctypes._Pointer):
        owner = dict(owner._objects or {}).get("1")  # What `ctypes.pointer` was given.
    while isinstance(owner, np.ndarray) and isinstance(owner.base, np.ndarray):
        owner = owner.base
    if isinstance(owner, np.ndarray):
        return (owner.ctypes.data, owner.nbytes) if owner.flags.forc else None
    is_data = isinstance(owner, ctypes.Array | ctypes.Structure | ctypes.Union)
    is_data |= isinstance(owner, ctypes._SimpleCData) and owner is not value
    if is_data and not owner._objects:
        return ctypes.addressof(owner), ctypes.sizeof(owner)
    return None
