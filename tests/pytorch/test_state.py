"""Modules that set themselves up, cache values or take notes: each call is like a first one."""

import collections
import dataclasses
import functools
import gc
import io
import threading
import types
import weakref

import jax
import numpy as np
import pytest

from jaxcb import torch_callback

from support import Type, assert_close, raises_in_call, run
from twins import (
    X,
    assert_like_a_first_call,
    gradient_of,
    parameters_of,
    refused,
    to_jax,
    torch,
    twin_of,
)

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
        self.register_buffer("table", torch.ones(1), persistent=False)

    def forward(self, x):
        if not self.is_ready:
            self.table, self.is_ready = torch.tensor([5.0]), True
        return self.linear(x) * self.table


class Counting(Base):
    def __init__(self):
        super().__init__()
        self.value, self.array, self.large = torch.zeros(2), np.zeros(()), torch.zeros(2**15)
        self.first, self.generator = self.value[0], torch.Generator().manual_seed(0)

    def forward(self, x):
        self.value.add_(1)
        self.array += 1
        self.large.data[1:] += 1
        noise = torch.rand(3, generator=self.generator)
        return self.linear(x) * self.first * float(self.array) * self.large[1] + noise


@dataclasses.dataclass(slots=True)
class Helper:
    owner: object
    square: object = None


class ReferringToItself(Base):
    def __init__(self):
        super().__init__()
        notes = self.notes
        self.helper.slots, self.weak = Helper(self), weakref.ref(self.linear)
        self.steps = (lambda x: self.linear(x), self.linear.forward, functools.partial(self.twice))
        self.linear.register_forward_hook(lambda layer, args, y: notes.update(y=y))
        self.handle = self.linear.register_forward_hook(lambda layer, args, y: 2 * y)

    def twice(self, x):
        self.handle.remove()
        slots = self.helper.slots
        slots.square = slots.owner.linear.weight**2 if slots.square is None else slots.square
        return slots.square @ self.weak()(x) * self.notes["y"]

    def forward(self, x):
        return functools.reduce(lambda x, step: step(x), self.steps, x)


def tensors_in(module):
    parts = (gc.get_referents(value) for part in module.modules() for value in vars(part).values())
    return [item for found in parts for item in found if isinstance(item, torch.Tensor)]


@declared_or_not
@pytest.mark.parametrize(
    "kind",
    [
        *(Hooks, HooksThatTakeNotes, HooksAndABranch, HooksByCount, CachedWeight, CachedNumber),
        *(CachedList, CachedClosure, CacheFilledInPlace, InitialisedFromData, GrowingBuffer),
        Counting,
    ],
)
def test_each_call_is_like_a_first_one_and_so_is_the_next_in_pytorch(kind, types):
    module = kind()
    pristine, net, own = kind(), torch_callback(module, types), tensors_in(module)
    for shift in (0.0, 0.5):
        assert_like_a_first_call(net, pristine, shift)
    assert list(map(id, tensors_in(module))) == list(map(id, own))
    assert not any([module.helper.history, module.is_ready, module.linear._forward_hooks])
    assert_close(to_jax(module(torch.tensor(X))), to_jax(pristine(torch.tensor(X))))


@pytest.mark.parametrize("kind", [CachedWeight, CachedNumber, InitialisedFromData])
def test_nothing_is_carried_over_from_the_modules_own_weights(kind):
    net = torch_callback(kind())
    assert_close(net({}, X), to_jax(kind()(torch.tensor(X))))
    assert_like_a_first_call(net, kind(), 0.5)


@declared_or_not
def test_all_that_refers_to_the_module_refers_to_its_copy(types):
    module = ReferringToItself()
    net = torch_callback(module, types)
    for shift in (0.5, 1.0):
        twin = ReferringToItself()
        twin.load_state_dict(twin_of(Base(), shift).state_dict())
        assert_close(net(parameters_of(twin), X), to_jax(twin(torch.tensor(X))))
    assert (module.notes, len(module.linear._forward_hooks)) == ({}, 2)


def test_a_hook_that_names_the_module_as_a_global():
    scope = {"model": Base().linear}
    hook = eval("lambda layer, args, y: y * model.bias if layer is model else y", scope)
    scope["model"].register_forward_hook(hook)
    net, twin = torch_callback(scope["model"]), twin_of(Base().linear, 0.5)
    assert_close(net(parameters_of(twin), X), to_jax(twin(torch.tensor(X)) * twin.bias))


def test_a_copy_does_not_release_what_the_module_owns():
    released = []

    class Owner(nn.Identity):
        def __del__(self):
            released.append(self)

    module = Owner()
    run(torch_callback(module), {}, X)
    gc.collect()
    assert not released


