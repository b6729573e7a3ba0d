"""Builds the driver, and each kernel that CuPy generates, for the CPU."""

import ctypes
import fcntl
import functools
import hashlib
import importlib.metadata
import os
import pathlib
import subprocess
import sys
import sysconfig

import jax

HERE = pathlib.Path(__file__).parent
#: Beside the kernels that CuPy itself compiles, and like them shared by all processes.
CACHE = (
    pathlib.Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser() / "jaxcb"
)
COMMAND = ["g++", "-std=c++17", "-fPIC", "-pipe", f"-iquote{HERE}"]

_ENTRY = """
extern "C" __attribute__((externally_visible)) void entry(void** values) {
  call_with(%s, values);
}
"""


def _build(suffix, contents, flags, source=None):
    """Runs the compiler once for all processes. `contents` is all that the result depends on."""
    CACHE.mkdir(parents=True, exist_ok=True)
    key = hashlib.sha256(repr((_version(), contents)).encode()).hexdigest()
    target, unfinished = CACHE / f"{key[:32]}{suffix}", CACHE / f"{key[:32]}.unfinished"
    with open(target.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            command = [*COMMAND, *flags, "-o", unfinished]
            done = subprocess.run(command, input=source, stderr=subprocess.PIPE, text=True)
            if done.returncode:
                raise NotImplementedError(
                    f"The stand-in cannot compile this:\n{done.stderr[:4000]}"
                )
            unfinished.rename(target)
    return target


@functools.cache
def _version():
    return subprocess.check_output([COMMAND[0], "--version"])


def _text(*names):
    return [(HERE / name).read_text() for name in names]


@functools.cache
def driver():
    """Kernels find their thread's index in it, and jaxcb finds it by its soname."""
    includes = [f"-I{jax.ffi.include_dir()}", f"-I{sysconfig.get_path('include')}"]
    sources = ["driver.cc", "threads.cc"]
    flags = [
        "-shared",
        "-O2",
        "-fcf-protection=none",
        "-Wl,-soname,libcuda.so.1",
        *includes,
        *(HERE / s for s in sources),
    ]
    path = _build(".so", (_text(*sources, "threads.h"), jax.__version__, sys.version), flags)
    return ctypes.PyDLL(path, ctypes.RTLD_GLOBAL)


@functools.cache
def _kernel_flags():
    import cupy

    ours = pathlib.Path(cupy.__file__).parent / "_core" / "include"
    nvidia = importlib.metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13")
    folders = [ours, ours / "cupy/_cccl/thrust", ours / "cupy/_cccl/libcudacxx", nvidia / "include"]
    # Most of the time would go into the functions of CuPy's headers that a kernel does not call.
    flags = ["-w", "-fwrapv", "-Og", "-fwhole-program"]
    flags += [f"-I{folder}" for folder in folders]
    contents = _text("cuda_on_cpu.h", "threads.h"), flags, cupy.__version__
    header = _build(".h.gch", contents, [*flags, "-xc++-header", HERE / "cuda_on_cpu.h"])
    return [*flags, "-include", str(header.with_suffix(""))]


def kernel(source, name, options):
    """The address of a function that runs one thread of a kernel."""
    flags = [*_kernel_flags(), *(option for option in options if option.startswith("-D"))]
    source += _ENTRY % name
    path = _build(
        ".so", (source, flags), [*flags, "-shared", "-nostdlib", "-xc++", "-", "-lgcc"], source
    )
    return ctypes.cast(ctypes.CDLL(path).entry, ctypes.c_void_p).value
