"""How a callback declares its JVP, its VJP and its other rules: the `def_*` methods."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, overload

from jaxcb._autodiff.def_fwd import ForwardRule
from jaxcb._autodiff.jacobian_operator import OperatorRule
from jaxcb._autodiff.jax_jvp import JaxJvpRule
from jaxcb._autodiff.jvp_vjp import JvpRule, VjpRule
from jaxcb._autodiff.linear import TransposeRule
from jaxcb._autodiff.rule import CodeRule
from jaxcb._autodiff.value_and_jacobian import ValueAndJacobianRule
from jaxcb._base.portable import Portable
from jaxcb._differences.rule import FiniteDifferenceRule
from jaxcb._model.functions import PythonFunction
from jaxcb._model.operation import Code
from jaxcb._model.parameters import Selection
from jaxcb._tracing import callback_as_code
from jaxcb._tracing.declaration import Declaration, one_of, require_callable
from jaxcb._tracing.origin import Rules

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")


class _RuleMethod(Protocol[P]):
    """Given a rule, it returns that rule. Given only options, it returns a decorator."""

    @overload
    def __call__(self, rule: F, *args: P.args, **options: P.kwargs) -> F: ...
    @overload
    def __call__(self, *args: P.args, **options: P.kwargs) -> Callable[[F], F]: ...


def _bare_or_with_options(method: Callable[Concatenate[Any, Any, P], Any]) -> _RuleMethod[P]:
    """Changes only the type that a type checker sees."""
    return method  # type: ignore[return-value]


class Transformable(Portable):
    """The half of `BufferCallback` that declares rules."""

    __name__: str
    __wrapped__: Any
    _rules: Rules

    def _declare(self, declaration: Declaration) -> None:
        self._declaration = declaration

    def def_platform(self, platform: str) -> Callable[[F], F]:
        """Returns a decorator that gives one platform its own function.

        ```python
        f = jaxcb.buffer_callback(np.sin)
        f.def_platform("cuda")(lambda x, out: jaxcb.context().xp.sin(x, out=out))
        ```

        Args:
            platform: "cpu", "cuda", "rocm" or "tpu".
        """
        one_of(self.__name__, "platform", platform, ("cpu", "cuda", "rocm", "tpu"))

        def define(function: F) -> F:
            by_platform = dict(self._declaration.callee.platform_functions)
            name = f"{self.__name__}.def_platform"
            by_platform[platform], callback = _code_of(name, function)
            if callback is not None:
                callback_as_code.check_can_serve(name, callback, self._declaration)
            self._declare(
                self._declaration.with_callee(platform_functions=tuple(by_platform.items()))
            )
            self._changed_by("def_platform", {"platform": platform}, function)
            return function

        return define

    @_bare_or_with_options
    def def_jvp(
        self,
        rule: Any = None,
        *,
        wrt: Selection | None = None,
        symbolic_zeros: bool = False,
        needs: Selection | None = None,
    ) -> Any:
        """Declares the forward derivative, `rule(primals, tangents, out)`.

        ```python
        f = jaxcb.buffer_callback(np.sin)
        f.def_jvp(lambda primals, tangents: np.cos(primals.x) * tangents.x)
        assert jax.jacfwd(f)(0.0) == 1
        ```

        Args:
            rule: Writes the result's tangent into `out`, or returns it. `primals` and `tangents`
                are tuples over the traced arguments, with their names as attributes. It gets
                `result`, `residual` and any static argument by keyword, if it names them.
            wrt: The arguments that the rule covers; by default, all.
            symbolic_zeros: Pass `None` for tangents that are zero, and for unwanted outputs.
            needs: The primals that the rule reads. The others are `None`, and are not saved for it.
        """
        return self._define(JvpRule, rule, wrt, symbolic_zeros=symbolic_zeros, needs=needs)

    @_bare_or_with_options
    def def_vjp(
        self,
        rule: Any = None,
        *,
        wrt: Selection | None = None,
        symbolic_zeros: bool = False,
        needs: Selection | None = None,
        adjoint: bool = False,
    ) -> Any:
        """Declares the reverse derivative, `rule(primals, cotangent, out)`.

        ```python
        f = jaxcb.buffer_callback(np.sin)
        f.def_vjp(lambda primals, cotangent: np.cos(primals.x) * cotangent)
        assert jax.grad(f)(0.0) == 1
        ```

        Args:
            rule: Writes one cotangent per traced argument into the tuple `out`, or returns them.
            wrt: The arguments that the rule covers; by default, all.
            symbolic_zeros: Pass `None` for cotangents that are zero, and for unwanted outputs.
            needs: The primals that the rule reads. The others are `None`, and are not saved for it.
            adjoint: The rule is the Hermitian adjoint, and not JAX's plain transpose.
        """
        return self._define(
            VjpRule, rule, wrt, symbolic_zeros=symbolic_zeros, needs=needs, adjoint=adjoint
        )

    @_bare_or_with_options
    def def_fwd(self, rule: Any = None, *, copy_inputs: bool | Selection = True) -> Any:
        """Declares a forward pass that hands any Python object to `def_jvp` and `def_vjp`.

        It runs in place of the function when that is differentiated. A rule gets the object if it
        has a parameter `residual`. It may get it many times, and must not use it up.

        ```python
        f = jaxcb.buffer_callback(np.sin)
        f.def_fwd(lambda x: (np.sin(x), {"slope": np.cos(x)}))
        f.def_vjp(lambda primals, cotangent, residual: residual["slope"] * cotangent)
        assert jax.grad(f)(0.0) == 1
        ```

        Args:
            rule: Has the function's signature, and returns `(result, residual)`. If it writes into
                `out`, or only updates arguments in place, it returns the residual alone.
            copy_inputs: The arguments that are private copies, which the residual may keep.
        """
        return self._define(ForwardRule, rule, None, copy_inputs=copy_inputs)

    @_bare_or_with_options
    def def_value_and_jacobian(
        self, rule: Any = None, *, wrt: Selection | None = None, operator: bool = False
    ) -> Any:
        """Declares code that gives the result and its whole Jacobian, and so both modes, at once.

        ```python
        f = jaxcb.buffer_callback(lambda x: x @ x, signature="(n)->()")
        f.def_value_and_jacobian(lambda x: (x @ x, 2 * x))
        assert jax.grad(f)(jnp.ones(2)).tolist() == [2, 2]
        ```

        Args:
            rule: Has the function's signature without `out`, and runs in its place when that is
                differentiated. It returns `(result, jacobian)`, where the second is what
                `jax.jacfwd` would give for one batch element. A complex one is holomorphic.
            wrt: The argument; by default, the first traced one. A tuple gives a tuple.
            operator: The Jacobian is any object with `@` and `.T`, such as a SciPy sparse matrix or
                a `LinearOperator`, of shape (size of the result, size of the argument). It is never
                made dense, and may keep the rule's inputs, which are private copies.
        """
        if operator:
            return self._define(OperatorRule, rule, wrt, operator=True)
        return self._define(ValueAndJacobianRule, rule, wrt)

    @_bare_or_with_options
    def def_transpose(
        self,
        rule: Any = None,
        *,
        wrt: Selection | None = None,
        symbolic_zeros: bool = False,
        adjoint: bool = False,
    ) -> Any:
        """Declares the function linear in an argument, which gives every order of derivative.

        ```python
        f = jaxcb.buffer_callback(lambda x: np.roll(x, 1))
        f.def_transpose(lambda cotangent: np.roll(cotangent, -1))
        assert jax.grad(lambda x: f(x)[0])(jnp.ones(3)).tolist() == [0, 0, 1]
        ```

        Args:
            rule: Has the function's signature, with the cotangent in that argument's place and an
                `out` of that argument's type. It may be another callback.
            wrt: The argument; by default, the first traced one. A tuple means jointly linear: the
                cotangent replaces them all, and `out` is a tuple.
            symbolic_zeros: Pass `None` for the parts of the cotangent that are zero.
            adjoint: The rule is the Hermitian adjoint, and not JAX's plain transpose.
        """
        return self._define(
            TransposeRule, rule, wrt, symbolic_zeros=symbolic_zeros, adjoint=adjoint
        )

    @_bare_or_with_options
    def def_jax_jvp(
        self, rule: Any = None, *, wrt: Selection | None = None, symbolic_zeros: bool = False
    ) -> Any:
        """Declares the derivative in JAX code, which gives both modes and every order.

        ```python
        f = jaxcb.buffer_callback(np.exp)
        f.def_jax_jvp(lambda primals, tangents: f(primals.x) * tangents.x)
        assert jax.grad(jax.grad(f))(0.0) == 1
        ```

        Args:
            rule: `rule(primals, tangents)` returns the result's tangent. It may call callbacks,
                this one included.
            wrt: The arguments that the rule covers; by default, all.
            symbolic_zeros: Pass `None` for tangents that are known to be zero.
        """
        return self._define(JaxJvpRule, rule, wrt, symbolic_zeros=symbolic_zeros)

    def def_finite_difference(
        self,
        *,
        wrt: Selection | None = None,
        method: Literal["central", "forward", "complex"] = "central",
        bounds: Any = None,
        sparsity: Any = None,
        step: float | None = None,
        scale: Any = None,
    ) -> None:
        """Differentiates by finite differences, subtracted in `compute_dtype`.

        Each derivative is checked with two more calls. If that fails, a step that suits the
        function is searched for; and if there is none, the derivative is NaN, with a warning. It
        also gives each second derivative that no rule gives, as the difference of the first.

        ```python
        f = jaxcb.buffer_callback(np.sqrt, compute_dtype=np.float64)
        f.def_finite_difference(bounds=(0, None))
        assert jnp.isclose(jax.grad(f)(4.0), 0.25)
        ```

        Args:
            wrt: The arguments that this covers; by default, all.
            method: "central" takes two calls for each input. "forward" takes one, and is less
                accurate. "complex" takes one, on complex arrays, and is exact for analytic code.
            bounds: `(lower, upper)`, each a number, an array or `None`; or a dict of such pairs by
                name. From a point inside, the function is never called outside.
            sparsity: Which results depend on which inputs: a dense or SciPy sparse matrix of shape
                (size of the result, size of the argument), or a dict of them by name. Inputs that
                share no result are moved in one call.
            step: The step for a value of 1. It turns the check off. `jaxcb.check` suggests one.
            scale: The size of a change that matters in an argument: a number, an array, or a dict
                of them by name. Without `step`, it says where the search starts.
        """
        options = {"method": method, "bounds": bounds, "sparsity": sparsity}
        options |= {"wrt": wrt, "step": step, "scale": scale}
        self._rules.add(FiniteDifferenceRule.declare(self._declaration, **options))
        self._changed_by("def_finite_difference", copy.deepcopy(options))

    def _define(
        self, kind: type[CodeRule], rule: Any, wrt: Selection | None, **options: Any
    ) -> Any:
        selection = kind.selection(self._declaration, wrt)

        def define(function: F) -> F:
            code, callback = _code_of(f"{self.__name__}.def_{kind.kind}", function)
            declared = kind(code=code, callback=callback, **selection, **options)
            self._rules.add(declared.fitted_to(self._declaration))
            given = options if wrt is None else {"wrt": wrt, **options}
            self._changed_by(f"def_{kind.kind}", given, function)
            return function

        return define if rule is None else define(rule)


def _code_of(owner: str, function: Any) -> tuple[Code, Declaration | None]:
    """What runs for a function, and its declaration if it is a callback that is not bound."""
    if isinstance(function, Transformable):
        declaration = function._declaration
        return callback_as_code.code_of(declaration, declaration.callee.function), declaration
    if isinstance(function, types.MethodType) and isinstance(function.__func__, Transformable):
        method = PythonFunction(types.MethodType(function.__func__.__wrapped__, function.__self__))
        return callback_as_code.code_of(function.__func__._declaration, method), None
    return Code(PythonFunction(require_callable(owner, function))), None