@declared_or_not
@pytest.mark.parametrize("key", [None, 0], ids=["", "keyed"])
@pytest.mark.parametrize("is_child", [False, True])
def test_a_random_setup_is_an_error_until_pytorch_has_made_it(types, key, is_child):
    class Lazy(Base):
        def forward(self, x):
            if self.value is None:
                self.value = nn.Linear(len(x), 3) if is_child else torch.randn_like(x)
            return self.value(self.linear(x)) if is_child else self.value * self.linear(x)

    module, keys = Lazy(), {} if key is None else {"rng_key": jax.random.key(key)}
    net = torch_callback(module, types)
    with refused("random numbers to set itself up.* once in PyTorch"):
        run(net, {}, X, **keys)
    expected = module(torch.tensor(X))
    assert_close(net({}, X, **keys), to_jax(expected))


@declared_or_not
def test_noise_that_is_kept_and_drawn_in_each_call_is_no_setup(types):
    class Noisy(Base):
        def forward(self, x):
            self.value = torch.randn(3)
            return self.value * x

    net, key = torch_callback(Noisy(), types), jax.random.key(0)
    assert_close(jax.grad(lambda x: net({}, x, rng_key=key).sum())(X), net({}, X, rng_key=key) / X)


@pytest.mark.parametrize("mode", [lambda f: f, jax.jacrev], ids=["value", "gradient"])
def test_other_code_uses_the_module_during_a_call(mode):
    seen, actions = [], []

    class Interrupted(Base):
        def forward(self, x):
            for action in actions:
                thread = threading.Thread(target=action)
                thread.start()
                thread.join(20)
            return self.linear(x)

    def meanwhile():
        actions.clear()
        module.notes["rate"] = 0.1
        seen.extend([module.linear.weight.tolist(), module(torch.tensor(X)).tolist()])

    module, twin = Interrupted(), twin_of(Base(), 0.5)
    net = torch_callback(module, Type((3,), "f4"))
    expected = run(mode(net), parameters_of(twin), X)
    actions.append(meanwhile)
    assert_close(run(mode(net), parameters_of(twin), X), expected)
    assert seen == [Base().linear.weight.tolist(), Base().linear(torch.tensor(X)).tolist()]
    assert module.notes == {"rate": 0.1}


@pytest.mark.parametrize("mode", [lambda f: f, jax.jacrev], ids=["value", "gradient"])
def test_forward_passes_overlap(mode):
    both = threading.Barrier(2, timeout=30)

    class Meeting(Base):
        def forward(self, x):
            both.wait()
            return self.linear(x)

    net = torch_callback(Meeting(), Type((3,), "f4"), vmap_method="parallel")
    params = jax.tree.map(lambda p: np.stack([p, 2 * p]), parameters_of(Base()))
    found = jax.vmap(mode(lambda params: net(params, X)))(params)
    assert_close(found, jax.vmap(mode(lambda p: p["linear.weight"] @ X + p["linear.bias"]))(params))


def test_a_frozen_weight_is_not_copied_and_must_stay_until_the_backward_pass():
    module, addresses = Base().linear, []
    module.register_forward_hook(lambda layer, *_: addresses.append(layer.weight.data_ptr()))
    y, pullback = jax.vjp(lambda x: torch_callback(module)({}, x), X)
    y.block_until_ready()
    assert set(addresses) == {module.weight.data_ptr()}
    nn.init.ones_(module.weight)
    with refused("changed in place between the forward and the backward pass"):
        run(pullback, X)


def test_a_write_on_a_branch_that_only_a_later_call_takes():
    class Sometimes(Base):
        def forward(self, x):
            if x.sum() < 0:
                self.linear.weight.data.mul_(2)
                x.mul_(2)
            return self.linear(x)

    module = Sometimes()
    net = torch_callback(module)
    for x in (X, X, -X, -X):
        assert_like_a_first_call(net, Sometimes(), 0, x)
        assert_close(net({}, x), to_jax(Sometimes()(torch.tensor(x))))
    assert_close(parameters_of(module), parameters_of(Base()))


def test_a_setup_in_pytorch_after_tracing_is_not_repeated():
    module = Hooks()
    program = jax.jit(torch_callback(module)).lower({}, X).compile()
    expected = to_jax(module(torch.tensor(X)))
    assert_close(program({}, X), expected)


@declared_or_not
def test_a_weight_that_is_changed_in_place_is_a_copy(types):
    class Clipped(Base):
        def forward(self, x):
            self.linear.weight.data.clamp_(-0.1, 0.1)
            return self.linear(x)

    module = Clipped()
    params, expected = parameters_of(module), to_jax(Clipped()(torch.tensor(X)))
    for given in ({}, params):
        assert_close(torch_callback(module, types, copy_inputs=False)(given, X), expected)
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


