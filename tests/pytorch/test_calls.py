"""Arguments and results look as they do in PyTorch."""

import collections
import dataclasses
import pickle
import types
from typing import Optional

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcb
from jaxcb import torch_callback

from support import VMAP_METHODS, Type, assert_close, eager_and_jit, raises_in_call, run
from twins import X, parameters_of, to_jax, torch, twin_of

pytestmark = pytest.mark.cpu_only
nn = torch.nn


@eager_and_jit
def test_which_values_arrive_as_they_are(mode):
    seen = []

    def f(x, a, b: "int | None", c=0, d: Optional[bool] = None, e=0.5, options=None, **rest):  # noqa: UP045
        seen[:] = map(type, [a, b, c, d, e, options["how"], options["n"], *rest.values()])
        return x

    def call(x):
        options = {"how": "sum", "n": 1}
        return torch_callback(f)(x, 1, 2, 3, True, 4, options, f=False, g=5, h="mean")

    run(mode(call), X)
    tensor = torch.Tensor
    assert seen == [tensor, int, int, bool, tensor, str, tensor, bool, tensor, str]


def reduced(x, how: str, power: int = 1, flag: bool = False):
    y = x ** [1, 2, 3][power] * (2 if flag is True else 1)
    return {"sum": y.sum, "mean": y.mean}[how]()


@pytest.mark.parametrize("method", VMAP_METHODS)
def test_python_values_under_transformations(method):
    f, x = torch_callback(reduced, vmap_method=method), jnp.stack([X, X + 1])

    def derivatives(g):
        return [jax.vmap(t(g))(x) for t in (lambda g: g, jax.grad, jax.jacfwd, jax.hessian)]

    found = derivatives(lambda x: f(x, "mean", 2, flag=True))
    assert_close(found, derivatives(lambda x: 2 * (x**3).mean()))


def test_python_values_in_check_and_in_a_pickle():
    f = pickle.loads(pickle.dumps(torch_callback(reduced)))
    assert "ok: def_vjp in x agrees" in repr(jaxcb.check(f, X, "sum", 1))
    assert_close([f(X, "sum", 0, flag) for flag in (1, True)], [X.sum(), 2 * X.sum()])


def test_a_function_that_fails_on_an_integer_runs_once_and_takes_an_array():
    runs = []

    def f(x, t: int):
        runs.append(t)
        return x * torch.cos(t)

    g = torch_callback(f, "x")
    with raises_in_call(TypeError, "must be Tensor, not int"):
        run(g, X, 3)
    assert runs == [3]
    assert_close(g(X, jnp.array(3)), X * np.cos(3, dtype="f4"))


def test_a_signature_still_counts_an_integer():
    f = torch_callback(lambda x, n=1: x.sum() * n, signature="(k),()->()")
    assert_close(f(X, 2), 2 * X.sum())


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_a_tensor_serves_as_an_array(dtype, shape):
    tensor = torch.arange(np.prod(shape)).reshape(shape[::-1]).to(dtype).t()
    found = torch_callback(lambda parts: parts[0].clone())([tensor])
    assert found.tolist() == tensor.tolist()


def test_tensors_that_jax_cannot_hold():
    with pytest.raises(ValueError, match=r"neg: .* has the value 4294967296.* jax_enable_x64"):
        torch_callback(torch.neg)(torch.tensor([2**32]))
    with pytest.raises(TypeError, match=r"x\[0\] is a sparse"):
        torch_callback(lambda x: x)([torch.eye(2).to_sparse()])


def tied(by_memory=False):
    module = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
    module[2].weight = nn.Parameter(module[0].weight) if by_memory else module[0].weight
    return module


@eager_and_jit
@pytest.mark.parametrize("shift", [None, 0.5], ids=["own", "another"])
def test_a_state_dict_serves_as_params(mode, shift):
    module, x = tied(), torch.tensor(X[None], requires_grad=True)
    twin = module if shift is None else twin_of(module, shift)
    net, y = torch_callback(module), twin(x).sum()
    expected = to_jax((y, torch.autograd.grad(y, x)[0]))
    params = twin.state_dict()
    assert_close(mode(jax.value_and_grad(lambda x: net(params, x).sum()))(X[None]), expected)


