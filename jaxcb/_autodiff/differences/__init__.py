"""`def_finite_difference`: JAX code around a call, so that it serves every kind of function.

`rule` checks the options and binds the `operations`. Those expand into plain functions, which
choose `steps`, move inputs together in `columns` or `bands`, and turn an `evaluation` into
`slopes`, with a `search` for tiny values. A `neighbourhood` puts them together for one point.
"""
