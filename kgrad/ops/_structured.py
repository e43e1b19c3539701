"""Exact shortcuts for models whose layers are known.

Recognition is by exact type and is deliberately narrow: a subclass, a replaced `call`, LoRA,
quantisation, mixed precision or dropout that may be active leaves a layer to the general path.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, Self

import keras
from keras import activations, layers, ops

from kgrad._backend import Tensor
from kgrad._models.function import call_model
from kgrad._models.inputs import declared_inputs
from kgrad._models.layer_tree import is_plain_dense
from kgrad._models.masks import get_mask
from kgrad._models.taps import untapped
from kgrad._models.tensors import dtype_of, flat_matmul
from kgrad.ops._linearization import Linearization

_ELEMENTWISE = tuple(
    activations.get(name)
    for name in (
        *("linear", "relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "mish"),
        *("tanh", "sigmoid", "softplus", "softsign", "exponential"),
    )
)
_ELEMENTWISE_LAYERS = (layers.ReLU, layers.LeakyReLU, layers.ELU)
# Whose result cannot depend on a call argument that is hidden in a Functional graph.
_ARGUMENT_FREE = (
    *(layers.Activation, layers.Conv2D, layers.Flatten, *_ELEMENTWISE_LAYERS),
    *(layers.MaxPooling2D, layers.AveragePooling2D, layers.GlobalAveragePooling2D),
)


@dataclasses.dataclass
class LeadingAffine:
    """A model split after the affine part of its first layer, which is `Dense`-like or `Conv2D`.

    An affine map commutes with interpolating inputs and with averaging gradients, and for a dense
    one `|g W'|^2 = g (W'W) g'`, so work at the width of the input can be skipped.
    """

    first: keras.Layer
    others: list[keras.Layer]

    @classmethod
    def of(cls, model: keras.Layer, x: Any) -> Self | None:
        chain = _in_sequence(model, x)
        if not chain or not (is_plain_dense(chain[0]) or type(chain[0]) is layers.Conv2D):
            return None
        fits = len(x.shape) == (2 if is_plain_dense(chain[0]) else 4) and _is_untouched(chain[0])
        return cls(chain[0], chain[1:]) if fits and callable(chain[0].activation) else None

    @property
    def kernel(self) -> Tensor | None:
        """The matrix of the affine part, if it is dense."""
        return ops.convert_to_tensor(self.first.kernel) if is_plain_dense(self.first) else None

    def affine(self, x: Tensor) -> Tensor:
        if is_plain_dense(self.first):
            return _dense_affine(self.first, x)
        z = self.first.convolution_op(x, self.first.kernel)
        shape = (-1,) if self.first.data_format == "channels_last" else (-1, 1, 1)
        return z if self.first.bias is None else ops.add(z, ops.reshape(self.first.bias, shape))

    def rest(self, z: Tensor, training: bool | None) -> Tensor:
        y = self.first.activation(z)
        for layer in self.others:
            y = call_model(layer, y, training)
        return y


@dataclasses.dataclass
class DenseChain:
    """A model of nothing but dense layers and elementwise activations."""

    steps: list[tuple[keras.Layer | None, Callable[[Tensor], Tensor]]]

    @classmethod
    def of(cls, model: keras.Layer, x: Any, training: bool | None) -> Self | None:
        steps: list[tuple[keras.Layer | None, Callable[[Tensor], Tensor]]] = []
        for layer in _in_sequence(model, x):
            activation = untapped(vars(layer).get("activation"))
            if not _is_untouched(layer):
                return None
            if activation in _ELEMENTWISE and (
                is_plain_dense(layer) or type(layer) is layers.Activation
            ):
                steps.append((layer if is_plain_dense(layer) else None, activation))
            elif type(layer) in _ELEMENTWISE_LAYERS:
                steps.append((None, layer.call))
            elif type(layer) is not layers.Dropout or training is not False:
                return None
        return cls(steps) if steps and steps[0][0] is not None and len(x.shape) == 2 else None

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
                value = _dense_affine(layer, value)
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


def suits_xla(model: keras.Layer) -> bool:
    """Whether XLA beats TensorFlow's plain graph: on dense layers it does, on convolutions not."""
    stock = (
        layers.Activation,
        layers.Dropout,
        layers.Flatten,
        layers.Softmax,
        *_ELEMENTWISE_LAYERS,
    )
    chain = _unnest(model)
    return bool(chain) and all(
        _is_untouched(layer)
        and (is_plain_dense(layer) or type(layer) in stock)
        and untapped(vars(layer).get("activation")) in (None, activations.softmax, *_ELEMENTWISE)
        for layer in chain
    )


def _elementwise_derivatives(activation: Any, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if activation is activations.tanh:  # The usual one, in far fewer ops than autodiff takes.
        value = activation(z)
        first = 1 - value * value
        return value, first, -2 * value * first

    def slope(point: Tensor) -> tuple[Tensor, Tensor]:
        first = Linearization(lambda inner: (activation(inner), None), point)
        return first.pull([ops.ones_like(point)])[0], first.y

    second = Linearization(slope, z)
    return second.aux, second.y, second.pull([ops.ones_like(z)])[0]


def _take(tensor: Tensor, wanted: list[int], held: list[int]) -> Tensor:
    """The slices numbered `wanted` on axis 1, whose slices are numbered `held`."""
    if wanted == held:
        return tensor
    return ops.take(tensor, ops.convert_to_tensor(list(map(held.index, wanted))), axis=1)


def _dense_affine(layer: keras.Layer, x: Tensor) -> Tensor:
    z = ops.matmul(x, layer.kernel)
    return z if layer.bias is None else ops.add(z, layer.bias)


def _is_untouched(layer: keras.Layer) -> bool:
    return (
        layer.built
        and layer.dtype_policy.name == "float32"
        and layer.activity_regularizer is None
        and not getattr(layer, "lora_enabled", False)
        and not {"call", "affine", "convolution_op"} & vars(layer).keys()
    )


def _in_sequence(model: keras.Layer, x: Any) -> list[keras.Layer]:
    """The layers of a model that only applies them one after another to `x`; else none."""
    declared = declared_inputs(model)
    if not ops.is_tensor(x) or not isinstance(declared, keras.KerasTensor):
        return []
    if dtype_of(x) != "float32" or declared.dtype != "float32" or get_mask(x) is not None:
        return []
    same_width = tuple(x.shape)[-1:] == declared.shape[-1:] and len(x.shape) == len(declared.shape)
    return _unnest(model) if same_width else []


def _unnest(model: keras.Layer) -> list[keras.Layer]:
    if not _is_untouched(model):
        return []
    if type(model) is keras.Sequential:
        nested = [_unnest(part) if isinstance(part, keras.Model) else [] for part in model.layers]
        return [layer for part, inner in zip(model.layers, nested) for layer in inner or [part]]
    if type(model).__name__ != "Functional" or not type(model).__module__.startswith("keras."):
        return []
    tensor, chain = model.input, model.operations[1:]
    for layer in chain:
        if (
            not (is_plain_dense(layer) or type(layer) in _ARGUMENT_FREE)
            or layer.input is not tensor
        ):
            return []
        tensor = layer.output
    return chain if tensor is model.output else []
