"""Carries a residual, which is any Python object, from `def_fwd` to a rule.

A JAX program can hold only arrays. So the residual waits in a `store`, and the program carries one
of the `tickets` in its place. `calls` adds the ticket to the two calls while they are traced, and
`exchange` trades residual and ticket while they run. `remote` does that for an executor's workers.
`changes` notices a residual that a later call has overwritten.
"""
