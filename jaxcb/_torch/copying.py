"""Copies a module's Python objects and shares its tensors, quickly enough to do so for each call.

`copy.deepcopy` is far slower, and would copy the objects in which a user's hooks keep records.
"""

from __future__ import annotations

import argparse
import collections
import copy
import dis
import functools
import gc
import inspect
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch
from torch.jit import _script

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, collections.deque, set)
_NAMESPACES = (
    types.SimpleNamespace,
    argparse.Namespace,
    collections.UserDict,
    collections.UserList,
)
_CODE = (types.FunctionType, types.MethodType, functools.partial, weakref.ref)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState)
_OWN_WAYS = ("__del__", "__deepcopy__", "__reduce__", "__reduce_ex__")
_COMPILERS = ("torch._dynamo", "torch._inductor", "torch.jit", "torch.fx")
_LRU_CACHE = type(functools.cache(len))
_STORE_GLOBAL = dis.opmap["STORE_GLOBAL"]
_BLANK = vars(torch.nn.Module())
_HOOKS = tuple(key for key in _BLANK if "hook" in key and isinstance(_BLANK[key], dict))
_FLAT = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
_STANDARD = frozenset(_BLANK)


class PrivateCopy:
    """A copy of a module. The caller puts its parameters and buffers into the `stores`."""

    def __init__(self, module: Any, whole: Container[int] = ()) -> None:
        """`whole` are the `shared_bases` of an earlier copy, whose views are to stay views."""
        self._whole, self._bases = whole, collections.Counter[int]()
        self.stores: list[Any] = []
        #: By the identity of a tensor: it, and the object that stands for it in the copy.
        self.tensors: dict[int, tuple[Any, Any]] = {}
        #: Cheap signs that the module may act in another way, such as its flags.
        self.settings: list[int] = []
        #: Whether a change to it or to the module shows in what their `parts` refer to.
        self.is_reusable = True
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._modules: list[tuple[Any, Any]] = []
        #: Where code is held. It is redirected last, when all that it may refer to has a copy.
        self._code: list[tuple[Callable[[Any, Any], None], Any, Any]] = []
        self.module = self._copy(module)
        for put, key, code in self._code:
            put(key, self._redirected(code))
        self.settings += len(self._copies), len(self._code)
        self.is_reusable &= not self.tensors

    def __del__(self) -> None:
        """Breaks the copy's cycles, which would keep the weights until the next collection."""
        for module, twin in self._modules:
            object.__setattr__(twin, "__dict__", module.__dict__)

    def parts(self) -> tuple[list[Any], list[Any]]:
        """The module's objects that have been copied, and their copies."""
        pairs = list(self._copies.values())
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def shared_bases(self) -> set[int]:
        """The identities of the NumPy arrays of which the module holds more than one view."""
        return {base for base, views in self._bases.items() if views > 1}

    def tensor(self, tensor: Any) -> Any:
        """The tensor that stands for one in the copy. One with a graph stands for itself."""
        if id(tensor) not in self.tensors:
            self.tensors[id(tensor)] = tensor, (tensor if tensor.grad_fn else tensor.data)
        return self.tensors[id(tensor)][1]

    def _copy(self, value: Any) -> Any:
        known = self._copies.get(id(value))
        kind: Any = type(value)
        return known[1] if known else _method_for(kind)(self, value)

    def _noted(self, value: Any, twin: Any) -> Any:
        self._copies[id(value)] = value, twin
        return twin

    def _fill(self, put: Callable[[Any, Any], None], items: Any) -> None:
        for key, value in items:
            if type(value) in _ATOMS:
                continue
            if isinstance(value, _CODE):
                self._code.append((put, key, value))
            else:
                put(key, self._copy(value))

    def _module(self, module: Any) -> Any:
        state = module.__dict__.copy()
        kind: Any = type(module)
        has_hooks = any(map(state.get, _HOOKS))
        twin = self._noted(module, object.__new__(_class_of_copy(kind, has_hooks)))
        self._modules.append((module, twin))
        self._noted(module.__dict__, state)
        if type(twin) is not kind:
            object.__setattr__(twin, "_original", _original_of(module))
        for key in filter(state.__contains__, _HOOKS):
            state[key] = hooks = self._noted(state[key], state[key].copy())
            self._code += [(hooks.__setitem__, *item) for item in hooks.items()]
        if "_c" in state and isinstance(module, _script.RecursiveScriptModule):
            state = self._scripted(module, state)
        elif "_modules" in state:  # A traced module leaves these to a scripted one.
            for key in _FLAT:
                state[key] = self._noted(state[key], state[key].copy())
            children = state["_modules"]
            for key, child in children.items():
                children[key] = self._copy(child)
        self.settings.append(state.get("training", False))
        for key in itertools.filterfalse(_STANDARD.__contains__, state):
            if (kind := type(value := state[key])) is bool:
                self.settings.append(value)
            elif kind not in _ATOMS:
                self._fill(state.__setitem__, [(key, value)])
        self.stores += state.get("_parameters"), state.get("_buffers")
        object.__setattr__(twin, "__dict__", state)
        return twin

    def _scripted(self, module: Any, state: dict[str, Any]) -> dict[str, Any]:
        """Its attributes are in a C++ object, to which its methods are bound."""
        inner, self.is_reusable = copy.copy(module._c), False
        children = {name: self._copy(child) for name, child in module._modules.items()}
        state = {k: v for k, v in state.items() if not isinstance(v, torch.ScriptMethod)}
        state["_c"], state["_modules"] = inner, _script.OrderedModuleDict(inner, children)
        state["_parameters"] = _script.OrderedDictWrapper(torch._C.ParameterDict(inner))
        state["_buffers"] = _script.OrderedDictWrapper(torch._C.BufferDict(inner))
        for name, child in children.items():
            inner.setattr(name, child._c)
        for name in module._concrete_type.get_attributes():
            if name not in state["_parameters"] and name not in state["_buffers"]:
                value = inner.getattr(name)  # A list or a dict comes as a new one.
                if isinstance(value, torch.Tensor | list | dict):
                    inner.setattr(name, self._copy(value))
        self.settings.append(module.training)
        return state

    def _container(self, value: Any) -> Any:
        twin = self._noted(value, value.copy() if type(value) in _CONTAINERS else copy.copy(value))
        if isinstance(twin, dict):
            self._fill(twin.__setitem__, list(twin.items()))
        elif not isinstance(twin, set) and not _ATOMS.issuperset(map(type, twin)):
            self._fill(twin.__setitem__, enumerate(list(twin)))
        return twin

    def _tuple(self, value: Any) -> Any:
        if _ATOMS.issuperset(map(type, value)):
            return value
        items = [self._redirected(x) if isinstance(x, _CODE) else self._copy(x) for x in value]
        return tuple.__new__(type(value), items)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        twin = self._noted(value, _base_of(kind).__new__(kind))
        state: Any = object.__getstate__(value)
        for part in state if isinstance(state, tuple) else (state,):  # A pair, if there are slots.
            put = functools.partial(_base_of(kind).__setattr__, twin)
            for item in (items := list(dict.items(part or {}))):
                put(*item)
            self._fill(put, items)
        if kind.__dictoffset__:
            self._noted(*(object.__getattribute__(x, "__dict__") for x in (value, twin)))
        return twin

    def _values(self, value: Any) -> Any:
        """For an array or a generator. No watch can see a write to those."""
        base = value.base if isinstance(value, np.ndarray) else None
        base = base if type(base) is np.ndarray and base.flags.forc else value
        if isinstance(value, np.ndarray) and not (value.flags.writeable or base.flags.writeable):
            return value
        self._bases[id(base)] += 1
        if base is not value and id(base) in self._whole and not value.dtype.hasobject:
            memory, start = self._copy(base).ravel("K"), value.ctypes.data - base.ctypes.data
            view = np.ndarray(value.shape, value.dtype, memory, start, value.strides)
            view.flags.writeable = value.flags.writeable
            return self._noted(value, view)
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            return value
        self.is_reusable = False
        return self._noted(value, copy.deepcopy(value))

    def _redirected(self, code: Any) -> Any:
        """The same code, on the copies of the objects that it holds."""
        if known := self._copies.get(id(code)):
            return known[1]
        if isinstance(code, types.MethodType):
            return types.MethodType(*map(self._redirected, (code.__func__, code.__self__)))
        if isinstance(code, functools.partial):
            keywords = {key: self._redirected(value) for key, value in code.keywords.items()}
            function, *args = map(self._redirected, (code.func, *code.args))
            twin = type(code)(function, *args, **keywords)
            vars(twin).update(vars(code))
            return twin
        if isinstance(code, weakref.ref) and id(code()) in self._copies:
            return weakref.ref(self._redirected(code()))
        return self._function(code) if isinstance(code, types.FunctionType) else code

    def _function(self, function: Any) -> Any:
        self._noted(function, function)  # It may refer to itself.
        cells = tuple(map(self._cell, function.__closure__ or ()))
        defaults = tuple(map(self._redirected, function.__defaults__ or ()))
        names, scope = function.__code__.co_names, function.__globals__
        named = {
            name: self._redirected(scope[name])
            for name in names
            if issubclass(type(scope.get(name)), torch.nn.Module)
            and id(scope[name]) in self._copies
        }
        if named and _STORE_GLOBAL not in function.__code__.co_code[::2]:
            scope = scope | named
        before = *(function.__closure__ or ()), *(function.__defaults__ or ()), function.__globals__
        if all(map(operator.is_, (*cells, *defaults, scope), before)):
            return function
        twin = types.FunctionType(function.__code__, scope, function.__name__, defaults, cells)
        twin.__kwdefaults__, self.is_reusable = function.__kwdefaults__, False
        vars(twin).update(vars(function))
        return self._noted(function, twin)

    def _cell(self, cell: Any) -> Any:
        for value in gc.get_referents(cell):  # It may be empty.
            if (twin := self._redirected(value)) is not value:
                return types.CellType(twin)
        return cell


