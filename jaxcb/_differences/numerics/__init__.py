"""Finite differences that check themselves, in NumPy alone.

`steps` says how far a value may move. `lines` moves a batch of points along inputs or directions,
and samples the function there. `slopes` takes one difference along each line, and `check` tests
them all with one more. The lines that fail go to `search`, which samples the steps that
`next_step` asks for, until `ladder` finds them steady. `products` makes a Jacobian, a JVP or a VJP
of the slopes.
"""
