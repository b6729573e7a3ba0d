"""The ways in which the handler reaches a function.

`route` defines a `Route`, and the `CallSite` that one is built for. `choice` picks among `python`,
`ufunc`, `numba_kernel`, `c_function` and `executors`.

A Python function gets its `arguments` from templates, and `wrappers` adds `nan_on`, residuals and
`progress` around it. Machine code gets its own in registers, by `c_arguments` and `convention`.
"""
