"""The one JAX primitive, whose parameter is an `Operation`.

`primitive` defines it with its types and effects, `sharding` places its values on a mesh, and
`batching` is its rule for `vmap`. `programs` runs it outside `jit`. Its derivatives are in
`_autodiff`, and its lowering in `_lowering`.
"""
