"""What a gradient holds, and the aliases that spare it a copy of the weights."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import torch_callback

from support import assert_close, random, run, run_script
from twins import assert_like_a_first_call, gradient_of, parameters_of, torch

pytestmark = pytest.mark.cpu_only
nn, checkpoint = torch.nn, pytest.importorskip("torch.utils.checkpoint").checkpoint

PEAKS = """
import json, pathlib, torch

def peak():
    return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

def peaks(width):
    module = torch.nn.Sequential(*[torch.nn.Linear(width, width) for _ in range(12)])
    params, x = {k: jnp.array(p.detach()) for k, p in module.named_parameters()}, jnp.ones(width)

    def measure(fn, argument, mode, *given, **options):
        net = jaxcb.torch_callback(fn, **options)
        gradient = mode(jax.grad(lambda x, p=module.state_dict(): net(p, x).sum(), argument))
        jax.eval_shape(gradient, x, *given)
        gc.collect()
        gc.freeze()
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        before = peak()
        for _ in range(2):
            jax.block_until_ready(gradient(x, *given))
        return (peak() - before) / sum(p.nbytes for p in params.values())

    def function(p, x):
        return torch.func.functional_call(module, p, (x,))

    return {
        "jit": measure(module, 1, jax.jit, params),
        "eager": measure(module, 1, lambda f: f, params),
        "function": measure(function, 1, jax.jit, params),
        "no copies": measure(module, 1, jax.jit, params, copy_inputs=False),
        "no copies, eager": measure(module, 1, lambda f: f, params, copy_inputs=False),
        "frozen": measure(module, 0, jax.jit, params),
        "state_dict": measure(module, 0, jax.jit),
    }

peaks(8)  # Loads whatever is loaded once.
print(json.dumps(peaks(1024)))
"""


def test_the_peak_of_a_gradient_over_the_weights():
    peaks = json.loads(run_script(PEAKS, MALLOC_MMAP_THRESHOLD_="1000000", OMP_NUM_THREADS="1"))
    limits = {"no copies": 1.3, "no copies, eager": 1.3, "frozen": 1.3, "state_dict": 0.3}
    assert {case: peak for case, peak in peaks.items() if peak > limits.get(case, 2.5)} == {}


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(192, 192), nn.Tanh(), nn.Linear(192, 2))


@pytest.mark.parametrize("copies", [True, False])
def test_large_gradients(copies):
    module = wide()
    net, x = torch_callback(module, copy_inputs=copies), np.array(random((192,)))
    assert_like_a_first_call(net, module, 0.01, x)


def test_a_large_gradient_in_several_parts():
    def f(np, table, ids):
        rows = (
            table[ids]
            if np is jnp
            else torch.gather(table, 0, ids[:, None].expand(3, 128), sparse_grad=True)
        )
        return table, np.tanh(rows @ table.T), table * table

    def gradient(g):
        def loss(table):
            return sum((part**2).sum() for part in g(table, jnp.array([3, 3, 5])))

        return jax.jit(jax.grad(loss))(random((256, 128)) / 10)

    found = gradient(torch_callback(lambda table, ids: f(torch, table, ids)))
    assert_close(found, gradient(lambda table, ids: f(jnp, table, ids)), 1e-4)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"scale_grad_by_freq": True}])
def test_the_gradient_of_a_large_embedding(options):
    module, ids = nn.Embedding(256, 128, **options), np.int32([[3, 5], [5, 0]])
    net, expected = torch_callback(module), module(torch.tensor(ids)).cos().sum()
    found = run(jax.grad(lambda params: jnp.cos(net(params, ids)).sum()), parameters_of(module))
    assert_close(found, gradient_of(expected, module))


def test_a_large_embedding_in_a_checkpoint():
    def rows(table, ids):
        return nn.functional.embedding(ids, table).cos().sum()

    f = torch_callback(lambda *args: checkpoint(rows, *args, use_reentrant=False))
    table, ids = random((256, 128)), jnp.array([3, 3, 5])
    assert_close(jax.grad(f)(table, ids), jax.grad(lambda t: jnp.cos(t[ids]).sum())(table))


@pytest.mark.parametrize("method", ["sequential", "parallel", "expand_dims"])
def test_weights_that_have_moved_before_the_backward_pass(method):
    """A scan gives the rule slices of what it has saved, and reuses the forward pass's buffers."""
    module, x = wide(), random((2, 192))

    def derivatives(net):
        def loss(params):
            def step(total, scale):
                scaled = jax.tree.map(lambda p: scale * p, params)
                return total + jax.vmap(net, (None, 0))(scaled, x) ** 2, None

            return jax.lax.scan(step, jnp.zeros((2, 2)), jnp.arange(1.0, 4))[0].sum(0)

        params = parameters_of(module)
        return jax.jit(lambda p: (jax.jacrev(loss)(p), jax.jvp(loss, [p], [p])))(params)

    def twin(p, x):
        return p["2.weight"] @ jnp.tanh(p["0.weight"] @ x + p["0.bias"]) + p["2.bias"]

    net = torch_callback(module, copy_inputs=False, vmap_method=method)
    assert_close(derivatives(net), derivatives(twin), 1e-4)


def test_a_gradient_without_copies_runs_once_and_a_kept_weight_is_a_copy():
    module, x, runs, kept = wide(), random((192,)), [], []
    params = parameters_of(module)

    def gradient():
        net = torch_callback(module, copy_inputs=False)
        run(jax.jit(jax.grad(lambda params: net(params, x).sum())), params)

    module.register_forward_hook(lambda layer, args, y: runs.append(type(y)))
    gradient()
    assert runs.count(torch.Tensor) == 1
    module[0].register_forward_hook(lambda layer, args, y: kept.append(layer.weight))
    gradient()
    assert kept[0].data_ptr() != params["0.weight"].unsafe_buffer_pointer()
