"""The shortcut past a model's first affine map."""

import dataclasses
from typing import Self

import keras
from keras import layers, ops

from kgrad._backend import Tensor
from kgrad._core.types import Structure
from kgrad._graph.chains import in_sequence, is_untouched
from kgrad._models.calling import call_model
from kgrad._models.layer_tree import is_plain_dense


@dataclasses.dataclass
class LeadingAffine:
    """A model split after the affine part of its first layer, which is `Dense`-like or `Conv2D`.

    An affine map commutes with interpolating inputs and with averaging gradients, and for a dense
    one `|g W'|^2 = g (W'W) g'`, so work at the width of the input can be skipped.
    """

    first: keras.Layer
    others: list[keras.Layer]

    @classmethod
    def of(cls, model: keras.Layer, x: Structure) -> Self | None:
        chain = in_sequence(model, x)
        if not chain or not (is_plain_dense(chain[0]) or type(chain[0]) is layers.Conv2D):
            return None
        fits = len(x.shape) == (2 if is_plain_dense(chain[0]) else 4) and is_untouched(chain[0])
        return cls(chain[0], chain[1:]) if fits and callable(chain[0].activation) else None

    @property
    def kernel(self) -> Tensor | None:
        """The matrix of the affine part, if it is dense."""
        return ops.convert_to_tensor(self.first.kernel) if is_plain_dense(self.first) else None

    def affine(self, x: Tensor) -> Tensor:
        if is_plain_dense(self.first):
            return dense_affine(self.first, x)
        z = self.first.convolution_op(x, self.first.kernel)
        shape = (-1,) if self.first.data_format == "channels_last" else (-1, 1, 1)
        return z if self.first.bias is None else ops.add(z, ops.reshape(self.first.bias, shape))

    def rest(self, z: Tensor, training: bool | None) -> Tensor:
        y = self.first.activation(z)
        for layer in self.others:
            y = call_model(layer, y, training)
        return y


def dense_affine(layer: keras.Layer, x: Tensor) -> Tensor:
    z = ops.matmul(x, layer.kernel)
    return z if layer.bias is None else ops.add(z, layer.bias)
