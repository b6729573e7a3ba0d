"""Helpers that the other folders share, and that depend on none of them.

`_compat` has every use of JAX's private parts, and `errors` the wording and delivery of a running
call's errors. `portable` pickles callbacks; stored pickles name it, so it must keep its path. The
other files are small and independent.
"""
