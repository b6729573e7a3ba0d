"""Code that calls autograd itself, or that has a backward pass of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcb import CallbackError, check, torch_callback

from support import Type, assert_close, raises_in_call, random, run
from twins import X, assert_like_a_first_call, gradient_of, parameters_of, to_jax, torch, twin_of

pytestmark = pytest.mark.cpu_only
nn, grad = torch.nn, torch.autograd.grad
jacobian = torch.autograd.functional.jacobian


class Potential(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
        self.function = function

    def forward(self, x):
        return self.function(self.net, x)


def forces(net, x, create_graph=True):
    return grad(net(x.requires_grad_()).sum(), x, create_graph=create_graph)[0]


def forces_by_attribute(net, x):
    x.requires_grad = True
    return forces(net, x)


def gradient_in_weights(net, x):
    return grad(net(x).sum(), [*net.parameters()], create_graph=True)[0].sum(0)


def unmarked_forces(net, x):
    return grad(net(x).sum(), x, create_graph=True)[0]


def deliberate_constant(net, x):
    return net(x + forces(net, x, create_graph=False).detach()) * x


@pytest.mark.parametrize("types", [None, Type((3,), "f4")], ids=["", "declared"])
@pytest.mark.parametrize(
    "function",
    [forces, forces_by_attribute, gradient_in_weights, unmarked_forces, deliberate_constant],
)
def test_a_module_that_calls_autograd(function, types):
    net, twin = torch_callback(Potential(function), types), twin_of(Potential(function), 0.2)
    params, x = parameters_of(twin), torch.tensor(X, requires_grad=True)
    y = twin(x)
    assert_close(net(params, X), to_jax(y))
    assert_close(net({}, X), to_jax(Potential(function)(x)))
    rows = to_jax(torch.stack([grad(part, x, retain_graph=True)[0] for part in y]))
    for mode in (jax.jacrev, jax.jacfwd):
        assert_close(mode(net, 1)(params, X), rows, 1e-4)
    found = jax.grad(lambda params: net(params, X).sum())(params)
    assert_close(found, gradient_of(y.sum(), twin), 1e-4)


def by_backward(net, x):
    net(x.requires_grad_()).sum().backward()
    return x + x.grad


CUTS = {
    "no graph": lambda net, x: forces(net, x, create_graph=False),
    "no graph in a part": lambda net, x: x + net(x) + forces(net, x, create_graph=False),
    "detached": lambda net, x: forces(net, x).detach(),
    "backward": by_backward,
    "compiled": torch.compile(lambda net, x: x + forces(net, x, False), backend="eager"),
    "functional": lambda net, x: jacobian(net, x)[0],
}


@pytest.mark.filterwarnings("ignore::UserWarning:torch._dynamo", "ignore:The .grad attribute")
@pytest.mark.parametrize("kind", CUTS)
@pytest.mark.parametrize("argument", [0, 1])
@pytest.mark.parametrize("mode", [jax.jacrev, jax.jacfwd])
def test_a_derivative_through_a_cut_graph_is_an_error(kind, argument, mode):
    module = Potential(CUTS[kind])
    net, params = torch_callback(module), parameters_of(module)
    assert_close(net(params, X), to_jax(twin_of(module)(torch.tensor(X))))
    with raises_in_call(CallbackError, "calls autograd itself.* create_graph=True"):
        run(mode(net, argument), params, X)


def test_forces_at_detached_positions_have_a_derivative_only_in_the_parameters():
    module = Potential(lambda net, x: forces(net, x.detach().clone()))
    net = torch_callback(module)
    assert_like_a_first_call(net, module, 0.2)
    for derivative in (jax.jacrev(net, 1), jax.jit(jax.jacfwd(jax.jacrev(net, 1), 1))):
        with raises_in_call(CallbackError, "in a detached tensor"):
            run(derivative, parameters_of(module), X)


def test_an_energy_has_its_gradient_beside_forces_with_no_graph():
    def both(net, x):
        energy = net(x.requires_grad_()).sum()
        return energy, grad(energy, x)[0]

    net = torch_callback(Potential(both))
    assert_close(jax.grad(lambda x: net({}, x)[0])(X), net({}, X)[1])


def function_with(backward, jvp=None, forward=torch.sin):
    def save(context, x):
        context.save_for_backward(x)
        context.x = x.detach()
        return forward(x)

    members = {"forward": save}
    if backward:
        members["backward"] = lambda context, u: backward(context.saved_tensors[0], u)
    if jvp:
        members["jvp"] = lambda context, v: jvp(context.x, v)
    members = {name: staticmethod(member) for name, member in members.items()}
    custom = type("Custom", (torch.autograd.Function,), members)
    return lambda x: custom.apply(x)


def by_numpy(x, u):
    return torch.from_numpy(np.cos(x.detach().numpy()) * u.numpy())


@torch.library.custom_op("jaxcb_tests::sine", mutates_args=())
def opaque_sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


opaque_sine.register_autograd(
    lambda context, u: context.saved_tensors[0].cos() * u.detach(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def frozen_factor(x):
    with torch.no_grad():
        factor = x.exp()
    return factor * x


def hooked(change):
    def function(x):
        y = x.sin()
        if y.requires_grad:
            y.register_hook(change)
        return x + y

    return function


AGREEING = {
    "no_grad": frozen_factor,
    "a jvp that is wrong": function_with(lambda x, u: x.cos() * u, lambda x, v: v),
    "a jvp beside an opaque backward": function_with(by_numpy, lambda x, v: x.cos() * v),
    "a reversed gradient": hooked(torch.neg),
    "a sparse gradient": lambda x: torch.gather(x, 0, torch.tensor([2, 0]), sparse_grad=True),
}


@pytest.mark.parametrize("kind", AGREEING)
def test_forward_mode_agrees_with_the_backward_pass(kind):
    x = torch.tensor(X, requires_grad=True)
    rows = [grad(y, x, retain_graph=True)[0].to_dense() for y in AGREEING[kind](x)]
    for mode in (jax.jacrev, jax.jacfwd):
        assert_close(mode(torch_callback(AGREEING[kind]))(X), to_jax(torch.stack(rows)))


DISAGREEING = {
    "an opaque operator": lambda x: x + opaque_sine(x),
    "a partly opaque backward": function_with(lambda x, u: u + x.cos() * u.detach()),
    "an opaque backward and a wrong jvp": function_with(by_numpy, lambda x, v: v),
    "a backward that is not linear": hooked(lambda u: u.clamp(-0.01, 0.01)),
}


@pytest.mark.parametrize("kind", DISAGREEING)
def test_forward_mode_that_cannot_agree_is_an_error(kind):
    with raises_in_call(CallbackError, "lacks forward mode .* Keep to jax.grad"):
        run(jax.jacfwd(torch_callback(DISAGREEING[kind])), X)


def test_a_function_with_only_a_jvp():
    f = torch_callback(function_with(None, lambda x, v: x.cos() * v))
    assert_close(jax.jacfwd(f)(X), jnp.diag(jnp.cos(X)))


def test_the_directions_of_forward_mode_share_one_run():
    runs = []
    f = torch_callback(lambda x: runs.append(1) or x.sin(), "x")
    assert_close(jax.jacfwd(f)(X), jnp.diag(jnp.cos(X)))
    assert len(runs) == 1


class Field(nn.Module):
    """Its weight is large enough for its gradient to be written as soon as it is known."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(192, 192)

    def forward(self, t, y):
        return self.linear(y).tanh()


