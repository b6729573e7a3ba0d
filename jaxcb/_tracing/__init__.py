"""From a Python call of a callback to the primitive.

`declaration` checks the options once, when the callback is made. For each call, `trace` flattens
the `arguments`, works out the `result_types`, and binds the primitive. The `origin` that it
attaches is what the derivative rules will need. Outside `jit`, `eager` wraps that in a small
compiled program.

`scalars`, `native_dtypes` and `cupy_types` serve functions that dictate their own dtypes, and
`callback_as_code` lets one callback be a rule of another.
"""
