"""Modules and functions that set themselves up, cache values or take notes."""

import collections
import copy
import functools
import gc
import types

import jax
import numpy as np
import pytest

from jaxcb import torch_callback

from support import Type, assert_close, raises_in_call, run
from twins import X, assert_like_a_first_call, gradient_of, parameters_of, to_jax, torch, twin_of

pytestmark = pytest.mark.cpu_only
nn = torch.nn
declared_or_not = pytest.mark.parametrize("types", [None, Type((3,), "f4")], ids=["", "declared"])


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(3, 3)
        self.is_ready, self.value, self.notes, self.calls = False, None, {}, 0
        self.helper = types.SimpleNamespace(history=collections.deque())


class Hooks(Base):
    def forward(self, x):
        if not self.is_ready:
            self.linear.register_forward_hook(lambda layer, args, y: 2 * y)
            self.linear.register_forward_hook(lambda layer, args, y: y + 1, prepend=True)
            self.is_ready = True
        return self.linear(x)


class HooksThatTakeNotes(Hooks):
    def forward(self, x):
        if not self.is_ready:
            self.linear.register_forward_hook(self.note)
        self.calls += 1
        return super().forward(x) * self.notes["hidden"] * self.calls

    def note(self, layer, args, y):
        self.notes["hidden"] = y
        self.helper.history.append(y)


class HooksAndABranch(Hooks):
    def forward(self, x):
        return super().forward(x if x.sum() > 3.5 else -x)


class HooksByCount(Base):
    def forward(self, x):
        if self.calls == 0:
            self.linear.register_forward_hook(lambda layer, args, y: 2 * y)
        self.calls += 1
        return self.linear(x)


class CachedWeight(Base):
    def forward(self, x):
        if not self.is_ready:
            self.notes["square"], self.is_ready = self.linear.weight**2, True
        return self.notes["square"] @ x


class CachedNumber(Base):
    def forward(self, x):
        return self.linear(x) * self.notes.setdefault("scale", self.linear.bias.sum().item())


class CachedList(Base):
    def forward(self, x):
        self.value = self.value or self.linear.bias.tolist()
        return self.linear(x) * self.value[0] if x.any() else x


class CachedClosure(Base):
    def forward(self, x):
        self.value = self.value or functools.partial(torch.mv, self.linear.weight.sin())
        return self.value(x)


class CacheFilledInPlace(Base):
    def forward(self, x):
        if self.value is None:
            self.value = torch.zeros(3).add_(self.linear.bias)
        return self.value * x


class InitialisedFromData(Base):
    def forward(self, x):
        if not self.is_ready:
            self.linear.bias.data.sub_(x.mean())
            self.is_ready = True
        return self.linear(x)


class GrowingBuffer(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(1))

    def forward(self, x):
        if not self.is_ready:
            self.table, self.is_ready = torch.tensor([5.0]), True
        return self.linear(x) * self.table


def tensors_in(module):
    parts = (gc.get_referents(value) for part in module.modules() for value in vars(part).values())
    return [item for found in parts for item in found if isinstance(item, torch.Tensor)]


@declared_or_not
@pytest.mark.parametrize(
    "kind",
    [
        *(Hooks, HooksThatTakeNotes, HooksAndABranch, HooksByCount, CachedWeight, CachedNumber),
        *(CachedList, CachedClosure, CacheFilledInPlace, InitialisedFromData, GrowingBuffer),
    ],
)
def test_each_call_is_like_a_first_one_and_so_is_the_next_in_pytorch(kind, types):
    module = kind()
    pristine, net, own = kind(), torch_callback(module, types), tensors_in(module)
    for shift in (0.0, 0.5):
        assert_like_a_first_call(net, pristine, shift)
    assert list(map(id, tensors_in(module))) == list(map(id, own))
    assert not module.helper.history
    assert_close(to_jax(module(torch.tensor(X))), to_jax(pristine(torch.tensor(X))))


@pytest.mark.parametrize("kind", [CachedWeight, CachedNumber, InitialisedFromData])
def test_nothing_is_carried_over_from_the_modules_own_weights(kind):
    net = torch_callback(kind())
    assert_close(net({}, X), to_jax(kind()(torch.tensor(X))))
    assert_like_a_first_call(net, kind(), 0.5)


