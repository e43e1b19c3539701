"""Steps on JAX, where the values of all variables go into a pure function and come out again."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from kgrad._backend.interface import Tensor, WeightsInUseError
from kgrad._backend.jax import scopes
from kgrad._backend.jax.control_flow import with_assignments
from kgrad._backend.keras_scopes import Scope, patch_scopes, scope_patches, stored_value
from kgrad._backend.keras_training import (
    carried,
    deferring_variables,
    hand_back,
    laid_out_with,
    single_executions,
    take_back,
)
from kgrad._backend.stepping import Stepping, naming_mistakes


class JaxStepping(Stepping):
    def jit(self, fn: Callable[[list[Tensor]], Any], jit_compile: bool | str) -> Callable[..., Any]:
        return _Compiled(fn) if jit_compile else super().jit(_with_assignments(fn), jit_compile)

    def is_tracing(self) -> bool:
        return isinstance(jnp.add(0, 0), jax.core.Tracer)

    def traces_steps(self, model: keras.Model) -> bool:
        return bool(model.jit_compile) and not model.run_eagerly

    def first_batch(self, model: keras.Model, epochs: Any) -> Any:
        return next(iter(epochs.data_adapter.get_jax_iterator()), None)

    def trace(self, fn: Callable[[Any], None], batch: Any) -> None:
        jax.eval_shape(lambda data: fn(data), batch)

    def rehearsing(self) -> contextlib.AbstractContextManager[Any]:
        return with_assignments.applied()

    def run(
        self,
        model: keras.Model,
        step: Callable[[Any], dict[str, Tensor]],
        arguments: Sequence[Any],
        outside: Sequence[keras.Variable],
    ) -> Any:
        state, data = arguments
        *groups, last = carried(model, state)
        groups.append([*last, *outside])
        variables = list(itertools.chain(*groups))
        with Scope(zip(variables, itertools.chain(*state))) as scope, with_assignments.applied():
            logs = step(data)
        if self.traces_steps(model):
            _require_carried(scope, variables)
        known = set(map(id, variables))
        for variable, value in zip(scope.assigned, scope.effects()[0]):
            if id(variable) not in known:
                variable.assign(value)
        return logs, tuple(map(scope.values_of, groups))

    def guarded(
        self, model: keras.Model, make: Callable[[], Any], outside: Sequence[keras.Variable] = ()
    ) -> Any:
        with laid_out_with(model, outside):
            function = make()

        def execute(state: Any, batches: Iterator[Any]) -> tuple[Any, Any]:
            count = len(state[-1])
            given = (*state[:-1], [*state[-1], *(variable.value for variable in outside)])
            # The call uses the old values up, so Ctrl-C must wait until the new ones are safe.
            with naming_mistakes(), _uninterrupted():
                logs, (*groups, last) = function(_unshared(given), batches)
                for variable, value in zip(outside, last[count:]):
                    variable.assign(value)
                hand_back(model, state := (*groups, last[:count]))
            return logs, state

        def run(state: Any, batches: Iterator[Any]) -> tuple[Any, Any]:
            hand_back(model, state)
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self.settle, model)
                for execution in single_executions(state, batches):
                    logs, state = execute(state, execution)
                on_failure.pop_all()
            return logs, state

        return run

    def settle(self, model: keras.Model) -> None:
        take_back(model)


class _Compiled:
    """A function under `jax.jit`, with the variables that it uses as further arguments."""

    def __init__(self, fn: Callable[[list[Tensor]], Any]) -> None:
        self._fn = _with_assignments(fn)
        self._variables: list[keras.Variable] | None = None
        self._assigned: list[keras.Variable] = []
        self._jitted = jax.jit(self._pure)

    def __call__(self, arrays: list[Any]) -> Any:
        if self._variables is None:
            # New variables get their values as this scope ends, which is outside the trace.
            with Scope(keeps_values=False) as scope, deferring_variables.applied():
                jax.eval_shape(lambda tensors: self._fn(tensors), arrays)
            self._variables = scope.used
        values = list(map(stored_value, self._variables))
        if any(value is None for value in values):
            raise WeightsInUseError
        result, assigned = self._jitted(values, arrays)
        for variable, value in zip(self._assigned, assigned):
            variable.assign(value)
        return result

    def _pure(self, values: list[Tensor], tensors: list[Tensor]) -> tuple[Any, list[Tensor]]:
        variables = self._variables or []
        with Scope(zip(variables, values)) as scope:
            result = self._fn(tensors)
        _require_carried(scope, variables)
        self._assigned = scope.assigned
        return result, scope.effects()[0]


def _with_assignments(fn: Callable[[list[Tensor]], Any]) -> Callable[[list[Tensor]], Any]:
    return with_assignments.applied()(fn)


def _require_carried(scope: Scope, variables: list[keras.Variable]) -> None:
    known = set(map(id, variables))
    if strays := [each.path for each in scope.used if id(each) not in known]:
        raise ValueError(
            f"The step uses the variables {strays[:5]}, which it did not use when kgrad first "
            "traced it, so JAX would freeze them. Create them once, outside the step. In a "
            "`Trainer`, make them or their layer an attribute."
        )


def _unshared(state: Any) -> Any:
    """After `target.assign(weight)` both hold one array, which a call cannot use up twice."""
    if len(set(map(id, itertools.chain(*state)))) == sum(map(len, state)):
        return state
    seen: set[int] = set()

    def own(value: Tensor) -> Tensor:
        is_shared = id(value) in seen
        seen.add(id(value))
        return jnp.copy(value) if is_shared else value

    return tuple(list(map(own, values)) for values in state)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off one Ctrl-C until the end. A second one gets through, as during a long trace."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[Any] = []

    def put_off(number: int, frame: Any) -> None:
        pending.append(number)
        signal.signal(number, before)

    before = signal.signal(signal.SIGINT, put_off)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if pending:
        signal.raise_signal(signal.SIGINT)


patch_scopes(scopes.table)
scope_patches.append(scopes.surviving_errors)
STEPPING = JaxStepping()