@declared_or_not
def test_a_weight_that_params_cannot_reach_is_an_error(types):
    class Listed(Base):
        def __init__(self):
            super().__init__()
            self.value = [self.linear.weight]

        def forward(self, x):
            return self.value[0] @ x

    warmed = CachedWeight()
    warmed(torch.tensor(X))
    for module in (Listed(), warmed):
        with refused(r"its own linear.weight, .* clear its cache"):
            run(torch_callback(module, types), parameters_of(module), X)
        assert_close(torch_callback(module)({}, X), to_jax(module(torch.tensor(X))))


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize(
    "wrap",
    [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm],
)
def test_weights_that_are_computed_from_others(wrap):
    module = wrap(Base().linear)
    net, params = torch_callback(module, return_buffers=True), parameters_of(module)
    found = run(jax.grad(lambda params: (net(params, X)[0] ** 2).sum()), params)
    assert_close(found, gradient_of((module(torch.tensor(X)) ** 2).sum(), module), 1e-4)


def compiled_in_place(module):
    module = twin_of(module)
    module.compile(backend="aot_eager")
    return module


def saved_and_loaded(module):
    return torch.jit.load(io.BytesIO(torch.jit.script(module).save_to_buffer()))


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:The .grad attribute"
)
@pytest.mark.parametrize(
    "compiler",
    [
        functools.partial(torch.compile, backend="aot_eager"),
        torch.jit.script,
        lambda module: torch.jit.trace(module, torch.ones(3)),
        torch.fx.symbolic_trace,
        compiled_in_place,
        saved_and_loaded,
    ],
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
    assert_close(list(parameters_of(module).values()), list(parameters_of(Base()).values()))


def test_a_compiled_module_is_not_compiled_for_each_call():
    graphs = []
    torch.compiler.reset()  # Other tests may have used up the limit on compilations.
    module = torch.compile(Hooks().linear, backend=lambda graph, _: graphs.append(1) or graph)
    net = torch_callback(module)
    for shift in range(4):
        params = {name: value + shift for name, value in parameters_of(module).items()}
        weight, bias = params["_orig_mod.weight"], params["_orig_mod.bias"]
        assert_close(net(params, X), weight @ X + bias)
    assert len(graphs) == 1


@declared_or_not
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_an_operator_of_a_higher_order(types):
    f = torch_callback(
        lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)), types
    )
    assert_close([f(X), f(-X)], [np.sin(X), np.cos(X)])


EDITS = {
    "a number": lambda module: setattr(module, "calls", 2),
    "an item": lambda module: module.notes.update(scale=2),
    "a helper": lambda module: setattr(module.helper, "scale", 2),
    "a deque": lambda module: module.helper.history.append(1),
    "a weight": lambda module: setattr(module.linear, "bias", nn.Parameter(torch.ones(3))),
    "a child": lambda module: setattr(module, "linear", nn.Tanh()),
    "a hook": lambda module: module.linear.register_forward_hook(lambda layer, args, y: 2 * y),
    "its class": lambda module: setattr(module.linear, "__class__", nn.Identity),
}


@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_between_calls_is_seen(kind):
    class Configured(Base):
        def forward(self, x):
            scale = self.notes.get("scale", 1) * getattr(self.helper, "scale", 1)
            return self.linear(x) * scale + self.calls + len(self.helper.history)

    module = Configured()
    net = jax.jit(torch_callback(module))
    before = [run(net, {}, X) for _ in range(2)]
    EDITS[kind](module)
    assert_close(net({}, X), to_jax(module(torch.tensor(X))))
    assert not np.allclose(net({}, X), before)


@declared_or_not
def test_a_large_numpy_array_is_copied_unless_it_is_read_only(types):
    shared = []

    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.counts, self.table = np.zeros(2**14), np.ones(2**14)
            self.table.flags.writeable = False

        def forward(self, x):
            self.counts += 1
            shared.append(self.table.ctypes.data)
            return x * float(self.counts[0])

    module = Tables()
    net = torch_callback(module, types)
    assert_close([net({}, X), net({}, X)], [X, X])
    assert not module.counts.any()
    assert set(shared) == {module.table.ctypes.data}


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("holds_base", [False, True])
def test_numpy_views_of_one_array_stay_views(order, holds_base):
    class Ring(nn.Module):
        def __init__(self):
            super().__init__()
            table = np.zeros((3, 2), np.float32, order)
            self.row, self.column = table[1], table[::-1, 1]
            self.column.flags.writeable = False
            self.table = table if holds_base else self.column

        def forward(self, x):
            self.row += 2
            return x * float(self.column[1] + self.table.max())

    module = Ring()
    f = torch_callback(module)
    assert [f({}, 1.0), f({}, 1.0)] == [4, 4]
    assert not module.row.any()


def test_first_calls_that_overlap_leave_torch_compile_on():
    inside, may_end = ([threading.Event(), threading.Event()] for _ in range(2))

    def first_call(place):
        def wait(x):
            inside[place].set()
            assert may_end[place].wait(60)
            return x

        return run(torch_callback(wait, "x"), X)

    threads = [threading.Thread(target=first_call, args=(place,)) for place in range(2)]
    for thread, has_entered in zip(threads, inside, strict=True):
        thread.start()
        assert has_entered.wait(60)
    for thread, permission in zip(threads, may_end, strict=True):
        permission.set()
        thread.join()
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
