"""Replaces the functions through which CuPy reaches the CUDA runtime and the driver."""

import ctypes
import itertools
import sys
from ctypes import c_int, c_size_t, c_void_p

from no_gpu import compiler

_ALIGNMENT = 512


class Runtime:
    """Methods with the names and parameters of CuPy's bindings of the CUDA runtime."""

    def __init__(self, driver):
        #: The device and stream of each copy or fill.
        self.operations = []
        self.synchronizations = 0
        self._driver = driver
        self._blocks = {}
        self._new_streams = itertools.count(0x9000)

    def note_work_on(self, stream):
        self.operations.append((self._driver.getDevice(), stream))
        self._driver.note_work_on(c_void_p(stream))

    def getDeviceCount(self) -> c_int:
        return 4

    def malloc(self, size: c_size_t) -> c_void_p:
        """Full of NaN, so that nothing passes for having been zero by luck."""
        block = ctypes.create_string_buffer(b"\xff" * (size + _ALIGNMENT))
        address = ctypes.addressof(block) + -ctypes.addressof(block) % _ALIGNMENT
        self._blocks[address] = block
        return address

    def free(self, pointer: c_void_p):
        del self._blocks[pointer]

    def memcpyAsync(
        self, to: c_void_p, source: c_void_p, size: c_size_t, _: c_int, stream: c_void_p
    ):
        self.note_work_on(stream)
        ctypes.memmove(to, source, size)

    def memsetAsync(self, to: c_void_p, value: c_int, size: c_size_t, stream: c_void_p):
        self.note_work_on(stream)
        ctypes.memset(to, value, size)

    def streamIsCapturing(self, stream: c_void_p) -> c_int:
        return 0

    def streamCreateWithFlags(self, flags: c_int) -> c_void_p:
        return next(self._new_streams)

    def streamCreate(self) -> c_void_p:
        return next(self._new_streams)

    def streamCreateWithPriority(self, flags: c_int, priority: c_int) -> c_void_p:
        return next(self._new_streams)

    def streamDestroy(self, stream: c_void_p):
        pass

    def streamSynchronize(self, stream: c_void_p):
        self._driver.note_work_on(c_void_p(stream))
        self.synchronizations += 1

    def deviceSynchronize(self):
        self.synchronizations += 1

    def deviceGetAttribute(self, attribute: c_int, device: c_int) -> c_int:
        """The digits of the compute capability, or a limit."""
        return {75: 9, 76: 0}.get(attribute, 1024)

    def getDeviceProperties(self, device: c_int):
        return {"warpSize": 32}

    def memcpy(self, to: c_void_p, source: c_void_p, size: c_size_t):
        self.synchronizations += 1
        self.note_work_on(0)
        ctypes.memmove(to, source, size)

    def pointerGetMemoryType(self, pointer: c_void_p) -> c_int:
        """Unregistered host memory."""
        return 0

    def pointerGetAttributes(self, pointer: c_void_p):
        """The same, as CuPy 13 asks for it."""
        from cupy_backends.cuda.api.runtime import PointerAttributes

        return PointerAttributes(-1, 0, pointer, 0)

    def hostAlloc(self, size: c_size_t) -> c_void_p:
        return self.malloc(size)

    def freeHost(self, pointer: c_void_p):
        self.free(pointer)

    def eventCreateWithFlags(self, flags: c_int) -> c_void_p:
        return 1

    def eventRecord(self, *event_and_stream):
        pass

    def eventQuery(self, *event):
        return 0

    def eventDestroy(self, *event):
        pass

    def _ensure_context(self):
        pass


class Driver:
    """The same for the driver. A module here is the address of its one function."""

    def moduleGetFunction(self, module: c_void_p) -> c_void_p:
        return module

    def moduleUnload(self, *module):
        pass

    def funcGetAttribute(self, *attribute_and_function) -> c_int:
        return 1024


class Nvrtc:
    def getVersion(self):
        """CuPy 13 chooses its headers by it."""
        return 13, 0


_set_pointer = ctypes.PYFUNCTYPE(c_int, ctypes.py_object, c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)


def _replace(bindings, replacements, compiled):
    """CuPy's modules read this table of C functions when they are imported."""
    table = bindings.__pyx_capi__
    for name in vars(type(replacements)).keys() & table.keys():
        method = getattr(replacements, name)
        types = dict(method.__annotations__)
        function = ctypes.CFUNCTYPE(types.pop("return", ctypes.py_object), *types.values())(method)
        # CuPy frees memory until the interpreter is gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(function))
        _set_pointer(table[name], ctypes.cast(function, c_void_p))
        setattr(bindings, name, method)
    for function in compiled:
        _set_pointer(table[function.__name__], ctypes.cast(function, c_void_p))
        setattr(bindings, function.__name__, function)


def install(library):
    assert "cupy" not in sys.modules
    from cupy_backends.cuda.api import driver, runtime
    from cupy_backends.cuda.libs import nvrtc

    library.setDevice.restype = library.launchKernel.restype = ctypes.py_object
    _replace(runtime, replacements := Runtime(library), [library.getDevice, library.setDevice])
    _replace(driver, Driver(), [library.launchKernel])
    _replace(nvrtc, Nvrtc(), [])
    import cupy

    class Module(cupy.cuda.function.Module):
        def __init__(self, source, options=(), *args, **kwargs):
            self._source, self._options = source, options

        def get_function(self, name):
            self.ptr = compiler.kernel(self._source, name, self._options)
            return cupy.cuda.function.Function(self, name)

    cupy.cuda.compiler._compile_module_with_cache = lambda *args, **kwargs: Module(*args, **kwargs)
    # CUB comes compiled for GPUs. Without it, CuPy generates its own reductions and scans.
    cupy._core.set_routine_accelerators([])
    cupy._core.set_reduction_accelerators([])
    return replacements
