"""The checks on a function that need Python. The audit of memory is in the C++ handler.

`returned_values` checks and stores what a function returns. `fractions` and `numba_stores` keep
fractions out of an integer result. When a call fails, `reporter` words the error, and `lifetime`
cuts any surviving array off from XLA's memory.
"""
