"""From the primitive to a custom call, and the plan that the handler follows for it.

`lowering` is the rule that JAX calls. It gets a `plan`, and emits one custom call with that plan's
key. Four cases take a detour: a batch that is split over devices (`partitioning`), a call that only
one device may make (`run_once`), NumPy code in an accelerator's program (`via_host`), and CuPy's
own functions (`cupy_calls`).

A *driver* decides at run time which calls to make, as finite differences do. `drivers` lowers one
to a custom call, and `nested` runs the calls that it asks for.
"""
