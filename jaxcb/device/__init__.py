"""CUDA: its FFI entry, CuPy and PyTorch on XLA's stream, and the route through the host."""
