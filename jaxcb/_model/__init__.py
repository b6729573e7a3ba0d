"""What a call is. This is plain data, which every later stage reads.

`operation.Call` is the centre: a function, its options, and the arrays that go in and out. `nodes`
says where each array stands among the Python arguments. The function is Python (`functions`, with
its `parameters`), one of CuPy's own (`cupy_functions`), or C (`native_function`, with the signature
that `pointers` reads). `gufunc` parses the option `signature`.
"""
