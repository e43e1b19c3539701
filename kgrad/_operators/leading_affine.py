"""The shortcut past a model's first affine map."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import keras
from keras import layers, ops

from kgrad._backend import Tensor
from kgrad._core.calling import call_model
from kgrad._core.passes import Tap
from kgrad._core.taps import tapped
from kgrad._core.types import Structure
from kgrad._structure.chains import entrance, is_untouched
from kgrad._structure.layer_tree import is_plain_dense

_AFFINE_LAYERS = (layers.ZeroPadding2D, layers.Rescaling, layers.Normalization)


@dataclasses.dataclass
class LeadingAffine:
    """A model split before its first activation, in a layer that is `Dense`-like or `Conv2D`.

    An affine map commutes with interpolating inputs and with averaging gradients, and for a dense
    one `|g W'|^2 = g (W'W) g'`, so work at the width of the input can be skipped.
    """

    model: keras.Layer
    x: Tensor
    #: What pads or scales the input on its way to `first`.
    before: list[keras.Layer]
    first: keras.Layer

    @classmethod
    def of(cls, model: keras.Layer, x: Structure) -> Self | None:
        before: list[keras.Layer] = []
        for layer in entrance(model, x):
            if is_plain_dense(layer) or type(layer) is layers.Conv2D:
                fits = len(x.shape) == (2 if is_plain_dense(layer) else 4) and is_untouched(layer)
                return cls(model, x, before, layer) if fits and callable(layer.activation) else None
            if type(layer) not in _AFFINE_LAYERS or not is_untouched(layer):
                break
            before.append(layer)
        return None

    @property
    def kernel(self) -> Tensor | None:
        """The matrix of the affine part, if that is one dense layer."""
        is_matrix = is_plain_dense(self.first) and not self.before
        return ops.convert_to_tensor(self.first.kernel) if is_matrix else None

    def affine(self, x: Tensor) -> Tensor:
        for layer in self.before:
            x = layer(x)
        if is_plain_dense(self.first):
            return dense_affine(self.first, x)
        z = self.first.convolution_op(x, self.first.kernel)
        shape = (-1,) if self.first.data_format == "channels_last" else (-1, 1, 1)
        return z if self.first.bias is None else ops.add(z, ops.reshape(self.first.bias, shape))

    def rest(self, z: Tensor, training: bool | None) -> Structure:
        """The model's outputs, had the affine part given `z`, which may have any number of rows."""
        waiting = [z]

        def first_call(call: Callable[..., Tensor], args: Sequence[Tensor]) -> Tensor:
            return self.first.activation(waiting.pop()) if waiting else call(*args)

        with tapped([Tap(self.first, "call", first_call, around=True)]):
            return call_model(self.model, self.x, training)


def dense_affine(layer: keras.Layer, x: Tensor) -> Tensor:
    z = ops.matmul(x, layer.kernel)
    return z if layer.bias is None else ops.add(z, layer.bias)
