"""`torch_callback` against PyTorch's own values and derivatives, on the platform of the tests."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxcb
from jaxcb import CallbackError, torch_callback

from support import VMAP_METHODS, Type, assert_close, eager_and_jit, raises_in_call, random, run
from twins import parameters_of, to_jax, torch

nn, functional = torch.nn, torch.nn.functional


@pytest.fixture
def device(on_gpu):
    torch.manual_seed(0)
    return "cuda" if on_gpu else "cpu"


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, cotangent):
        return 3 * context.saved_tensors[0] ** 2 * cotangent


class OnceCube(Cube):
    backward = staticmethod(torch.autograd.function.once_differentiable(Cube.backward))


class OpaqueCube(Cube):
    @staticmethod
    def backward(context, cotangent):
        return Cube.backward(context, cotangent).detach()


class Wrapped(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner, x)


def checkpointed(inner, x):
    return torch.utils.checkpoint.checkpoint(inner, x, use_reentrant=False)


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def convolution():
    return nn.Sequential(nn.Conv1d(2, 2, 2), nn.BatchNorm1d(2), nn.Tanh())


def transformer(dropout):
    return nn.TransformerEncoderLayer(4, 2, 4, dropout, "gelu", batch_first=True)


def tied():
    layers = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    layers[2].weight = layers[0].weight
    return layers


MODULES = {
    "mlp": (mlp, (2, 3)),
    "batch norm, training": (convolution, (2, 2, 3)),
    "batch norm, evaluating": (lambda: convolution().eval(), (2, 2, 3)),
    "lstm": (lambda: Wrapped(nn.LSTM(2, 2), lambda inner, x: inner(x)[0]), (3, 1, 2)),
    "transformer": (lambda: transformer(0), (1, 2, 4)),
    "relu in place": (lambda: nn.Sequential(nn.ReLU(inplace=True), mlp()), (2, 3)),
    "custom function": (lambda: Wrapped(mlp(), lambda inner, x: Cube.apply(inner(x))), (3,)),
    "tied": (tied, (3,)),
    "checkpoint": (lambda: Wrapped(mlp(), checkpointed), (3,)),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kind", MODULES)
def test_a_module_to_second_order(kind, device):
    make, shape = MODULES[kind]
    module = make().double().to(device)
    before, attributes = (
        copy.deepcopy(module.state_dict()),
        [dict(vars(m)) for m in module.modules()],
    )
    twin = copy.deepcopy(module)
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter += 0.25
    params, x = parameters_of(twin), random(shape, float) - 1
    given, original = torch.tensor(np.asarray(x), device=device), np.array(x)

    def in_torch(x):
        return twin(x.clone()).sin().sum()

    in_torch(given).backward()
    gradient = to_jax({name: parameter.grad for name, parameter in twin.named_parameters()})
    with (
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        torch.backends.cudnn.flags(),
    ):
        hessian = to_jax(torch.autograd.functional.hessian(in_torch, given))

    net = torch_callback(module, return_buffers=True)

    def loss(params, x):
        return jnp.sin(net(params, x)[0]).sum()

    value, found = jax.jit(jax.value_and_grad(loss))(params, x)
    assert_close(value, to_jax(in_torch(given)))
    # As one vector, since a bias before a normalisation has a gradient that is only rounding.
    assert_close(ravel_pytree(found)[0], ravel_pytree(gradient)[0])
    total = sum(leaf.sum() for leaf in gradient.values())
    ones = jax.tree.map(jnp.ones_like, params)
    assert_close(jax.jvp(lambda p: loss(p, x), [params], [ones])[1], total)
    assert_close(jax.jit(jax.hessian(loss, 1))(params, x), hessian)
    assert_close(jax.jit(jax.jacrev(jax.jacfwd(loss, 1), 1))(params, x), hessian)
    for mode in (jax.jacfwd, jax.jacrev):
        along = jax.jit(mode(mode(lambda t: loss(params, x + t * x * x))))(0.0)
        assert_close(along, jnp.vdot(x * x, jnp.tensordot(hessian, x * x, x.ndim)))

    np.testing.assert_array_equal(x, original)
    assert all(torch.equal(value, module.state_dict()[name]) for name, value in before.items())
    assert all(parameter.grad is None for parameter in module.parameters())
    for part, saved in zip(module.modules(), attributes, strict=True):
        assert all(vars(part)[name] is saved[name] for name in vars(part))


def mixed(np, x, y):
    return {"a": np.sin(x) * y, "b": (x * x * y).sum()}


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_every_pair_of_modes_in_two_arguments(inner, outer):
    args = random((2,)), random((2,), seed=1)
    f = torch_callback(lambda x, y: mixed(torch, x, y))
    found, expected = (outer(inner(g), (0, 1))(*args) for g in (f, lambda *a: mixed(jnp, *a)))
    assert_close(found, expected)


def test_a_third_derivative():
    f = torch_callback(torch.special.ndtr)
    found, expected = (jax.grad(jax.grad(jax.grad(g)))(0.5) for g in (f, jax.scipy.special.ndtr))
    assert_close(found, expected)


@pytest.mark.parametrize("method", VMAP_METHODS)
@pytest.mark.parametrize("transform", [jax.jacfwd, jax.jacrev, jax.hessian])
def test_vmap_with_shared_parameters(method, transform, device):
    module = nn.Linear(3, 2).to(device)
    net, params, x = (
        torch_callback(module, vmap_method=method),
        parameters_of(module),
        random((4, 3)),
    )

    def program(net):
        return jax.jit(transform(lambda p, x: jax.vmap(net, (None, 0))(p, x) ** 2, (0, 1)))

    assert_close(
        program(net)(params, x), program(lambda p, x: p["weight"] @ x + p["bias"])(params, x)
    )


def test_scan():
    def program(f):
        def last(x):
            return jax.lax.scan(lambda c, _: (f(c), None), x, length=5)[0].sum()

        return jax.jit(lambda x: (jax.grad(last)(x), jax.hessian(last)(x)))(random((2,)))

    assert_close(program(torch_callback(torch.sin)), program(jnp.sin))


@pytest.mark.cpu_only
def test_a_sharded_batch():
    module = mlp()
    net, params, x = torch_callback(module), parameters_of(module), random((8, 3))
    gradient = jax.jit(jax.grad(lambda p, x: jax.vmap(net, (None, 0))(p, x).sum()))
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i"))
    assert_close(gradient(params, jax.device_put(x, sharding)), gradient(params, x))


@eager_and_jit
def test_a_gradient_runs_once_and_inference_computes_nothing(mode):
    kinds = []
    f = torch_callback(lambda x: (kinds.append(type(x).__name__), x.sin().sum())[1])
    run(mode(jax.value_and_grad(f)), random((3,)))
    assert kinds == ["FakeTensor", "Tensor"]


@pytest.mark.usefixtures("x64")
def test_dropout_is_seeded_by_the_key(device):
    module = transformer(0.3).double().to(device)
    net, x, key = torch_callback(module), random((1, 2, 4), float), jax.random.key(0)
    state = torch.get_rng_state()

    def loss(x, key=key):
        return jnp.sin(net({}, x, rng_key=key)).sum()

    assert loss(x) == loss(x) != loss(x, jax.random.key(1))
    v = random(x.shape, float, seed=1)
    gradient, step = jax.grad(loss), 1e-6 * v
    slope = (loss(x + step) - loss(x - step)) / 2e-6
    assert_close((jax.jvp(loss, [x], [v])[1], jnp.vdot(gradient(x), v)), (slope, slope))
    assert_close(jax.jvp(gradient, [x], [v])[1], (gradient(x + step) - gradient(x - step)) / 2e-6)
    assert torch.equal(torch.get_rng_state(), state)

    with raises_in_call(CallbackError, r"draws random numbers \(aten\..*\), .* Pass rng_key="):
        run(net, {}, x)
    module.eval()
    assert_close(net({}, x), to_jax(module(torch.tensor(np.asarray(x), device=device))))


def test_cross_entropy_with_int32_labels_and_weights():
    logits, labels, weight = random((4, 3)), jnp.array([0, 2, 1, 2]), random((3,))

    def twin(logits, labels, weight):
        chosen = jax.nn.log_softmax(logits)[jnp.arange(4), labels]
        return -jnp.average(chosen, weights=weight[labels])

    for transform in (jax.value_and_grad, jax.jacfwd, jax.hessian):
        found = transform(torch_callback(functional.cross_entropy))(logits, labels, weight)
        assert_close(found, transform(twin)(logits, labels, weight))


def test_a_complex_function():
    def twin(np, z, x):
        return np.fft.fft(z * z.conj() * z) * x

    def derivatives(f):
        def loss(a, x):
            y = f(a * (1 + 2j), x)
            return (y.real * y.imag).sum()

        return [
            t(loss, (0, 1))(random((2,)), random((2,), seed=1))
            for t in (jax.grad, jax.jacfwd, jax.hessian)
        ]

    f = torch_callback(lambda z, x: twin(torch, z, x))
    assert_close(derivatives(f), derivatives(lambda z, x: twin(jnp, z, x)), 1e-4)


def test_named_results_and_integer_ones():
    a = random((3, 2))
    qr = torch_callback(torch.linalg.qr)
    assert_close(qr(a).Q @ qr(a).R, a, 1e-3)
    assert_close(jax.grad(lambda a: (qr(a).R ** 2).sum())(a), 2 * a, 1e-3)

    largest = torch_callback(torch.max, static_argnames="dim")
    assert_close(largest(a, dim=0).indices, a.argmax(0))
    assert_close(
        jax.jacfwd(lambda a: largest(a, dim=0).values)(a), jax.jacfwd(lambda a: a.max(0))(a)
    )

    plain = jaxcb.buffer_callback(
        lambda a: torch.linalg.qr(a), torch.linalg.qr(torch.ones(3, 2)), arrays="torch"
    )
    assert_close(plain(a), qr(a))


def test_partial_parameters_and_buffers(device):
    module = convolution().eval().to(device)
    net, x = torch_callback(module), random((2, 2, 3))
    given = {"1.running_mean": jnp.ones(2), "0.bias": jnp.zeros(2)}
    value, gradient = jax.value_and_grad(lambda p: net(p, x).sum())(given)
    module[1].running_mean += 1
    nn.init.zeros_(module[0].bias)
    assert_close(value, net({}, x).sum())
    assert gradient["0.bias"].all()

    with pytest.raises(ValueError, match=r"params has 'bias', .* Choose from 0.weight, 0.bias"):
        net({"bias": x}, x)
    with pytest.raises(TypeError, match="takes a dict of its parameters"):
        net(x, x)


def test_shapes_that_need_values(device):
    x = random((3,)) - 1
    assert_close(torch_callback(lambda x: x[x > 0].sum())(x), x[x > 0].sum())
    assert_close(torch_callback(lambda x: x if x.sum() > 9 else -x)(x), -x)
    with pytest.raises(TypeError, match=r"depends on the data.* result_shape_dtypes"):
        torch_callback(torch.nonzero)(x)
    with pytest.raises(TypeError, match=r"(?s)cannot infer .* result_shape_dtypes"):
        torch_callback(lambda a: torch.linalg.cholesky(a * a[0, 0].item() if a.any() else a))(
            jnp.eye(2)
        )
    for declared in (torch.empty(3, 1, dtype=torch.int64), Type((3, 1), np.int32)):
        assert torch_callback(torch.nonzero, declared)(x).ravel().tolist() == [0, 1, 2]


@pytest.mark.parametrize("function", [OnceCube, OpaqueCube])
def test_a_backward_that_is_not_differentiable(function):
    f = torch_callback(lambda x: function.apply(x) + x * x)
    assert jax.grad(f)(2.0) == 16
    with raises_in_call(CallbackError, r"lacks forward mode .*jvp.* Keep to jax.grad"):
        run(jax.jacfwd(f), 2.0)
    for second in (jax.hessian(f), jax.grad(jax.grad(f))):
        with raises_in_call(CallbackError, r"PyTorch lacks .*differentiable `backward`"):
            run(second, 2.0)


def test_an_operation_with_no_second_derivative():
    f = torch_callback(lambda x: functional.ctc_loss(x, x.new_ones(1).long(), (2,), (1,)))
    with raises_in_call(CallbackError, r"PyTorch lacks .*ctc_loss"):
        run(jax.jacrev(jax.grad(f)), random((2, 2)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_mode_does_not_matter(mode):
    def force(x):
        x = x if x.requires_grad else x.requires_grad_()
        return torch.autograd.grad(x**3, x, create_graph=True)[0]

    f = torch_callback(force, "x")
    with mode():
        assert jax.value_and_grad(f)(2.0) == (12, 12)
        assert not torch.is_grad_enabled()


def test_compute_dtype_check_and_pickling(device):
    net, x = torch_callback(mlp().double().to(device), compute_dtype=np.float64), random((3,))
    assert net({}, x).dtype == np.float32
    assert "ok: def_vjp in input agrees" in repr(jaxcb.check(net, {}, x))
    assert_close(jax.jacrev(pickle.loads(pickle.dumps(net)), 1)({}, x), jax.jacfwd(net, 1)({}, x))


def test_refusals():
    with pytest.raises(TypeError, match="neg: torch_callback cannot have the option inplace"):
        torch_callback(torch.neg, inplace=0)
    with pytest.raises(TypeError, match="has a parameter out"):
        torch_callback(lambda x, out: None)
    with raises_in_call(TypeError, "neg: got out="):
        run(torch_callback(torch.neg), jnp.ones(2), out=jnp.ones(2))
    with pytest.raises(ValueError, match="lazy parameters"):
        torch_callback(nn.LazyLinear(2))


@pytest.mark.parametrize("count", [1, 624])
def test_a_function_that_begins_to_draw_after_its_first_calls(count, device):
    counts = [0]
    f = jax.jit(torch_callback(lambda x: x + torch.rand(counts[0], device=x.device).sum()))
    for _ in range(3):
        torch.rand(1, device=device)
        assert f(1.0) == 1
    counts[0] = count
    with raises_in_call(CallbackError, "draws random numbers"):
        run(f, 1.0)
