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

from kgrad._backend.interface import Tensor
from kgrad._backend.jax import scopes
from kgrad._backend.jax.control_flow import with_assignments
from kgrad._backend.jax.programs import require_carried
from kgrad._backend.keras_scopes import (
    Scope,
    current_values,
    in_stateless_scope,
    patch_scopes,
    scope_patches,
    store_values,
    stored_value,
)
from kgrad._backend.keras_training import (
    carried,
    laid_out_with,
    single_executions,
    take_back,
    weights_known_to,
)
from kgrad._backend.shared_setting import replaced
from kgrad._backend.stepping import Arguments, Stepping, naming_mistakes


class JaxStepping(Stepping):
    def is_tracing(self) -> bool:
        return isinstance(jnp.add(0, 0), jax.core.Tracer)

    def traces_steps(self, model: keras.Model) -> bool:
        return bool(model.jit_compile) and not model.run_eagerly

    def first_batch(self, model: keras.Model, epochs: Any) -> Any:
        return next(iter(epochs.data_adapter.get_jax_iterator()), None)

    def updating(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        optimizer, weights = model.optimizer, model.trainable_variables
        if list(map(id, weights)) == list(map(id, weights_known_to(optimizer))):
            return contextlib.nullcontext()

        def apply(state: list[Tensor], gradients: list[Tensor], values: list[Tensor]) -> Any:
            scope = Scope([*zip(optimizer.variables, state), *zip(weights, values)])
            with scope, with_assignments.applied():
                optimizer.apply(gradients, weights)
            return scope.values_of(weights), scope.values_of(optimizer.variables)

        # Keras's own method takes only the weights that the optimizer was built with, all of them.
        return replaced(optimizer, "stateless_apply", apply)

    def received(self, model: keras.Model, arguments: Arguments) -> Arguments:
        state, batches = arguments
        take_back(model, state)
        return _emptied(state), batches

    def rehearsing(self) -> contextlib.AbstractContextManager[Any]:
        return with_assignments.applied()

    def untraced(self) -> contextlib.AbstractContextManager[Any]:
        return jax.disable_jit()

    def run(
        self,
        model: keras.Model,
        step: Callable[[Any], dict[str, Tensor]],
        arguments: Sequence[Any],
        outside: Sequence[keras.Variable],
    ) -> Any:
        state, data = arguments
        if not self.traces_steps(model):
            with with_assignments.applied():
                return step(data), _emptied(state)
        *groups, last = carried(model, state)
        groups.append([*last, *outside])
        variables = list(itertools.chain(*groups))
        with Scope(zip(variables, itertools.chain(*state))) as scope, with_assignments.applied():
            logs = step(data)
        require_carried(scope, variables)
        return logs, tuple(map(scope.values_of, groups))

    def guarded(
        self, model: keras.Model, make: Callable[[], Any], outside: Sequence[keras.Variable] = ()
    ) -> Any:
        # JAX would find its earlier trace of a method, which froze other Python values.
        with (
            laid_out_with(model, outside),
            _renewed(model, "train_step"),
            _renewed(model, "test_step"),
        ):
            function = make()
        groups: list[list[keras.Variable]] = []

        def run(state: Any, batches: Iterator[Any]) -> tuple[Any, Any]:
            # Freezing moves weights between the lists. A traced step is then made again.
            if not (groups and self.traces_steps(model)):
                *others, last = carried(model, state)
                groups[:] = [*others, [*last, *outside]]
            for execution in single_executions(state, batches):
                # The call uses the old values up, so Ctrl-C must wait until the new ones are safe.
                with naming_mistakes(), _uninterrupted():
                    logs = _execute(function, groups, execution)
            # Keras gets no state back, so it never overwrites what a callback has assigned.
            return logs, state

        return run


def _renewed(model: keras.Model, name: str) -> contextlib.AbstractContextManager[None]:
    method = getattr(model, name)
    return replaced(model, name, lambda state, data: method(state, data))


def _emptied(state: Any) -> Any:
    return tuple([] for _ in state)


def _execute(function: Any, groups: list[list[keras.Variable]], batches: Iterator[Any]) -> Any:
    if not in_stateless_scope():
        logs, state = function(
            _unshared([list(map(stored_value, each)) for each in groups]), batches
        )
        for variables, values in zip(groups, state):
            store_values(variables, values)
        return logs
    logs, state = function(tuple(list(map(jnp.copy, current_values(g))) for g in groups), batches)
    for variable, value in zip(itertools.chain(*groups), itertools.chain(*state)):
        if not variable.trainable:
            variable.assign(value)
    return logs


def _unshared(state: Any) -> Any:
    """After `target.assign(weight)` both hold one array, which a call cannot use up twice."""
    if len(set(map(id, itertools.chain(*state)))) == sum(map(len, state)):
        return tuple(state)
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
patch_scopes(scopes.remat_table)
scope_patches.append(scopes.surviving_errors)
STEPPING = JaxStepping()