@pytest.mark.parametrize("by_memory", [False, True])
@pytest.mark.parametrize("method", ["sequential", "expand_dims"])
def test_tied_weights_must_be_equal(by_memory, method):
    module = tied(by_memory)[:3]
    net = jax.vmap(torch_callback(module, vmap_method=method), (None, 0))
    weight, x = jnp.eye(3), jnp.stack([X, X])
    both, one = {"0.weight": weight, "2.weight": weight}, {"2.weight": weight}
    assert_close(net(both, x), net(one, x))
    parts, whole = (jax.grad(lambda p: net(p, x).sum())(p) for p in (both, one))
    assert_close(sum(parts.values()), whole["2.weight"])
    assert np.isnan(net(dict.fromkeys(both, weight * np.nan), x)).all()
    with raises_in_call(ValueError, r"0.weight and 2.weight.* named_parameters\(\)"):
        run(net, both | {"0.weight": 2 * weight}, x)


def test_one_changed_name_in_a_state_dict_does_not_untie_a_weight():
    module = tied()
    with raises_in_call(ValueError, "one tied weight"):
        run(torch_callback(module), module.state_dict() | {"2.weight": torch.eye(3)}, X[None])


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    values: object
    cache: object

    @property
    def total(self):
        return self.values.sum()


class ByAttribute(dict):
    __getattr__ = dict.__getitem__


class OwnNamespace(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class NoDict(collections.UserDict):
    def __getattr__(self, name):
        if name not in self.__dict__.get("data", ()):
            raise AttributeError(name)
        return self.data[name]


@dataclasses.dataclass
class Fields:
    logits: object
    cache: object


@pytest.mark.parametrize("kind", [ByAttribute, OwnNamespace, NoDict, Fields, types.SimpleNamespace])
def test_a_result_keeps_its_class(kind):
    f = torch_callback(lambda x: kind(logits=x**2, cache=object()))
    results = [f(X), jax.jit(f)(X), jax.tree.map(lambda y: y[0], jax.vmap(f)(X[None]))]
    for result in (*results, pickle.loads(pickle.dumps(results[0]))):
        assert isinstance(result, kind)
        assert result.cache is None
        assert_close([result.logits, *jax.tree.leaves(result)], [X**2] * 2)
        if isinstance(result, collections.abc.Mapping):
            assert result["logits"] is result.logits
    for mode in (jax.grad, jax.jacfwd):
        assert_close(mode(lambda x: f(x).logits.sum())(X), 2 * X)


def test_the_parts_of_a_result():
    def f(x):
        inner = collections.UserDict(n=3, size=x.shape, text="a", queue=collections.deque([x]))
        return Frozen(x, [inner, nn.Tanh(), np.ones(2, "f4")])

    found = torch_callback(f)(X)
    assert_close(found.total, X.sum())
    inner = {"n": np.int32(3), "size": np.int32([3]), "text": None, "queue": [X]}
    assert_close(found.cache, [inner, None, np.ones(2, "f4")])
    with pytest.raises(TypeError, match=r"returned a Normal, .* Return the tensors"):
        torch_callback(lambda x: torch.distributions.Normal(x, x))(X)


def test_a_declared_result_decides_the_class():
    def f(x):
        return ByAttribute(logits=x**2)

    for declared in ({"logits": Type((3,), "f4")}, f(torch.ones(3))):
        g = torch_callback(f, declared)
        assert isinstance(g(X), ByAttribute) == isinstance(declared, ByAttribute)
        assert_close(jax.grad(lambda x, g=g: g(x)["logits"].sum())(X), 2 * X)


def test_a_trial_ignores_the_callers_mode():
    module = nn.Linear(3, 3)
    f = torch_callback(lambda x: torch.autograd.grad(module(x).sum(), x, create_graph=True)[0])
    with torch.inference_mode():
        found = run(f, X)
    assert_close(found, parameters_of(module)["weight"].sum(0))
