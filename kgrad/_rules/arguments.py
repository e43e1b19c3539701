"""Sort a decorated function's arguments into tensors that get a gradient, and the rest."""

import contextlib
import copy
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops, tree

from kgrad._backend import Tensor, native
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.passes import running
from kgrad._core.structures import leaves_of, map_present
from kgrad._core.tensors import is_float, is_inexact
from kgrad._core.types import Rule, Structure
from kgrad._rules.weights import refuse_raw_variable
from kgrad._structure.layer_tree import all_layers

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Call:
    """One call of a decorated function."""

    def __init__(
        self,
        function: Callable[..., Any],
        signature: inspect.Signature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        overridden: str | None = None,
    ) -> None:
        """`overridden` names the layer or activation, if the function is a hook on one."""
        self.is_hook = overridden is not None
        self.function, self.args, self.kwargs = function, list(args), dict(kwargs)
        self.layer = args[0] if args and isinstance(args[0], keras.Layer) else None
        self.owner = overridden or (
            f"layer '{self.layer.name}' ({type(self.layer).__name__})"
            if self.layer is not None
            else f"function `{getattr(function, '__name__', function)}`"
        )
        names = [p.name for p in signature.parameters.values() if p.kind in _POSITIONAL]
        first = int(self.layer is not None)
        # The input may come by keyword, as in `layer(inputs=x)`.
        if len(args) == first < len(names) and names[first] in kwargs:
            self.args.append(self.kwargs.pop(names[first]))

        #: The positional tensor arguments, by name.
        self.tensors: dict[str, Any] = {}
        for position in range(first, len(self.args)):
            name = names[position] if position < len(names) else f"args[{position - first}]"
            if not _passes_through(name) and any(map(_is_array, leaves_of(self.args[position]))):
                self.args[position] = map_present(self._to_tensor, self.args[position])
                self.tensors[name] = self.args[position]
        self._refuse_ungraded_tensors()

    def run(self) -> tuple[Any, Rule]:
        result = self.function(*self.args, **self.kwargs)
        if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
            raise TypeError(
                f"With `custom_gradient`, {self.owner} must return `(outputs, grad)`, where `grad` "
                f"is the rule, a function. Received: {type(result).__name__}"
            )
        return result

    def at(self, primals: Sequence[Tensor]) -> Self:
        """The same call with other values for `primals`."""
        swaps = dict(zip(map(id, self.primals), primals))

        def swap(leaf: Any) -> Any:
            return with_mask(swaps[id(leaf)], get_mask(leaf)) if id(leaf) in swaps else leaf

        graded, other = set(map(id, self.tensors.values())), copy.copy(self)
        other.args = [tree.map_structure(swap, a) if id(a) in graded else a for a in self.args]
        return other

    def at_constants(self) -> Self:
        """The same call, from which no gradient reaches the arguments."""
        # For a Python number that JAX differentiates, `stop_gradient` gives a number.
        return self.at([ops.convert_to_tensor(ops.stop_gradient(x)) for x in self.primals])

    @property
    def primals(self) -> list[Tensor]:
        """The arguments' leaves that get a gradient."""
        return [leaf for leaf in leaves_of(list(self.tensors.values())) if is_inexact(leaf)]

    @property
    def parts(self) -> list[keras.Layer] | None:
        """The layers that the rule may run, if some are overridden. A function may run any."""
        if not running.overrides or self.is_hook:
            return []
        return None if self.layer is None else all_layers(self.layer)

    @property
    def is_foreign(self) -> bool:
        return not str(getattr(self.function, "__module__", "")).startswith("kgrad.")

    def _to_tensor(self, value: Any) -> Structure:
        if isinstance(value, keras.KerasTensor):
            raise TypeError(
                f"The rule of {self.owner} would be lost on a symbolic tensor. Call it inside a "
                "layer's `call`, or through `keras.layers.Lambda`."
            )
        if isinstance(value, keras.Variable):
            return native.read(value)
        if isinstance(value, np.ndarray):
            return ops.convert_to_tensor(value, keras.config.floatx() if is_float(value) else None)
        local = native.local(value)
        return value if local is value else with_mask(local, get_mask(value))

    def _refuse_ungraded_tensors(self) -> None:
        for name, value in self.kwargs.items():
            floats = any(_is_array(leaf) and is_inexact(leaf) for leaf in tree.flatten(value))
            if floats and not _passes_through(name):
                raise TypeError(
                    f"The float tensor `{name}` reached {self.owner} by keyword, where it would "
                    "get no gradient. Pass it by position and return its gradient from the rule."
                )
        if self.is_foreign and isinstance(self.function, types.FunctionType):
            code, scope = self.function.__code__, self.function.__globals__
            captured = {name: scope[name] for name in code.co_names if name in scope}
            for name, cell in zip(code.co_freevars, self.function.__closure__ or ()):
                # A cell raises if its variable has not been assigned yet.
                with contextlib.suppress(ValueError):
                    captured[name] = cell.cell_contents
            for name, value in captured.items():
                refuse_raw_variable(value, f"`{name}`, captured by {self.owner},")


def _passes_through(name: str) -> bool:
    return name in ("training", "mask") or name.endswith("_mask")


def _is_array(value: Any) -> bool:
    return ops.is_tensor(value) or isinstance(
        value, np.ndarray | keras.Variable | keras.KerasTensor
    )
