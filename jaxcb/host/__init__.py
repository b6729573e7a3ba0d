"""The CPU: its FFI entry, NumPy views, floating-point mode and huge pages."""
