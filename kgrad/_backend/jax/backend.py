"""The primitives on JAX."""

import contextlib
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import keras
import numpy as np

from kgrad._backend.interface import (
    Backend,
    Flat,
    FlatFunction,
    FlatRule,
    HostFunction,
    Program,
    Pullback,
    ScanStep,
    Tensor,
    Tensors,
    Tier,
    WeightsInUseError,
)
from kgrad._backend.jax import dataflow, programs
from kgrad._backend.jax.control_flow import with_assignments
from kgrad._backend.jax.corrections import corrections, lacking_op
from kgrad._backend.jax.kernels import past_kernels, with_refusal
from kgrad._backend.jax.stepping import STEPPING
from kgrad._backend.keras_internals import STACKS_STEPS, float64_is_honoured
from kgrad._backend.keras_scopes import (
    Scope,
    in_discovery,
    in_stateless_scope,
    in_symbolic_scope,
    scoped_value,
    stored_value,
)
from kgrad._backend.keras_training import take_back
from kgrad._backend.shared_setting import replaced, shared

# XLA's CPU kernels can crash on a sum over more axes, as in a vectorised Hessian of attention.
_MAX_CPU_RANK = 6


class JaxBackend(Backend):
    traces_rules = traces_cheaply = True
    lacking_op, past_kernels = staticmethod(lacking_op), staticmethod(past_kernels)

    def vjp(
        self, fn: FlatFunction, primals: list[Tensor], variables: Sequence[keras.Variable] = ()
    ) -> tuple[list[Tensor], Pullback, Any]:
        outputs, transpose, aux = _statefully(jax.vjp, fn, primals, variables)
        shapes = _shapes(outputs)

        def pull(given: tuple[bool, ...], *upstreams: Tensor) -> Any:
            rest = iter(upstreams)
            return transpose(
                [next(rest) if on else jnp.zeros_like(y) for on, y in zip(given, shapes)]
            )

        return outputs, _with_missing_paths(pull, shapes), aux

    def vjp_apart(
        self, fn: FlatFunction, primals: list[Tensor], variables: Sequence[keras.Variable] = ()
    ) -> tuple[list[Tensor], Pullback, Any]:
        outputs, push, aux = _statefully(jax.linearize, fn, primals, variables)
        sources = _shapes(primals), _shapes([variable.value for variable in variables])

        def pull(given: tuple[bool, ...], *upstreams: Tensor) -> Any:
            def chosen(*tangents: list[Tensor]) -> list[Tensor]:
                return list(itertools.compress(push(*tangents), given))

            return jax.linear_transpose(chosen, *sources)(list(upstreams))

        return outputs, _with_missing_paths(pull, _shapes(outputs)), aux

    def attach(
        self, primals: list[Tensor], outputs: list[Tensor], rule: FlatRule, kept_from: int = 0
    ) -> list[Tensor]:
        return self._attach(primals, outputs, rule, kept_from, [])

    def attach_late(
        self,
        primals: list[Tensor],
        outputs: list[Tensor],
        rule: FlatRule,
        kept_from: int = 0,
        *,
        late: Callable[[], Tensor | None],
    ) -> list[Tensor]:
        return self._attach(primals, outputs, rule, kept_from, [late])

    def may_be_differentiated(self, tensor: Tensor) -> bool:
        return self.is_traced(tensor)

    def _attach(
        self,
        primals: list[Tensor],
        outputs: list[Tensor],
        rule: FlatRule,
        kept_from: int,
        lates: list[Callable[[], Tensor | None]],
    ) -> list[Tensor]:
        if not any(isinstance(primal, jax.core.Tracer) for primal in primals):
            return jax.lax.stop_gradient(outputs)
        # The rule is traced now, while weights and forward values are alive. What it closed over
        # becomes explicit arguments, so that higher derivatives see it too.
        try:
            shapes = _shapes(outputs)
            given = shapes + [jax.ShapeDtypeStruct((), jnp.float32)] * len(lates)
            closed, layout = jax.make_jaxpr(rule, return_shape=True)(given, shapes[kept_from:])
        except NotImplementedError as error:
            return with_refusal(primals, outputs, str(error))
        jaxpr, missing = closed.jaxpr, [gradient is None for gradient in layout]

        @jax.custom_vjp
        def identity(primals: list[Tensor], outputs: list[Tensor], consts: Any) -> list[Tensor]:
            return outputs

        def forward(primals: list[Tensor], outputs: list[Tensor], consts: Any) -> Any:
            attached = identity(primals, outputs, consts)
            return attached, (attached[kept_from:], consts)

        def backward(saved: Any, upstreams: list[Tensor]) -> Any:
            attached, consts = saved
            upstreams = [*upstreams, *(self._late_value(late) for late in lates)]
            # JAX's complex gradients are the conjugates of the other frameworks'.
            gradients = jax.core.eval_jaxpr(jaxpr, consts, *map(jnp.conj, upstreams), *attached)
            found = map(jnp.conj, gradients)
            # Adding zero makes a rule's own zeros look different from those that JAX fills in.
            return [None if skip else jnp.add(next(found), 0) for skip in missing], None, None

        identity.defvjp(forward, backward)
        vars(identity)["follows_itself"] = True
        return identity(primals, jax.lax.stop_gradient(outputs), list(closed.consts))

    def _late_value(self, late: Callable[[], Tensor | None]) -> Tensor:
        """JAX cannot pass a traced value into the backward pass of a loop or a branch."""
        value, frame = late(), getattr(self.current_trace(), "frame", None)
        inside = getattr(getattr(frame, "debug_info", None), "traced_for", "")
        if self.is_traced(value) and any(
            word in inside for word in ("scan", "loop", "cond", "switch")
        ):
            raise NotImplementedError(
                "On JAX, a rule that is not linear, such as `GradientClip`, cannot see a changing "
                "loss scale from inside a recurrent layer, a loop or a branch. Use "
                "'mixed_bfloat16', give the recurrent layer `unroll=True`, or compile with "
                "`auto_scale_loss=False`."
            )
        return jnp.float32(1 if value is None else value)

    def map_range(self, fn: Callable[[Tensor], Tensor], count: int, chunk: int) -> Tensor:
        indices = jnp.arange(count)
        if jax.default_backend() == "cpu" and _highest_rank(fn, indices[0]) >= _MAX_CPU_RANK:
            return jax.lax.map(fn, indices)
        try:
            if count <= chunk:
                return jax.vmap(fn)(indices)
            return jax.lax.map(fn, indices, batch_size=chunk)
        except NotImplementedError:
            # Some primitives have no batching rule, and need a loop.
            return jax.lax.map(fn, indices)

    def map_rows(self, fn: Flat, tensors: list[Tensor]) -> list[Tensor]:
        rows = [tensor[:, None] for tensor in tensors]
        if (
            jax.default_backend() == "cpu"
            and _highest_rank(fn, [r[0] for r in rows]) >= _MAX_CPU_RANK
        ):
            return jax.lax.map(fn, rows)
        return jax.vmap(fn)(rows)

    def scan(self, step: ScanStep, carry: Tensors, stacked: Tensors) -> tuple[Tensors, Tensors]:
        return jax.lax.scan(step, carry, stacked)

    def program(self, tier: Tier, keeps_effects: bool = False) -> Program:
        if tier is Tier.EAGER:
            run = super().program(tier, keeps_effects)
            return with_assignments.applied()(run) if keeps_effects else run
        return programs.program(tier, keeps_effects)

    def watch_batches(
        self, model: keras.Model, arguments: tuple[Any, ...]
    ) -> tuple[list[Any], tuple[Any, ...]]:
        state, iterator = arguments
        # The watcher may use the model, and an error in it must lose nothing.
        take_back(model, state)
        steps = [next(iterator)]
        if model.steps_per_execution == 1 or not STACKS_STEPS:
            steps += itertools.islice(iterator, model.steps_per_execution - 1)
            return steps, (state, iter(steps))
        return _unstack(steps[0]), (state, iter(steps))

    def has_float64(self) -> bool:
        return float64_is_honoured()

    def full_precision(self) -> contextlib.AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")

    def call_host(
        self, fn: HostFunction, tensors: list[Tensor], like: list[tuple[Sequence[Any], str]]
    ) -> list[Tensor]:
        def run(*arrays: Tensor) -> list[np.ndarray]:
            return fn(list(map(np.array, arrays)), [tuple(shape) for shape, _ in like])

        if not any(isinstance(tensor, jax.core.Tracer) for tensor in tensors):
            return list(map(jnp.asarray, run(*tensors)))
        specs = [jax.ShapeDtypeStruct(tuple(shape), dtype) for shape, dtype in like]
        return jax.pure_callback(
            run, specs, *jax.lax.stop_gradient(tensors), vmap_method="sequential"
        )

    def host_sources(self, fn: Flat, tensors: list[Tensor], past_stops: bool) -> set[int] | None:
        return dataflow.hidden_sources(fn, tensors, by_stops=False)

    def loses_upstream(
        self, pull: Flat, upstreams: list[Tensor], pulled: list[Tensor]
    ) -> bool | None:
        return bool(dataflow.hidden_sources(pull, upstreams, by_stops=True))

    def without_remat(self) -> contextlib.AbstractContextManager[Any]:
        return shared("remat", lambda: replaced(jax, "checkpoint", lambda f, **_: f))

    def is_remat(self, value: object) -> bool:
        if not inspect.isfunction(value) or not hasattr(value, "__wrapped__"):
            return False
        inner = [cell.cell_contents for cell in value.__closure__ or ()]
        return any(inspect.isfunction(f) and f.__code__.co_name == "fun_remat" for f in inner)

    def current_trace(self) -> object:
        home = jax.extend.core if hasattr(jax.extend.core, "take_current_trace") else jax.core
        with home.take_current_trace() as trace:
            return trace

    def trace(self, fn: Callable[[Any], Any], arrays: Any) -> Callable[[], Hashable]:
        def run(given: Any) -> None:
            fn(given)

        return functools.partial(programs.fingerprint, jax.make_jaxpr(run)(arrays))

    def is_traced(self, value: object) -> bool:
        return isinstance(value, jax.core.Tracer)

    def outside_traces(self) -> contextlib.AbstractContextManager[Any]:
        return jax.core.eval_context()

    def warn_if(self, condition: Tensor, message: str) -> None:
        if not isinstance(condition, jax.core.Tracer):
            super().warn_if(condition, message)
        elif not any(map(jax.export.is_symbolic_dim, condition.shape)):
            # An exported function cannot call back into Python.
            jax.debug.callback(functools.partial(super().warn_if, message=message), condition)

    @contextlib.contextmanager
    def reading(self, variables: Sequence[keras.Variable]) -> Iterator[None]:
        # `fit` empties the variables for an epoch, and each of its steps deletes the old values.
        values: list[Tensor] = list(map(stored_value, variables))
        if any(value is None for value in values) and not in_stateless_scope():
            raise WeightsInUseError
        try:
            yield
        except (RuntimeError, TypeError, ValueError) as error:
            if in_stateless_scope():
                raise
            is_replaced = any(map(operator.is_not, map(stored_value, variables), values))
            if is_replaced or any(value.is_deleted() for value in values):
                raise WeightsInUseError from error
            raise

    def values_of(self, tensor: Tensor) -> np.ndarray | None:
        return None if isinstance(tensor, jax.core.Tracer) else self.to_numpy(tensor)

    def is_lent(self, variable: keras.Variable) -> bool:
        value = stored_value(variable)
        return not scoped_value(variable)[0] and (value is None or value.is_deleted())

    def is_frozen_by_trace(self, variable: keras.Variable) -> bool:
        is_kept = not in_symbolic_scope() and not in_discovery()
        return STEPPING.is_tracing() and is_kept and scoped_value(variable)[1] is None


