"""What `torch_callback` is made of. Importing any module here imports PyTorch.

`assembly` builds a callback from a `function.TorchFunction`, the types that `inference` finds, and
`rules`, which take derivatives through `autograd` and `forward_mode`.

A module runs as a private copy (`copying`) with the call's weights in it (`modules`). The first run
for each kind of arguments is under a `watch`, which follows the `origins` of each value and fills
in the code's `habits`. Later runs rely on those. A `trial` is a watched run on placeholders.
"""
