"""What `torch_callback` is made of. Importing any module here imports PyTorch.

`assembly` builds an ordinary callback from three parts: a `function.TorchFunction`, the result
types that `inference` finds, and the `rules`, which take derivatives through `autograd` and
`forward_mode`. `to_jax` converts a call's tensors and strings, and `results` what it returns.

A module runs as a private copy (`copying`, `reuse`) with the call's `weights` in it (`modules`).
Each run of the user's code is an `attempt`. The first for each kind of arguments is under a
`watch`, which follows the `origins` of each value and records the code's `habits`, such as the
tensors that it changes in place. Later runs rely on those. A `trial` is a watched run on
placeholders, which gives the result's shapes.
"""
