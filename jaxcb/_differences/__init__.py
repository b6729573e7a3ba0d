"""`def_finite_difference`. The differences are taken at run time, once for each batch.

`rule` is what the method declares, from the `options` that it checks. It binds `operations`, which
are drivers: host code that evaluates the function as often as it needs. `sampling` turns their
arrays into the vectors that `numerics` works on, and `report` words what that finds.

`record` ties a derivative to its forward pass, and `saving` takes the slopes there. Where there is
a `def_jvp`, `exact_columns` stands in for differences in reverse mode.
"""
