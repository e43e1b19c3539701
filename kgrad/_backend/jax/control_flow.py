"""JAX's branches and loops, such that their bodies may assign variables, as they may elsewhere."""

from collections.abc import Callable
from typing import Any

import jax
import keras

from kgrad._backend.interface import Tensor
from kgrad._backend.keras_scopes import Scope, current_values
from kgrad._backend.patches import Patches

Values = list[Tensor]


class _Threaded:
    """Passes the `variables` into and out of a body, and notes any other that it assigns."""

    def __init__(self, variables: list[keras.Variable]) -> None:
        self.variables = variables
        self.assigned = {id(variable): variable for variable in variables}

    def __call__(self, body: Callable[..., Any], values: Values, *args: Any) -> tuple[Any, Values]:
        with Scope(zip(self.variables, values)) as scope:
            result = body(*args)
        self.assigned.update((id(variable), variable) for variable in scope.assigned)
        scope.replay(([], scope.effects()[1]))  # To use such a loss is an error, not a zero.
        return result, scope.values_of(self.variables)


def _with_state(run: Callable[[_Threaded, Values], tuple[Any, Values]]) -> Any:
    """What a body assigns shows only as it is traced. If it does assign, it is traced again."""
    threaded = _Threaded([])
    while True:
        result, values = run(threaded, current_values(threaded.variables))
        if len(threaded.assigned) == len(threaded.variables):
            break
        threaded = _Threaded(list(threaded.assigned.values()))
    for variable, value in zip(threaded.variables, values):
        variable.assign(value)
    return result


def _branch(call: _Threaded, body: Callable[..., Any], values: Values) -> Callable[..., Any]:
    return lambda *operands: call(body, values, *operands)


def _cond(original: Any, pred: Any, true_fun: Any, false_fun: Any, *args: Any, **more: Any) -> Any:
    def run(call: _Threaded, values: Values) -> tuple[Any, Values]:
        branches = (_branch(call, body, values) for body in (true_fun, false_fun))
        return original(pred, *branches, *args, **more)

    return _with_state(run)


def _switch(original: Any, index: Any, branches: Any, *args: Any, **more: Any) -> Any:
    def run(call: _Threaded, values: Values) -> tuple[Any, Values]:
        return original(index, [_branch(call, body, values) for body in branches], *args, **more)

    return _with_state(run)


def _while_loop(original: Any, cond_fun: Any, body_fun: Any, init_val: Any) -> Any:
    def run(call: _Threaded, values: Values) -> tuple[Any, Values]:
        return original(
            lambda carry: call(cond_fun, carry[1], carry[0])[0],
            lambda carry: call(body_fun, carry[1], carry[0]),
            (init_val, values),
        )

    return _with_state(run)


def _fori_loop(
    original: Any, lower: Any, upper: Any, body_fun: Any, init_val: Any, **more: Any
) -> Any:
    def run(call: _Threaded, values: Values) -> tuple[Any, Values]:
        def body(index: Any, carry: Any) -> tuple[Any, Values]:
            return call(body_fun, carry[1], index, carry[0])

        return original(lower, upper, body, (init_val, values), **more)

    return _with_state(run)


def _scan(original: Any, f: Any, init: Any, *args: Any, **more: Any) -> Any:
    def run(call: _Threaded, values: Values) -> tuple[Any, Values]:
        def body(carry: Any, x: Any) -> Any:
            (kept, y), assigned = call(f, carry[1], carry[0], x)
            return (kept, assigned), y

        (kept, assigned), ys = original(body, (init, values), *args, **more)
        return (kept, ys), assigned

    return _with_state(run)


def _map(original: Any, f: Any, xs: Any, **more: Any) -> Any:
    if more:  # A `batch_size` vectorises the body.
        return original(f, xs, **more)
    return jax.lax.scan(lambda _, x: ((), f(x)), (), xs)[1]


with_assignments = Patches(
    {
        (jax.lax, "cond"): _cond,
        (jax.lax, "switch"): _switch,
        (jax.lax, "while_loop"): _while_loop,
        (jax.lax, "fori_loop"): _fori_loop,
        (jax.lax, "scan"): _scan,
        (jax.lax, "map"): _map,
    }
)
