"""The shortcut for the Laplacian of a chain of dense layers."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, Self

import keras
import numpy as np
from keras import activations, layers, ops

from kgrad._backend import Tensor
from kgrad._core.linearization import Linearization
from kgrad._core.taps import untapped
from kgrad._core.tensors import flat_matmul
from kgrad._core.types import Structure, TensorFunction
from kgrad._operators.leading_affine import dense_affine
from kgrad._structure.chains import ELEMENTWISE, ELEMENTWISE_LAYERS, in_sequence, is_untouched
from kgrad._structure.layer_tree import is_plain_dense

# Up to this many inputs are carried apart: sums and broadcasts over a short axis are slow.
_MAX_APART = 4


@dataclasses.dataclass
class DenseChain:
    """A model of nothing but dense layers and elementwise activations."""

    steps: list[tuple[keras.Layer | None, Callable[[Tensor], Tensor]]]

    @classmethod
    def of(cls, model: keras.Layer, x: Structure, training: bool | None) -> Self | None:
        steps: list[tuple[keras.Layer | None, Callable[[Tensor], Tensor]]] = []
        for layer in in_sequence(model, x):
            activation = untapped(vars(layer).get("activation"))
            if not is_untouched(layer):
                return None
            if activation in ELEMENTWISE and (
                is_plain_dense(layer) or type(layer) is layers.Activation
            ):
                steps.append((layer if is_plain_dense(layer) else None, activation))
            elif type(layer) in ELEMENTWISE_LAYERS:
                steps.append((None, layer.call))
            elif type(layer) is not layers.Dropout or training is not False:
                return None
        return cls(steps) if steps and steps[0][0] is not None and len(x.shape) == 2 else None

    @staticmethod
    def serves(names: Collection[str]) -> bool:
        return "laplacian" in names and {*names} <= {"value", "gradient", "jacobian", "laplacian"}

    def derivatives(self, x: Tensor, names: Collection[str], columns: list[int]) -> dict[str, Any]:
        """Carry value, Jacobian and Laplacian through the layers together.

        This is the forward Laplacian of Li and others (2023): through `y = s(z)`, the Jacobian
        becomes `s' J` and the Laplacian `s' L + s'' sum(J^2)`.
        """
        wants_first = bool({"gradient", "jacobian"} & set(names))
        every = list(range(x.shape[1]))
        carried = every if wants_first else sorted(columns)
        # Each of `slopes` is (batch or 1, width) for one input, or (batch or 1, inputs, width).
        slopes: list[Tensor] = []
        value, curvature = x, None
        groups = _grouped(carried, columns)
        for layer, activation in self.steps:
            if layer is not None:
                kernel = ops.convert_to_tensor(layer.kernel)
                value = dense_affine(layer, value)
                curvature = None if curvature is None else ops.matmul(curvature, kernel)
                if not slopes:
                    slopes = [_rows_of(kernel, group) for group in groups]
                else:
                    slopes = [flat_matmul(each, kernel) for each in slopes]
            if activation is not activations.linear:
                squares = [
                    ops.square(each) if len(group) == 1 else ops.sum(ops.square(each), axis=1)
                    for group, each in zip(groups, slopes)
                    if group[0] in columns
                ]
                spread = functools.reduce(operator.add, squares)
                value, first, curvature = _activated(activation, value, spread, curvature)
                slopes = [
                    each * (first if len(each.shape) == 2 else first[:, None]) for each in slopes
                ]

        zeros = ops.zeros_like(value)
        results = {"value": value, "laplacian": zeros if curvature is None else curvature}
        if wants_first:
            blocks = [each[:, None] if len(each.shape) == 2 else each for each in slopes]
            stacked = ops.concatenate([block + zeros[:, None] for block in blocks], axis=1)
            order = np.argsort([column for group in groups for column in group])
            results["jacobian"] = ops.transpose(ops.take(stacked, order, axis=1), (0, 2, 1))
            results["gradient"] = ops.sum(results["jacobian"], axis=1)
        return {name: results[name] for name in names}


def _activated(
    activation: TensorFunction, z: Tensor, spread: Tensor, curvature: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The activation `s` at `z`, its slope `s'`, and the new Laplacian `s' L + s'' sum(J^2)`.

    `curvature` is the Laplacian `L` of `z`, or `None` for zero, and `spread` is `sum(J^2)`.
    """
    # tanh is the usual activation, and its closed form takes far fewer ops than autodiff.
    if activation is activations.tanh:
        value = activation(z)
        first, second = 1 - ops.square(value), -2 * (value * spread)
        return value, first, first * (second if curvature is None else curvature + second)

    def slope(point: Tensor) -> tuple[Tensor, Tensor]:
        linearized = Linearization(lambda inner: (activation(inner), None), point)
        return linearized.pull([ops.ones_like(point)])[0], linearized.y

    of_slope = Linearization(slope, z)
    first, second = of_slope.y, of_slope.pull([ops.ones_like(z)])[0] * spread
    return of_slope.aux, first, second if curvature is None else first * curvature + second


def _grouped(carried: list[int], columns: list[int]) -> list[list[int]]:
    """The inputs whose slopes travel together. Those in `columns` stay apart from the others."""
    if len(carried) <= _MAX_APART:
        return [[column] for column in carried]
    return [group for group in (sorted(columns), sorted({*carried} - {*columns})) if group]


def _rows_of(kernel: Tensor, group: list[int]) -> Tensor:
    if len(group) == 1:
        return kernel[group[0] : group[0] + 1]
    return ops.take(kernel, np.array(group), axis=0)[None]
