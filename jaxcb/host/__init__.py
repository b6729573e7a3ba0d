"""The CPU: its FFI entry and NumPy views in C++, and the interface of an array `library`."""
