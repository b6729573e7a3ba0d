"""Differentiation of the primitive.

`differentiation` registers the JVP and the transpose with JAX, and asks a call's rules for the
work. `rule` has the two kinds of those:

- A *direct* rule gives the tangent at once, as JAX code: `linear`, `jax_jvp`, `value_and_jacobian`.
- A *deferred* rule waits inside a `jacobian` operation until JAX has chosen forward or reverse
  mode: `jvp_vjp`, `jacobian_operator`, and an `approximation` such as finite differences.

`def_fwd` gives a deferred rule its residual, `rule_builder` assembles the call of a rule's code,
and `failed_members` handles `nan_on`. `values` and `flat` are helpers for batched arrays.
"""