@declared_or_not
@pytest.mark.parametrize("kind", [Hooks, HooksThatTakeNotes, HooksAndABranch])
def test_hooks_are_set_up_once(kind, types):
    module = kind()
    net = torch_callback(module, types)
    run(net, {}, X)
    hooks = dict(module.linear._forward_hooks)
    run(net, parameters_of(module), X)
    assert module.is_ready
    assert len(hooks) >= 2
    assert module.linear._forward_hooks == hooks


@declared_or_not
def test_a_child_is_made_once(types):
    class Lazy(Base):
        def forward(self, x):
            if self.value is None:
                self.value = nn.Linear(len(x), 3)
            self.notes["last"] = x
            return self.value(self.linear(x))

    module = Lazy()
    net = torch_callback(module, types)
    first = run(net, parameters_of(module), X)
    assert_close(first, to_jax(copy.deepcopy(module)(torch.tensor(X))))
    assert_like_a_first_call(net, module, 0.5)


def test_tracing_leaves_no_trace_and_its_setup_serves_the_first_call():
    made = []

    class Tables(Hooks):
        def forward(self, x):
            if len(x) not in self.notes:
                made.append(len(x))
                self.notes[len(x)] = torch.arange(len(x))
            return super().forward(x[:3]) * self.notes[len(x)].sum()

    module = Tables()
    net, longer = torch_callback(module), np.tile(X, 2)
    for x in (X, longer):
        jax.eval_shape(net, {}, x)
    assert (module.is_ready, module.notes, module.linear._forward_hooks) == (False, {}, {})
    found = [run(net, {}, x) for x in (X, longer, X)]
    assert made == [3, 6]
    assert_close(found, [to_jax(Tables()(torch.tensor(x))) for x in (X, longer, X)])


def test_a_setup_in_pytorch_after_tracing_is_not_repeated():
    module = Hooks()
    program = jax.jit(torch_callback(module)).lower({}, X).compile()
    expected = to_jax(module(torch.tensor(X)))
    assert_close(program({}, X), expected)


TABLES = {}


def in_a_global(key, make):
    if key not in TABLES:
        TABLES[key] = make()
    return TABLES[key]


def caches():
    """Each takes a key and a function that makes the value."""

    class Holder:
        table = None

    def in_a_class(key, make):
        Holder.table = make() if Holder.table is None else Holder.table
        return Holder.table

    def in_a_closure(key, make):
        nonlocal table, known
        if known != key:
            table, known = make(), key
        return table

    def in_an_lru_cache(key, make):
        makers.append(make)
        try:
            return cached(key)
        finally:
            makers.pop()

    table, known, makers = None, None, []
    cached = functools.lru_cache(lambda key: makers[0]())
    TABLES.clear()
    return [in_a_global, in_a_class, in_a_closure, in_an_lru_cache]


@pytest.mark.parametrize("reads", [False, True], ids=["fake", "placeholders"])
@pytest.mark.parametrize("kind", range(4))
def test_a_trial_leaves_nothing_of_its_inputs_in_a_cache(kind, reads):
    cache = caches()[kind]

    def f(x):
        scale = cache(len(x), lambda: x.cumsum(0))
        return x * scale * (float(x[0] > 0) if reads else 1)

    assert_close(torch_callback(f)(X), X * X.cumsum())


@pytest.mark.parametrize("kind", range(4))
def test_a_value_from_params_in_a_cache_outside_the_module(kind):
    cache = caches()[kind]

    class Outside(Base):
        def forward(self, x):
            return cache("square", lambda: self.linear.weight**2) @ x

    net = torch_callback(Outside())
    for shift in (0.0, 0.5):
        params = parameters_of(twin_of(Outside(), shift))
        assert_close(net(params, X), params["linear.weight"] ** 2 @ X)


def test_a_hook_of_the_users_still_sees_each_call():
    module, seen = Base().linear, {}
    module.register_forward_hook(lambda layer, args, y: seen.update(y=y.detach()))
    net = torch_callback(module)
    jax.eval_shape(net, {}, X)
    assert seen == {}
    assert_close(run(net, {}, X), to_jax(seen["y"]))


