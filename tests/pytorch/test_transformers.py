"""Tiny Hugging Face models, made from a configuration and called as their manuals do."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jaxcb import torch_callback

from support import assert_close
from twins import gradient_of, parameters_of, to_jax, torch, twin_of

pytestmark = pytest.mark.cpu_only

IDS = np.int32([[3, 9, 4, 2], [5, 6, 1, 1]])
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "GPT2LMHeadModel": {"n_embd": 8, "n_layer": 2, "n_head": 2},
    "LlamaForCausalLM": SIZES,
    "BertForMaskedLM": SIZES,
    "T5ForConditionalGeneration": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1},
}


def model_of(name):
    kind = getattr(pytest.importorskip("transformers"), name)
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 0}
    torch.manual_seed(0)
    return kind(kind.config_class(vocab_size=12, **tokens, **MODELS[name])).eval()


@pytest.mark.parametrize("name", MODELS)
def test_the_outputs_and_the_gradient(name):
    model = model_of(name)
    net, twin = torch_callback(model), twin_of(model, 0.01)
    given = {"input_ids": IDS, "labels": IDS, "attention_mask": np.int32(IDS != 1)}
    tensors = {key: torch.tensor(value).long() for key, value in given.items()}
    expected = twin(**tensors, output_hidden_states=True)
    states = next(key for key in expected if key.endswith("hidden_states"))

    def loss(params):
        output = net(params, **given, output_hidden_states=True)
        return output.loss, output

    gradient, found = jax.jit(jax.grad(loss, has_aux=True))(parameters_of(twin))
    assert isinstance(found, type(expected))
    assert list(found) == list(expected)
    for part in (lambda y: y.logits, lambda y: y[0], lambda y: y[states]):
        assert_close(part(found), to_jax(part(expected)), 1e-4)
    wanted = gradient_of(expected.loss, twin)
    assert_close(ravel_pytree(gradient)[0], ravel_pytree(wanted)[0], 1e-4)

    again = model(**tensors, output_hidden_states=True)[states]
    pristine = model_of(name)(**tensors, output_hidden_states=True)[states]
    assert_close(to_jax(again), to_jax(pristine))


def test_options_a_state_dict_and_forward_mode():
    model = model_of("GPT2LMHeadModel")
    net, ids = torch_callback(model), torch.tensor(IDS).long()
    expected = model(ids, logits_to_keep=1, return_dict=False)
    found = net(model.state_dict(), ids, logits_to_keep=1, return_dict=False)
    assert_close(found, (to_jax(expected[0]), None))

    def loss(embeddings):
        return net({}, inputs_embeds=embeddings, labels=IDS).loss

    x = to_jax(model.transformer.wte(ids))
    assert_close(jax.jvp(loss, [x], [x**2])[1], (jax.grad(loss)(x) * x**2).sum(), 1e-3)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("name", MODELS)
def test_checkpointed_blocks_with_dropout_in_a_watched_first_call_and_after(name):
    model, key = model_of(name).train(), jax.random.key(0)
    checkpointed = twin_of(model)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": False})

    class Loss(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, ids):
            return self.inner(ids, labels=ids, use_cache=False).loss

    def gradients(module):
        net = torch_callback(module, jax.ShapeDtypeStruct((), "f4"))
        gradient = jax.jit(jax.grad(lambda params: net(params, IDS, rng_key=key)))
        return [ravel_pytree(gradient(parameters_of(module)))[0] for _ in range(2)]

    assert_close(gradients(Loss(checkpointed)), gradients(Loss(model))[::-1], 1e-4)
