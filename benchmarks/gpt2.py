"""The time and the peak memory of a gradient of GPT-2, beside plain PyTorch's, on one thread.

The model has the size of distilgpt2, with random weights, so that nothing is downloaded.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

import jaxcb

from footprint import forget_peak, in_new_process, peak_bytes
from timing import Case, print_table

TOKENS = np.random.default_rng(0).integers(0, 50257, (1, 256), np.int32)
CHECKED = "transformer.ln_f.bias"
OPTIONS = {"default": {}, "copy_inputs=False": {"copy_inputs": False}}


def _gpt2(**sizes: int) -> Any:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, **sizes)).eval()


def _params(model: Any) -> dict[str, jax.Array]:
    return {name: jnp.array(p.detach()) for name, p in model.named_parameters()}


def _in_pytorch(model: Any, tokens: Any, *, is_frozen: bool = False) -> Callable[[], Any]:
    ids, weights = torch.tensor(tokens).long(), dict(model.named_parameters())
    wanted = {CHECKED: weights[CHECKED]} if is_frozen else weights

    def gradient() -> Any:
        found = torch.autograd.grad(model(ids, labels=ids).loss, [*wanted.values()])
        return dict(zip(wanted, found, strict=True))[CHECKED]

    return gradient


def _in_jax(
    model: Any,
    params: Any,
    tokens: Any,
    options: Any,
    *,
    is_eager: bool = False,
    is_frozen: bool = False,
) -> Callable[[], Any]:
    net = jaxcb.torch_callback(model, **options)
    wanted = {CHECKED: params[CHECKED]} if is_frozen else params
    frozen = {name: value for name, value in params.items() if name not in wanted}
    gradient = jax.grad(lambda wanted, frozen: net(wanted | frozen, tokens, labels=tokens).loss)
    gradient = gradient if is_eager else jax.jit(gradient)
    jax.eval_shape(gradient, wanted, frozen)
    return lambda: jax.block_until_ready(gradient(wanted, frozen))[CHECKED]


def cases() -> Iterator[Case]:
    model = _gpt2()
    params, limit = _params(model), _in_pytorch(model, TOKENS)
    for title, options in OPTIONS.items():
        runs = {"jaxcb": _in_jax(model, params, TOKENS, options), "limit": limit}
        yield Case(f"gradient of GPT-2, {title}", runs, limit(), unit="ms")


def _peak_over_weights(case: dict[str, bool], contender: str) -> float:
    """On a few tokens, so that the weights are what counts."""
    _peak(_gpt2(n_embd=12), case, contender)  # Loads whatever is loaded once.
    return _peak(_gpt2(), case, contender)


def _peak(model: Any, case: dict[str, bool], contender: str) -> float:
    tokens = TOKENS[:, :8]
    params = jax.block_until_ready(_params(model))
    if contender in OPTIONS:
        run = _in_jax(model, params, tokens, OPTIONS[contender], **case)
    else:
        run = _in_pytorch(model, tokens, is_frozen=case.get("is_frozen", False))
    before = forget_peak()
    for _ in range(2):
        run()
    return (peak_bytes() - before) / sum(value.nbytes for value in params.values())


def peak_memory() -> None:
    contenders = [*OPTIONS, "PyTorch"]
    titles = {"jit": {}, "eager": {"is_eager": True}, "frozen but for a bias": {"is_frozen": True}}
    rows = [
        [
            f"peak memory / GPT-2's weights, {title}",
            *(f"{in_new_process(_peak_over_weights, case, name):.2f}" for name in contenders),
        ]
        for title, case in titles.items()
    ]
    print_table(["Case", *contenders], rows)