@functools.lru_cache(1024)
def _method_for(kind: type) -> Callable[[PrivateCopy, Any], Any]:
    if issubclass(kind, torch.nn.Module):
        return PrivateCopy._module
    if issubclass(kind, torch.Tensor):
        return PrivateCopy.tensor
    if issubclass(kind, _CONTAINERS):
        return PrivateCopy._container
    if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return PrivateCopy._tuple
    if kind is np.ndarray or issubclass(kind, _GENERATORS):
        return PrivateCopy._values
    return PrivateCopy._object if _is_plain_data(kind) else lambda self, value: value


def _is_plain_data(kind: type) -> bool:
    """Locks, queues, loggers, enums and the owners of C objects are shared."""
    if kind in _NAMESPACES:
        return True
    package = str(kind.__module__)
    if package.partition(".")[0] in sys.stdlib_module_names or package.startswith(_COMPILERS):
        return False
    if any(getattr(kind, name, None) is not getattr(object, name, None) for name in _OWN_WAYS):
        return False
    makers: set[Any] = {base.__new__ for base in kind.__mro__}
    return all(maker is object.__new__ or inspect.isfunction(maker) for maker in makers)


def _base_of(kind: type) -> Any:
    return kind if kind is types.SimpleNamespace else object


def _original_of(module: Any) -> Any:
    return module._original if "_original" in vars(type(module)) else module


@functools.lru_cache(1024)
def _class_of_copy(kind: Any, has_hooks: bool) -> Any:
    """Hooks and `lru_cache`s look a module up in tables, so its copy must equal it there."""
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    is_key = has_hooks or any(type(member) is _LRU_CACHE for member in members)
    if not is_key and not hasattr(kind, "__del__"):
        return kind

    def body(namespace: dict[str, Any]) -> None:
        namespace.update(__module__=kind.__module__, __qualname__=kind.__qualname__)
        namespace["__slots__"] = ("_original",)
        namespace["__del__"] = lambda self: None  # What it owns is the original's.
        if kind.__hash__ is object.__hash__:
            namespace["__eq__"] = lambda self, other: _original_of(self) is _original_of(other)
            namespace["__hash__"] = lambda self: object.__hash__(_original_of(self))

    return types.new_class(kind.__name__, (kind,), exec_body=body)
