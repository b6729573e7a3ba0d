"""Caches and logs outside a module. They are never edited, and never give a stale value."""

import functools
import threading

import jax
import numpy as np
import pytest

from jaxcb import torch_callback

from support import Type, assert_close, run
from twins import X, parameters_of, refused, to_jax, torch, twin_of

pytestmark = pytest.mark.cpu_only
nn = torch.nn
declared_or_not = pytest.mark.parametrize("types", [None, Type((3,), "f4")], ids=["", "declared"])
value_or_gradient = pytest.mark.parametrize("mode", [lambda f: f, jax.jacrev], ids=["", "jacrev"])
fake_or_real = pytest.mark.parametrize("reads", [False, True], ids=["fake", "placeholders"])


class Layer(nn.Linear):
    def __init__(self, function):
        torch.manual_seed(0)
        super().__init__(3, 3)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def cached_in(cache, make):
    if not cache:
        cache.append(make())
    return cache[0]


FROM_WEIGHTS = {
    "a product": lambda layer: layer.bias**2,
    "a view": lambda layer: layer.weight.detach()[1],
    "a table that is filled": lambda layer: torch.zeros(3).copy_(layer.bias.detach()),
    "a number": lambda layer: layer.bias.sum().item(),
    "an array": lambda layer: torch.from_numpy(layer.bias.detach().numpy() ** 2),
}


@declared_or_not
@value_or_gradient
@pytest.mark.parametrize("kind", FROM_WEIGHTS)
def test_a_value_from_params_is_an_error_until_it_is_cleared(kind, mode, types):
    cache, make = [], FROM_WEIGHTS[kind]
    module = Layer(lambda layer, x: x * cached_in(cache, lambda: make(layer)))
    net = torch_callback(module, types)

    def check(shift):
        twin = twin_of(module, shift)
        found = run(mode(lambda x: net(parameters_of(twin), x)), X)
        scale = to_jax(torch.as_tensor(make(twin)))
        assert_close(found, mode(lambda x: x * scale)(X))

    if types:
        check(0.5)
    for shift in (1.0, 2.0):
        with refused("earlier call made from its params.* Clear that cache"):
            check(shift)
        cache.clear()
        check(shift)


def plain_call(net, params):
    return run(net, params, X)


def gradient(net, params):
    return run(jax.jacrev(net), params, X)


def half_precision_call(net, params):
    return run(net, params, X.astype("f2"))


@pytest.mark.parametrize(
    ("other", "filling", "fills"),
    [
        (gradient, plain_call, lambda layer, x: not layer.bias.requires_grad),
        (plain_call, gradient, lambda layer, x: layer.bias.requires_grad),
        (plain_call, half_precision_call, lambda layer, x: x.dtype == torch.half),
    ],
    ids=["without a gradient", "with one", "for another dtype"],
)
def test_a_cache_that_only_one_kind_of_call_fills(other, filling, fills):
    cache = []

    def forward(layer, x):
        if cache or fills(layer, x):
            return x * cached_in(cache, lambda: layer.bias.detach() ** 2)
        return x * layer.bias**2

    net = torch_callback(Layer(forward), Type((3,), "f4"))
    for call in (other, other, filling):
        call(net, {"bias": X})
    for call in (other, filling):
        with refused("Clear that cache"):
            call(net, {"bias": 2 * X})


@declared_or_not
def test_a_value_from_the_modules_own_weights_serves_until_params_has_others(types):
    cache = []
    module = Layer(lambda layer, x: x * cached_in(cache, lambda: layer.bias**2))
    net, params = torch_callback(module, types), parameters_of(module)
    for given in ({}, {}, {"weight": params["weight"]}):
        assert_close(net(given, X), X * params["bias"] ** 2)
    with refused("its own bias, or a value cached from it"):
        run(torch_callback(module, types), params, X)


def test_a_trial_leaves_what_plain_pytorch_would_of_the_weights():
    cache = []
    module = Layer(lambda layer, x: x * cached_in(cache, lambda: layer.bias**2))
    jax.eval_shape(torch_callback(module), parameters_of(twin_of(module, 1.0)), X)
    assert_close(to_jax(module(torch.tensor(X))), X * parameters_of(module)["bias"] ** 2)


@fake_or_real
@pytest.mark.parametrize("make", [lambda x: x, lambda x: x.cumsum(0)[1:][0], lambda x: float(x[2])])
def test_a_value_from_placeholders_is_an_error(make, reads):
    cache = []
    f = torch_callback(
        lambda x: cached_in(cache, lambda: make(x)) * (x if not reads or x.any() else -x)
    )
    with refused("made from placeholders"):
        run(f, X)
    assert type(cache[0]) in (torch.Tensor, float)
    cache.clear()
    assert_close(f(X), X * to_jax(torch.as_tensor(make(torch.tensor(X)))))


