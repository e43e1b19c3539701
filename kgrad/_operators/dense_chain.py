"""The shortcut for the Laplacian of a chain of dense layers."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, Self

import keras
from keras import activations, layers, ops

from kgrad._backend import Tensor
from kgrad._core.linearization import Linearization
from kgrad._core.taps import untapped
from kgrad._core.tensors import flat_matmul
from kgrad._core.types import Structure
from kgrad._graph.chains import ELEMENTWISE, ELEMENTWISE_LAYERS, in_sequence, is_untouched
from kgrad._models.layer_tree import is_plain_dense
from kgrad._operators.leading_affine import dense_affine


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
        value, slopes, curvature = x, None, None  # `slopes` is (batch or 1, inputs, width).
        for layer, activation in self.steps:
            if layer is not None:
                kernel = ops.convert_to_tensor(layer.kernel)
                value = dense_affine(layer, value)
                curvature = None if curvature is None else ops.matmul(curvature, kernel)
                if slopes is None:
                    slopes = _take(ops.expand_dims(kernel, 0), carried, every)
                else:
                    slopes = flat_matmul(slopes, kernel)
            if activation is not activations.linear:
                value, first, second = _elementwise_derivatives(activation, value)
                summed = _take(slopes, sorted(columns), carried)
                bend = second * ops.sum(ops.square(summed), axis=1)
                curvature = bend if curvature is None else first * curvature + bend
                slopes = slopes * ops.expand_dims(first, 1)

        zeros = ops.zeros_like(value)
        results = {"value": value, "laplacian": zeros if curvature is None else curvature}
        if wants_first:
            results["jacobian"] = ops.transpose(slopes + ops.expand_dims(zeros, 1), (0, 2, 1))
            results["gradient"] = ops.sum(results["jacobian"], axis=1)
        return {name: results[name] for name in names}


def _elementwise_derivatives(activation: Any, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if activation is activations.tanh:  # The usual one, in far fewer ops than autodiff takes.
        value = activation(z)
        first = 1 - value * value
        return value, first, -2 * value * first

    def slope(point: Tensor) -> tuple[Tensor, Tensor]:
        linearized = Linearization(lambda inner: (activation(inner), None), point)
        return linearized.pull([ops.ones_like(point)])[0], linearized.y

    of_slope = Linearization(slope, z)
    return of_slope.aux, of_slope.y, of_slope.pull([ops.ones_like(z)])[0]


def _take(tensor: Tensor, wanted: list[int], held: list[int]) -> Tensor:
    """The slices numbered `wanted` on axis 1, whose slices are numbered `held`."""
    if wanted == held:
        return tensor
    return ops.take(tensor, ops.convert_to_tensor(list(map(held.index, wanted))), axis=1)
