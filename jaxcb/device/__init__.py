"""CUDA: its FFI entry in C++, and arrays over XLA's buffers on XLA's stream.

`libraries` chooses a call's array library, on any platform. `cupy_arrays` and `torch_arrays`
implement the interface of `host.library` for CuPy and PyTorch.
"""
