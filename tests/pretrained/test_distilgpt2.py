"""The manual's first example and the soft prompt. Unlike the suite, these download a model."""

import pathlib
import re
import runpy

import jax
import numpy as np

from support import assert_close
from twins import to_jax, torch

ROOT = pathlib.Path(__file__).parents[2]


def test_the_manuals_example_agrees_with_pytorch():
    (code,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/pytorch.md").read_text(), re.M | re.S)
    found = {}
    exec(code, found)
    gradient = jax.device_get(found["gradient"])

    model, ids = found["model"], torch.tensor(np.asarray(found["ids"])).long()
    expected = model(ids, labels=ids, output_hidden_states=True)
    assert_close(found["output"].logits, to_jax(expected.logits))
    assert_close(found["output"].hidden_states[3], to_jax(expected.hidden_states[3]))
    expected.loss.backward()
    for name, parameter in model.named_parameters():
        wanted = parameter.grad.numpy()
        assert np.abs(gradient[name] - wanted).max() <= 1e-4 * np.abs(wanted).max(), name


def test_the_soft_prompts_loss_falls(capsys):
    runpy.run_path(str(ROOT / "examples/soft_prompt.py"))
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[0] > 5 > 0.1 > losses[-1]
    assert "Peru -> Lima" in output