def _statefully(
    transform: Any, fn: FlatFunction, primals: list[Tensor], variables: Sequence[keras.Variable]
) -> tuple[list[Tensor], Any, Any]:
    """Apply `jax.vjp` or `jax.linearize` to `fn`, and keep what it assigns."""
    scopes = []

    def pure(primals: list[Tensor], values: list[Tensor]) -> tuple[list[Tensor], Any]:
        # State leaves as an auxiliary value; otherwise a tracer stays in the weights.
        with Scope(zip(variables, values)) as scope, corrections.applied():
            outputs, aux = fn(primals)
        scopes.append(scope)
        return outputs, (aux, scope.effects())

    values = [variable.value for variable in variables]
    outputs, linear, (aux, effects) = transform(pure, primals, values, has_aux=True)
    scopes[0].replay(effects)
    return outputs, linear, aux


def _with_missing_paths(pull: Callable[..., Any], shapes: list[Any]) -> Pullback:
    """`pull(given, *upstreams)` as a pullback, with `None` for the zeros that JAX fills in."""

    @functools.cache
    def traced(given: tuple[bool, ...]) -> Any:
        return jax.make_jaxpr(functools.partial(pull, given))(*itertools.compress(shapes, given))

    def pullback(upstreams: list[Tensor], _: Any) -> list[Tensor | None]:
        # XLA drops the gradients that are not wanted.
        closed = traced(tuple(upstream is not None for upstream in upstreams))
        upstreams = [upstream for upstream in upstreams if upstream is not None]
        gradients = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *upstreams)
        return [None if zero else g for g, zero in zip(gradients, _filled_zeros(closed))]

    return pullback


def _shapes(tensors: list[Tensor]) -> list[Any]:
    return [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in tensors]


def _highest_rank(fn: Callable[[Any], Any], argument: Any) -> int:
    equations = jax.make_jaxpr(fn)(argument).eqns
    return max((result.aval.ndim for each in equations for result in each.outvars), default=0)


def _filled_zeros(closed: Any) -> list[bool]:
    """Which results of a traced pullback are zeros that JAX filled in for want of a path."""

    def is_zero(atom: Any) -> bool:
        return isinstance(atom, jax.extend.core.Literal) and not np.any(atom.val)

    filled = {
        id(equation.outvars[0])
        for equation in closed.jaxpr.eqns
        if equation.primitive.name == "broadcast_in_dim" and is_zero(equation.invars[0])
    }
    return [is_zero(result) or id(result) in filled for result in closed.jaxpr.outvars]


def _unstack(steps: Any) -> list[Any]:
    """The batches of one execution: a list of them, or one structure stacked along a new axis."""
    if isinstance(steps, list):
        return list(steps)
    count = len(jax.tree.leaves(steps)[0])
    return [jax.tree.map(lambda leaf, i=i: leaf[i], steps) for i in range(count)]


BACKEND = JaxBackend()
