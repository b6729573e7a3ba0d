"""NumPy in place of cuBLAS's matrix products and cuFFT's plans, under CuPy's own code for them."""

import ctypes
import functools
import sys

import numpy as np

#: By CUDA's numbers for them.
_DTYPES = {0: "f4", 1: "f8", 2: "f2", 4: "c8", 5: "c16"}


def _array(address, shape, dtype, strides=None):
    memory = (ctypes.c_char * (sys.maxsize // 2)).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=strides)


def _on_host(array):
    return _array(array.data.ptr, array.shape, array.dtype, array.strides)


class _Library:
    def __init__(self, runtime):
        self._runtime = runtime

    def _note_work(self):
        import cupy

        self._runtime.note_work_on(cupy.cuda.get_current_stream().ptr)


class Blas(_Library):
    """What CuPy calls of its module `cublas` for `@` and `dot`."""

    CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
    CUBLAS_COMPUTE_32F = CUBLAS_COMPUTE_64F = 0
    CUBLAS_GEMM_DEFAULT = CUBLAS_GEMM_DEFAULT_TENSOR_OP = 0

    def create(self):
        return 1

    def destroy(self, handle):
        pass

    def _multiply(self, dtype, flip_a, flip_b, m, n, k, a, lda, b, ldb, c, ldc):
        """CuPy's products always have alpha = 1 and beta = 0."""
        size = np.dtype(dtype).itemsize

        def matrix(address, shape, leading, is_transposed):
            return _array(address, shape, dtype, (size, size * leading)[:: 1 - 2 * is_transposed])

        self._note_work()
        product = matrix(a, (m, k), lda, flip_a) @ matrix(b, (k, n), ldb, flip_b)
        matrix(c, (m, n), ldc, False)[...] = product

    def gemmEx(self, _, *arguments):
        *sizes, _, a, kind, lda, b, _, ldb, _, c, _, ldc, _, _ = arguments
        self._multiply(_DTYPES[kind], *sizes, a, lda, b, ldb, c, ldc)

    def gemmStridedBatchedEx(self, _, *arguments):
        *sizes, _, a, kind, lda, da, b, _, ldb, db, _, c, _, ldc, dc, count, _, _ = arguments
        dtype = np.dtype(_DTYPES[kind])
        for i in np.arange(count) * dtype.itemsize:
            at_a, at_b, at_c = int(a + i * da), int(b + i * db), int(c + i * dc)
            self._multiply(dtype, *sizes, at_a, lda, at_b, ldb, at_c, ldc)

    def _gemm_batched(self, _, *arguments, dtype):
        *sizes, _, a, lda, b, ldb, _, c, ldc, count = arguments
        pointers = (_array(table, count, np.uintp).tolist() for table in (a, b, c))
        for at_a, at_b, at_c in zip(*pointers, strict=True):
            self._multiply(dtype, *sizes, at_a, lda, at_b, ldb, at_c, ldc)

    sgemmBatched = functools.partialmethod(_gemm_batched, dtype="f4")
    dgemmBatched = functools.partialmethod(_gemm_batched, dtype="f8")
    cgemmBatched = functools.partialmethod(_gemm_batched, dtype="c8")
    zgemmBatched = functools.partialmethod(_gemm_batched, dtype="c16")


class Fft(_Library):
    """What CuPy calls of `cufft` for a transform along one axis, or a real one along all."""

    CUFFT_FORWARD, CUFFT_INVERSE = -1, 1
    # The dtypes of the input and the result.
    CUFFT_C2C, CUFFT_R2C, CUFFT_C2R = "FF", "fF", "Ff"
    CUFFT_Z2Z, CUFFT_D2Z, CUFFT_Z2D = "DD", "dD", "Dd"

    def __init__(self, runtime):
        super().__init__(runtime)
        # CuPy 14.3 makes its plans with `_create`.
        members = {"_note_work": self._note_work, "_create": classmethod(type.__call__)}
        self.Plan1d, self.PlanNd = (type("Plan", (kind,), members) for kind in (_Plan, _PlanNd))

    def _get_output_shape_and_dtype(self, a, dtypes, axis, size):
        return (*a.shape[:-1], size), dtypes[1]

    def get_current_plan(self):
        return None


class _Plan:
    gpus = work_area = None

    def __init__(self, size, dtypes, batch, devices):
        self._size, self._dtypes = size, dtypes

    def get_output_array(self, a):
        import cupy

        size = self._size // 2 + 1 if self._dtypes[0].islower() else self._size
        return cupy.empty((*a.shape[:-1], size), self._dtypes[1])

    def fft(self, a, out, direction):
        _refuse_misaligned(a, self._dtypes)
        self._note_work()
        if self._dtypes[0].islower():
            _on_host(out)[...] = np.fft.rfft(_on_host(a))
        elif direction == Fft.CUFFT_FORWARD:
            _on_host(out)[...] = np.fft.fft(_on_host(a))
        else:
            inverse = np.fft.irfft if self._dtypes[1].islower() else np.fft.ifft
            _on_host(out)[...] = inverse(_on_host(a), self._size, norm="forward")


class _PlanNd:
    gpus = work_area = None

    def __init__(self, shape, *layout):
        self.shape = tuple(shape)
        self._dtypes = next(part for part in layout if isinstance(part, str) and len(part) == 2)

    def get_output_array(self, a, order="C"):
        import cupy

        return cupy.empty((*a.shape[:-1], a.shape[-1] // 2 + 1), self._dtypes[1])

    def fft(self, a, out, direction):
        assert self._dtypes[0].islower()
        assert self.shape == a.shape
        _refuse_misaligned(a, self._dtypes)
        self._note_work()
        _on_host(out)[...] = np.fft.rfftn(_on_host(a))


def _refuse_misaligned(a, dtypes):
    if a.data.ptr % np.dtype(dtypes[0].upper()).itemsize:
        raise RuntimeError("CUFFT_INVALID_VALUE: the input is not aligned as a complex number")


def install(runtime):
    for package, name, library in [
        ("cupy_backends.cuda.libs", "cublas", Blas(runtime)),
        ("cupy.cuda", "cufft", Fft(runtime)),
    ]:
        sys.modules[f"{package}.{name}"] = library
        setattr(sys.modules[package], name, library)
