"""Tunes a soft prompt, so that a frozen distilgpt2 answers a country with its capital.

It needs PyTorch, transformers and Optax, and downloads the model (350 MB).
"""

import jax
import jax.numpy as jnp
import optax
from transformers import AutoModelForCausalLM, AutoTokenizer

import jaxcb

NAME, PROMPT_LENGTH, STEPS = "distilbert/distilgpt2", 4, 30
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Peru": "Lima"}

model = AutoModelForCausalLM.from_pretrained(NAME).eval()
tokenizer = AutoTokenizer.from_pretrained(NAME)
gpt2 = jaxcb.torch_callback(model)
embed = jaxcb.torch_callback(model.get_input_embeddings())

# Each of these words is one token.
countries, capitals = (
    jnp.array([tokenizer.encode(f" {word}") for word in words])
    for words in (CAPITALS, CAPITALS.values())
)


def next_logits(prompt):
    prompts = jnp.broadcast_to(prompt, (len(countries), *prompt.shape))
    inputs = jnp.concatenate([prompts, embed({}, countries)], axis=1)
    # With no params, the weights are the model's own: frozen, and never copied.
    return gpt2({}, inputs_embeds=inputs, logits_to_keep=1).logits


def loss(prompt):
    return optax.softmax_cross_entropy_with_integer_labels(next_logits(prompt), capitals).mean()


@jax.jit
def step(prompt, state):
    value, gradient = jax.value_and_grad(loss)(prompt)
    updates, state = optimizer.update(gradient, state)
    return optax.apply_updates(prompt, updates), state, value


optimizer = optax.adam(0.03)
prompt = 0.1 * jax.random.normal(jax.random.key(0), (PROMPT_LENGTH, model.config.n_embd))
state = optimizer.init(prompt)
for count in range(STEPS + 1):
    prompt, state, value = step(prompt, state)
    if count % 5 == 0:
        print(f"step {count:2}: loss {value:.3f}")

for country, tokens in zip(CAPITALS, next_logits(prompt).argmax(-1).tolist(), strict=True):
    print(f"{country} ->{tokenizer.decode(tokens)}")