@declared_or_not
@fake_or_real
def test_tables_that_are_made_from_shapes(types, reads):
    made, tables, filled = [], [], torch.zeros(3)

    @functools.cache
    def steps(size):
        made.append(size)
        filled.copy_(torch.arange(size))
        return torch.arange(size)

    def forward(layer, x):
        twos = cached_in(tables, lambda: torch.ones_like(x) + x.new_ones(()))
        return (layer.bias if not reads or x.any() else x) * steps(len(x)) * twos + filled

    net = torch_callback(Layer(forward), types)
    for bias in (X, -X, X):
        assert_close(net({"bias": bias}, X), (2 * bias + 1) * np.arange(3, dtype="f4"))
    assert made == [3]


def test_a_cached_method_has_one_entry_for_all_calls():
    class Tables(nn.Module):
        @functools.cache  # noqa: B019
        def steps(self, size):
            return torch.arange(size)

        def forward(self, x):
            return x * self.steps(len(x))

    net = torch_callback(Tables())
    assert_close([net({}, X), net({}, X)], [X * np.arange(3, dtype="f4")] * 2)
    assert Tables.steps.cache_info().currsize == 1


@declared_or_not
def test_a_workspace_that_each_call_overwrites(types):
    work = torch.zeros(3)
    net = torch_callback(Layer(lambda layer, x: work.copy_(layer.bias * x) + 1), types)
    assert_close([net({"bias": b}, X) for b in (X, -X)], [1 + X * X, 1 - X * X])


class Recorder:
    def __init__(self, module):
        self.module, self.names = module, {module[0]: "first"}
        self.by_name, self.by_layer, self.log, self.total = {}, {}, [], 0
        module[0].register_forward_hook(self.record)

    def record(self, layer, args, y):
        self.last = self.by_name[self.names[layer]] = self.by_layer[layer] = y.detach()
        self.log.append(y)
        self.total = self.total + y.detach()


@declared_or_not
@value_or_gradient
def test_a_hook_that_records_activations(mode, types):
    module = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    recorder, net = Recorder(module), torch_callback(module, types)
    for shift in (0.0, 0.5, 1.0):
        params = {name: value + shift for name, value in parameters_of(module).items()}
        run(mode(net), params, X)
        found = [recorder.last, recorder.by_name["first"], recorder.by_layer[module[0]]]
        assert_close(to_jax(found), [params["0.weight"] @ X + params["0.bias"]] * 3)
    assert [type(y) for y in recorder.log] == [torch.Tensor] * (3 if types else 4)


def test_a_trial_logs_real_numbers_and_leaves_other_threads_work():
    log = []

    def f(x):
        thread = threading.Thread(target=lambda: log.append(torch.ones(2)))
        thread.start()
        thread.join()
        log.append(x.sum().item())
        return x

    jax.eval_shape(torch_callback(f), X)
    assert (log[-2].tolist(), log[-1]) == ([1, 1], 3)


@fake_or_real
def test_a_trial_undoes_its_steps_and_draws(reads):
    norm, generator, count = nn.BatchNorm1d(1), torch.Generator(), torch.zeros(())

    def f(x):
        count.add_(1)
        noise = torch.rand(3, generator=generator) + torch.rand(3)
        return norm((x + noise)[:, None]) * (float(x[0]) if reads else 1) * count

    def states():
        tensors = [*norm.state_dict().values(), generator.get_state(), torch.get_rng_state(), count]
        return [tensor.tolist() for tensor in tensors]

    before, g = states(), torch_callback(f)
    jax.eval_shape(g, X)
    assert states() == before
    run(g, X, rng_key=jax.random.key(0))
    assert count == norm.num_batches_tracked == 1


@fake_or_real
def test_a_write_that_a_trial_has_undone_and_that_a_flag_guards(reads):
    total, done = torch.zeros(3), []

    def f(x):
        x = x if not reads or x.any() else -x
        if not done:
            done.append(total.add_(x) is None)
        return x * total

    with refused("made from placeholders"):
        run(torch_callback(f), X)


@declared_or_not
@value_or_gradient
def test_only_first_calls_are_watched(mode, types, monkeypatch):
    watch = pytest.importorskip("jaxcb._torch.watch").Watch
    module, watched, running = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), [], watch.running
    monkeypatch.setattr(watch, "running", lambda self: watched.append(1) or running(self))
    f = jax.jit(mode(torch_callback(module, types)))
    for _ in range(3):
        run(f, parameters_of(module), X)
    first = len(watched)
    assert first == (
        1 if types or mode is not jax.jacrev else 2
    )  # A trial stands for a plain call.
    module.register_forward_hook(lambda layer, args, y: None)
    run(f, parameters_of(module), X)
    assert len(watched) == first + 1
