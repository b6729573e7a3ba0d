"""Really compiled targets: C++ for ctypes, a Cython module and a pybind11 module."""

import ctypes
import importlib.util
import pathlib
import subprocess
import sys
import sysconfig

import pytest

from support import compile_library

SOURCES = pathlib.Path(__file__).parent


def load_extension(name, source, directory, *includes):
    includes = [f"-I{path}" for path in (sysconfig.get_path("include"), *includes)]
    flags = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    path = compile_library(source, directory / f"{name}.so", *includes, *flags)
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "targets.so"
    return ctypes.CDLL(compile_library(SOURCES / "targets.cc", path))


@pytest.fixture(scope="session")
def cython_module(tmp_path_factory):
    pytest.importorskip("Cython")
    directory = tmp_path_factory.mktemp("cython")
    generated = directory / "cython_targets.cc"
    command = [sys.executable, "-m", "cython", "-3", "--cplus", "-o", generated]
    subprocess.run([*command, SOURCES / "cython_targets.pyx"], check=True, cwd=directory)
    return load_extension("cython_targets", generated, directory)


@pytest.fixture(scope="session")
def pybind11_module(tmp_path_factory):
    include = pytest.importorskip("pybind11").get_include()
    directory = tmp_path_factory.mktemp("pybind11")
    return load_extension("pybind11_targets", SOURCES / "pybind11_targets.cc", directory, include)


@pytest.fixture(scope="session")
def fft_library(tmp_path_factory):
    path = tmp_path_factory.mktemp("fft") / "fft.so"
    try:
        library = ctypes.CDLL(compile_library(SOURCES / "fft.cc", path, "-lfftw3f"))
    except subprocess.CalledProcessError:
        pytest.skip("FFTW's headers are missing (Debian's libfftw3-dev).")
    library.make_app.restype = ctypes.c_void_p
    library.fft.argtypes = [ctypes.c_void_p] * 4
    return library
