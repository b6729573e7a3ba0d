"""Modules whose buffers change, such as the statistics of batch normalisation."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import torch_callback

from support import Type, assert_close, random, run
from twins import X, parameters_of, refused, to_jax, torch

pytestmark = pytest.mark.cpu_only
nn = torch.nn
BATCHES = np.asarray(random((4, 5, 3)))


def normalising():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2, momentum=None), nn.Tanh())


def buffers_of(module):
    return to_jax(dict(module.named_buffers()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("prepare", [lambda module: module, torch.jit.script], ids=["", "scripted"])
@pytest.mark.parametrize(
    "types", [None, Type((5, 2), "f4"), lambda params, input: Type((5, 2), "f4")]
)
def test_training_in_a_scan_gives_pytorchs_statistics(types, prepare):
    module, twin = prepare(normalising()), normalising()
    net = torch_callback(module, types, return_buffers=True)

    def step(state, batch):
        def loss(params):
            y, buffers = net(params | state[1], batch)
            return (y**3).sum(), buffers

        gradient, buffers = jax.grad(loss, has_aux=True)(state[0])
        return (jax.tree.map(lambda p, g: p - 0.1 * g, state[0], gradient), buffers), None

    found, _ = jax.lax.scan(step, (parameters_of(module), buffers_of(module)), BATCHES)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for batch in BATCHES:
        optimizer.zero_grad()
        (twin(torch.tensor(batch)) ** 3).sum().backward()
        optimizer.step()
    assert_close(found, (parameters_of(twin), buffers_of(twin)), 1e-4)
    assert_close(buffers_of(module), buffers_of(normalising()))


def test_buffers_under_vmap_and_in_a_pickle_have_no_derivative():
    net = pickle.loads(pickle.dumps(torch_callback(normalising(), return_buffers=True)))

    def mean(batch):
        return net({}, batch)[1]["1.running_mean"]

    weight = parameters_of(normalising())["0.weight"]
    assert_close(jax.vmap(mean)(BATCHES), BATCHES.mean(1) @ weight.T)
    for mode in (jax.jacfwd, jax.jacrev):
        assert not mode(mean)(BATCHES[0]).any()


class Averaging(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update, self.weight = update, nn.Parameter(torch.ones(3))
        self.register_buffer("mean", torch.ones(2**15))
        self.register_buffer("scratch", torch.ones(3), persistent=False)

    def forward(self, x):
        self.scratch += 1
        self.update(self, x.detach().sum())
        forces = torch.autograd.grad((self.weight * x**3).sum(), x, create_graph=True)[0]
        return forces * self.scratch


UPDATES = {
    "in place": lambda module, total: module.mean.add_(total),
    "through data": lambda module, total: module.mean.data.add_(total),
    "assigned to data": lambda module, total: setattr(module.mean, "data", module.mean + total),
    "replaced": lambda module, total: setattr(module, "mean", module.mean + total),
}


@pytest.mark.parametrize("types", [None, Type((3,), "f4")], ids=["", "declared"])
@pytest.mark.parametrize("kind", UPDATES)
def test_a_changed_buffer_is_returned_or_an_error(kind, types):
    module = Averaging(UPDATES[kind])
    net = torch_callback(module, types, return_buffers=True)
    for given in ({}, {"mean": jnp.ones(2**15)}) * 2:
        assert_close(net(given, X), (6 * X**2, {"mean": jnp.full(2**15, 1 + X.sum())}))
        with refused(r"changes the module's buffer mean.* return_buffers=True.* eval\(\)"):
            run(torch_callback(module, types), given, X)
    assert_close(jax.jacfwd(lambda x: net({}, x)[0])(X), jnp.diag(12 * X))
    assert (module.mean == 1).all()


def test_switching_to_training_is_noticed_by_a_compiled_program():
    module = normalising().eval()
    net, params = jax.jit(torch_callback(module)), parameters_of(module)
    expected = copy.deepcopy(module)(torch.tensor(BATCHES[0]))
    assert_close(net(params, BATCHES[0]), to_jax(expected))
    module.train()
    with refused("buffer 1.running_mean"):
        run(net, params, BATCHES[0])


def test_only_a_module_has_buffers():
    with pytest.raises(TypeError, match="sin: got return_buffers=True, but it is a function"):
        torch_callback(torch.sin, return_buffers=True)