def test_an_adjoint_solver():
    solve = pytest.importorskip("torchdiffeq").odeint_adjoint
    module = Potential(lambda field, y: solve(field, y, torch.linspace(0, 1, 3), method="rk4")[-1])
    module.net = Field()
    net, y = torch_callback(module), np.array(random((192,)))
    assert_like_a_first_call(net, module, 0.001, y)
    params = parameters_of(module)
    with raises_in_call(CallbackError, "lacks forward mode"):
        run(jax.jvp, lambda params: net(params, y), [params], [params])


LEAVING = {
    "numpy": lambda x: torch.tensor(np.square(x.detach().numpy())).sum(),
    "a number": lambda x: torch.tensor((x.detach() ** 2).sum().item()),
    "a list": lambda x: torch.tensor(x.tolist()).square().sum(),
    "later": lambda x: (x**2).sum() if x[0] < 1 else torch.tensor(x.tolist()).square().sum(),
}


@pytest.mark.parametrize("types", [None, Type((), "f4")], ids=["", "declared"])
@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("kind", LEAVING)
def test_an_argument_whose_values_leave_pytorch_is_not_given_zero(kind, mode, types):
    def energy(scale, cell):
        return scale * LEAVING[kind](cell["positions"])

    f = torch_callback(energy, types)
    for x in (X, X, 5 * X):
        assert_close(mode(f)(2.0, {"positions": x}), (x**2).sum())
    with raises_in_call(CallbackError, r"values of cell\['positions'\] leave .* nondiff_argnames"):
        run(mode(f, (0, 1)), 2.0, {"positions": 5 * X})
    constant = torch_callback(energy, types, nondiff_argnames="cell")
    assert not mode(constant, 1)(2.0, {"positions": 5 * X})["positions"].any()


def test_arguments_that_rightly_have_no_derivative():
    def f(x, unused, detached, compared, logged):
        print(x.tolist(), logged.tolist())
        return (x * detached.detach()).sum() * (2 if compared > 0 else 1), logged * 2

    gradient = jax.grad(lambda args: torch_callback(f)(*args)[0])((X, 1.0, X, 1.0, 1.0))
    assert_close(gradient, (2 * X, np.float32(0), 0 * X, np.float32(0), np.float32(0)))


@pytest.mark.parametrize("types", [None, "x"])
def test_an_input_that_is_changed_in_place_and_then_marked(types):
    def f(x):
        x *= 2
        x.requires_grad = True
        return grad((x**3).sum(), x, create_graph=True)[0]

    assert_close(jax.jacrev(torch_callback(f, types))(X), jnp.diag(24 * X))


def test_check_blames_the_pytorch_code():
    with pytest.raises(AssertionError, match=r"PyTorch's derivative in x disagrees.* detach\(\)"):
        check(torch_callback(lambda x: x.detach() * x), X)
