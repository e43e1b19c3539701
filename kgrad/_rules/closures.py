"""A function with a rule may close over a tensor. If that is differentiated, the rule misses it."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from kgrad._backend import Tensor, native
from kgrad._core.tensors import is_inexact

_MAX_DEPTH = 4
# A larger container holds data, and would be slow to search at each call.
_MAX_ITEMS = 64


def may_close_over_tensors(function: Callable[..., Any], layer: keras.Layer | None) -> bool:
    """Whether it can reach a float tensor that may be differentiated, beside its arguments."""
    own = [] if layer is None else [v for name, v in vars(layer).items() if name[0] != "_"]
    return any(
        ops.is_tensor(value) and is_inexact(value) and native.may_be_differentiated(value)
        for value in _reachable([function, *own], _MAX_DEPTH)
        if not isinstance(value, keras.Variable)
    )


def refusing_closures(owner: str, attached: list[Tensor], by_closure: list[Tensor]) -> list[Tensor]:
    """`attached`, with an error for a derivative that would pass through `by_closure`.

    Those are the same outputs, from a pass in which all arguments and weights are constants.
    """

    def refuse(*_: list[Tensor]) -> list[Tensor | None]:
        raise NotImplementedError(
            f"The forward pass of {owner} uses a tensor that is being differentiated, but is no "
            "argument, so its rule would leave that part out. Pass it by position and return its "
            "gradient from the rule, or put `stop_gradient` on it."
        )

    (zero,) = native.attach(by_closure, [ops.zeros(())], refuse)
    return [each + ops.cast(zero, each.dtype) for each in attached]


def _reachable(values: Any, depth: int) -> Iterator[Any]:
    for value in values:
        yield value
        if depth and not isinstance(value, str | int | float | None):
            yield from _reachable(_inside(value), depth - 1)


def _inside(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= _MAX_ITEMS else []
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, keras.Layer):
        return [
            each for name, each in vars(value).items() if name[0] != "_" and ops.is_tensor(each)
        ]
    home = getattr(value if callable(value) else type(value), "__module__", None) or ""
    if home.startswith(("keras.", "kgrad.", "jax", "torch", "tensorflow", "numpy", "builtins")):
        return []
    if not isinstance(value, types.FunctionType):
        return [] if isinstance(value, type) else list(getattr(value, "__dict__", {}).values())
    found = [value.__globals__.get(name) for name in value.__code__.co_names]
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
            found.append(cell.cell_contents)
    return [*found, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
