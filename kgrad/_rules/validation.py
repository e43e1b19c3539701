"""Turn what a rule returned into one gradient per tensor, or say what is wrong with it."""

import dataclasses
from typing import Any

import keras
from keras import ops, tree

from kgrad._backend import Tensor, native
from kgrad._core.structures import (
    describe,
    is_leaf,
    leaf_names,
    leaves_of,
    split_like,
)
from kgrad._core.tensors import dtype_of, is_inexact, shapes_agree
from kgrad._core.types import Structure
from kgrad._rules.weights import Weight, resolve


@dataclasses.dataclass
class Contract:
    """What one call of a decorated function expects from its rule."""

    owner: str
    layer: keras.Layer | None
    #: The positional tensor arguments, by name.
    arguments: dict[str, Any]
    weights: list[Weight]
    weight_values: list[Tensor]
    #: Multiplies each gradient, before that is rounded to the dtype of its tensor.
    factor: Tensor | None = None

    def gradients(self, returned: Structure) -> list[Tensor | None]:
        """One gradient for each float argument, then for each weight. It may be `None`."""
        if not self.weights:
            return self._input_gradients(returned)
        is_pair = isinstance(returned, tuple | list) and len(returned) == 2
        if not is_pair or not isinstance(returned[1], dict | list | tuple):
            keys = [weight.key for weight in self.weights]
            form = ", ".join(f'"{w.key}": ...' for w in self.weights if not w.optional)
            raise self._error(
                f"must return the pair `(input_grads, variable_grads)`, because the layer has the "
                f"weight(s) {keys}. Write `return input_grads, {{{form}}}`",
                returned,
            )
        return self._input_gradients(returned[0]) + self._weight_gradients(returned[1])

    def _input_gradients(self, returned: Structure) -> list[Tensor | None]:
        names = list(self.arguments)
        if len(names) == 1:
            lone = is_leaf(self.arguments[names[0]])
            wrapped = lone and isinstance(returned, tuple | list) and len(returned) == 1
            returned = returned if wrapped else [returned]
        elif returned is None:
            returned = [None] * len(names)
        if not isinstance(returned, tuple | list) or len(returned) != len(names):
            raise self._error(
                f"must return {len(names)} input gradients, one for each of {names}, with `None` "
                "for an integer input",
                returned,
            )
        return [
            gradient
            for (name, argument), value in zip(self.arguments.items(), returned)
            for gradient in self._match(name, argument, value)
        ]

    def _match(self, name: str, argument: Structure, returned: Structure) -> list[Tensor | None]:
        if (parts := split_like(returned, argument, _is_gradient_of)) is None:
            raise self._error(
                f"must return a gradient with the structure of `{name}`, {describe(argument)}"
                + ("" if self.weights else ", and no weight gradients, as there are no weights"),
                returned,
            )
        names = [name] if is_leaf(argument) else leaf_names(argument, name)
        return [
            None if part is None else self._checked(f"input `{shown}`", leaf, part)
            for shown, leaf, part in zip(names, leaves_of(argument), parts)
            if is_inexact(leaf)
        ]

    def _weight_gradients(self, returned: Structure) -> list[Tensor | None]:
        keys = [weight.key for weight in self.weights]
        if isinstance(returned, dict):
            returned = self._in_order(returned)
        elif len(returned) != len(keys):
            raise self._error(
                f"must list {len(keys)} weight gradient(s), for {keys} in that order, or give a "
                "dict with those keys",
                returned,
            )
        return [
            ops.zeros_like(value) if got is None else self._checked(f"weight `{key}`", value, got)
            for key, value, got in zip(keys, self.weight_values, returned)
        ]

    def _in_order(self, returned: dict[Any, Any]) -> list[Any]:
        by_key = {weight.key: id(weight.variable) for weight in self.weights}
        found: dict[int, Any] = {}
        for key, gradient in returned.items():
            identity = by_key.get(key) or id(resolve(self.layer, key))
            if identity not in by_key.values():
                raise self._error(f"names no weight with {key!r}; use {list(by_key)}", returned)
            if identity in found:
                raise self._error(f"names the shared weight {key!r} twice; add the two", returned)
            found[identity] = gradient
        missing = [w.key for w in self.weights if id(w.variable) not in found and not w.optional]
        if missing:
            raise self._error(
                f"leaves out the weight(s) {missing}. Give each a gradient, or `None` for zeros",
                returned,
            )
        return [found.get(id(weight.variable)) for weight in self.weights]

    def _checked(self, name: str, tensor: Tensor, gradient: Tensor) -> Tensor:
        if isinstance(gradient, keras.Variable):
            gradient = native.read(gradient)
        if not hasattr(gradient, "shape") and not isinstance(gradient, int | float):
            raise self._error(f"must return a tensor or `None` for {name}", gradient)
        if self.factor is not None:
            gradient = ops.multiply(ops.convert_to_tensor(gradient), self.factor)
        # A weight's value may be of a subclass, as torch's `Parameter` is.
        if not isinstance(tensor, type(gradient)) or gradient.dtype != tensor.dtype:
            gradient = ops.convert_to_tensor(gradient, dtype_of(tensor))
        wanted, got = tuple(tensor.shape), tuple(gradient.shape)
        problem = f"The gradient rule of {self.owner} returned the wrong shape for {name}."
        if wanted != got and not shapes_agree(wanted, got):
            raise ValueError(
                f"{problem} A gradient has the shape of its tensor: check transposes, and sum over "
                f"the axes that were broadcast. Expected shape: {wanted}. Received shape: {got}"
            )
        return native.require_shape(gradient, tensor, problem)

    def _error(self, problem: str, returned: Structure) -> ValueError:
        return ValueError(
            f"The gradient rule of {self.owner} {problem}. Received: {describe(returned)}"
        )


def _is_gradient_of(value: Structure, like: Structure) -> bool:
    return value is None or all(is_leaf(each) or not tree.is_nested(each) for each in (value, like))