@pytest.mark.parametrize("reads", [False, True], ids=["fake", "placeholders"])
def test_a_trial_undoes_its_writes_and_draws(reads):
    norm, generator, count = nn.BatchNorm1d(1), torch.Generator(), torch.zeros(())

    def f(x):
        count.add_(1)
        noise = torch.rand(3, generator=generator) + torch.rand(3)
        return norm((x + noise)[:, None]) * (float(x[0]) if reads else 1)

    def states():
        tensors = [*norm.state_dict().values(), generator.get_state(), torch.get_rng_state(), count]
        return [tensor.tolist() for tensor in tensors]

    before = states()
    jax.eval_shape(torch_callback(f), X)
    assert states() == before


def test_a_weight_that_is_changed_in_place_is_a_copy():
    class Clipped(Base):
        def forward(self, x):
            self.linear.weight.data.clamp_(-0.1, 0.1)
            return self.linear(x)

    module = Clipped()
    params, expected = parameters_of(module), to_jax(Clipped()(torch.tensor(X)))
    for given in ({}, params):
        assert_close(torch_callback(module, copy_inputs=False)(given, X), expected)
    assert_close((params, parameters_of(module)), (parameters_of(Clipped()),) * 2)


def test_the_backward_pass_sees_what_the_forward_pass_has_noted():
    class Checkpointed(Base):
        def forward(self, x):
            self.value = x.sin()
            return torch.utils.checkpoint.checkpoint(self.block, x, use_reentrant=False)

        def block(self, x):
            return (self.linear(x) * self.value).tanh()

    module = Checkpointed()
    assert_like_a_first_call(torch_callback(module), Checkpointed(), 0.5)
    assert module.value is None


def test_a_table_that_is_filled_in_place_once():
    class Filled(Base):
        def forward(self, x):
            if not self.is_ready:
                self.value.fill_(2)
                self.is_ready = True
            return self.value * x

    module = Filled()
    module.value = torch.zeros(3)
    assert_close(torch_callback(module)({}, X), 2 * X)


def test_a_failed_call_leaves_no_trace():
    class Failing(CachedWeight):
        def forward(self, x):
            super().forward(x)
            raise KeyError("unknown")

    module = Failing()
    with pytest.raises(TypeError, match="cannot infer"):
        torch_callback(module)({}, X)
    with raises_in_call(KeyError, "unknown"):
        run(torch_callback(module, "x"), {}, X)
    assert (module.is_ready, module.notes) == (False, {})


def test_a_weight_that_params_cannot_reach_is_an_error():
    class Listed(Base):
        def __init__(self):
            super().__init__()
            self.value = [self.linear.weight]

        def forward(self, x):
            return self.value[0] @ x

    warmed = CachedWeight()
    warmed(torch.tensor(X))
    for module in (Listed(), warmed):
        with pytest.raises(ValueError, match=r"its own linear.weight, .* clear its cache"):
            torch_callback(module)(parameters_of(module), X)
        assert_close(torch_callback(module)({}, X), to_jax(module(torch.tensor(X))))


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize(
    "wrap",
    [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm],
)
def test_weights_that_are_computed_from_others(wrap):
    module = wrap(Base().linear)
    net, params = torch_callback(module), parameters_of(module)
    found = run(jax.grad(lambda params: (net(params, X) ** 2).sum()), params)
    assert_close(found, gradient_of((module(torch.tensor(X)) ** 2).sum(), module), 1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "compiler", [functools.partial(torch.compile, backend="aot_eager"), torch.jit.script]
)
def test_a_compiled_module_in_both_modes(compiler):
    plain = nn.Sequential(Base().linear, nn.Tanh())
    module, twin = compiler(plain), twin_of(plain, 0.5)
    prefix = next(module.named_parameters())[0].removesuffix("0.weight")
    net, params = torch_callback(module), parameters_of(twin)

    def loss(params, x):
        return net({prefix + name: value for name, value in params.items()}, x).sum()

    module(torch.tensor(X)).sum().backward()
    expected = gradient_of(twin(torch.tensor(X)).sum(), twin)
    for derivative in (jax.grad, jax.jacfwd):
        assert_close(derivative(loss)(params, X), expected, 1e-4)
    hessian = torch.autograd.functional.hessian(lambda x: twin(x).sum(), torch.tensor(X))
    assert_close(jax.hessian(loss, 1)(params, X), to_jax(hessian), 1e-4)
