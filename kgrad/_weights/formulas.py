"""Each example's weight gradient, from what went into a layer and the gradient at what came out."""

import itertools
import math
import re
from collections.abc import Callable
from typing import TypeAlias

import keras
import numpy as np
from keras import layers, ops

from kgrad._backend import Tensor
from kgrad._core.state import isolated
from kgrad._core.tensors import sum_rows
from kgrad._core.types import Shape
from kgrad._structure.chains import is_untouched
from kgrad._structure.layer_tree import is_plain_dense

_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_NORMS = (layers.LayerNormalization, layers.BatchNormalization)
#: For each call of a layer, its input and the gradient before its activation.
Calls: TypeAlias = list[tuple[Tensor, Tensor]]


class Gradients:
    """Those of one weight, `(rows, *shape)`. A subclass has cheaper ways to their squares."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self.whole = make

    @classmethod
    def of(cls, whole: Tensor) -> "Gradients":
        return cls(lambda: whole)

    def squared_norms(self) -> Tensor:
        return sum_rows(ops.square(self.whole()))

    def summed_squares(self, counted: Tensor) -> Tensor:
        """Over the rows, each weighted by `counted`."""
        return ops.tensordot(counted, ops.square(self.whole()), 1)


class _Products(Gradients):
    """A sum over places of outer products (Goodfellow, 2015). Both are `(rows, places, width)`."""

    def __init__(self, left: Tensor, right: Tensor, shape: Shape) -> None:
        super().__init__(
            lambda: ops.reshape(ops.matmul(ops.swapaxes(left, 1, 2), right), (-1, *shape))
        )
        self._left, self._right, self._shape = left, right, shape

    def squared_norms(self) -> Tensor:
        (_, places, inputs), units = self._left.shape, self._right.shape[2]
        if places == 1:
            return sum_rows(ops.square(self._left)) * sum_rows(ops.square(self._right))
        if places * (inputs + units) > inputs * units:
            return super().squared_norms()
        return sum_rows(_gram(self._left) * _gram(self._right))

    def summed_squares(self, counted: Tensor) -> Tensor:
        if self._left.shape[1] > 1:
            return super().summed_squares(counted)
        left, right = ops.square(self._left[:, 0]), ops.square(self._right[:, 0]) * counted[:, None]
        return ops.reshape(ops.matmul(ops.transpose(left), right), self._shape)


class _Lookups(Gradients):
    def __init__(self, ids: Tensor, upstream: Tensor, count: int) -> None:
        super().__init__(
            lambda: ops.matmul(ops.one_hot(ids, count, axis=1, dtype=upstream.dtype), upstream)
        )
        self._ids, self._upstream = ids, upstream

    def squared_norms(self) -> Tensor:
        same = self._ids[:, :, None] == self._ids[:, None]
        return sum_rows(ops.where(same, _gram(self._upstream), 0))


def point_of(layer: keras.Layer) -> str | None:
    """Where the upstream is taken, "activation" or "call", if the layer has a formula."""
    if not is_untouched(layer) or getattr(layer, "data_format", "channels_last") != "channels_last":
        return None
    kind = type(layer)
    if is_plain_dense(layer) or kind in _DEPTHWISE or (kind in _CONVOLUTIONS and layer.groups == 1):
        return "activation" if callable(layer.activation) else None
    if kind is layers.EinsumDense:
        return "activation" if callable(layer.activation) and _contracted(layer.equation) else None
    # For a normalisation over other axes than the last, the trial finds the formula wrong.
    return "call" if kind in (*_NORMS, layers.Embedding) else None


def gradients_of(layer: keras.Layer, calls: Calls) -> dict[int, Gradients]:
    """By id of the weight."""
    kind, found = type(layer), {}

    def joined(part: Callable[[Tensor, Tensor], Tensor], width: int) -> Tensor:
        parts = [
            ops.reshape(part(x, upstream), (upstream.shape[0], -1, width)) for x, upstream in calls
        ]
        return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis=1)

    def summed(weight: keras.Variable | None, part: Callable[[Tensor, Tensor], Tensor]) -> None:
        if weight is not None:
            width = math.prod(weight.shape)
            found[id(weight)] = Gradients(
                lambda: ops.reshape(ops.sum(joined(part, width), 1), (-1, *weight.shape))
            )

    if kind is layers.Embedding:
        ids = joined(lambda x, _: ops.cast(x, "int32"), 1)[..., 0]
        return {
            id(layer.embeddings): _Lookups(
                ids, joined(lambda _, up: up, layer.output_dim), layer.input_dim
            )
        }
    if kind in _NORMS:
        summed(layer.gamma, lambda x, upstream: upstream * _normalized(layer, x))
        summed(layer.beta, lambda _, upstream: upstream)
        return found
    summed(layer.bias, lambda _, upstream: upstream)
    shape = tuple(layer.kernel.shape)
    if kind in _DEPTHWISE:
        # Each channel's window meets only that channel's own outputs.
        def own_channels(x: Tensor, upstream: Tensor) -> Tensor:
            return ops.concatenate(
                [
                    ops.repeat(part, shape[-1], -1) * upstream
                    for part in _windows(layer, x, upstream)
                ],
                -1,
            )

        summed(layer.kernel, own_channels)
        return found
    inputs = math.prod(shape[: _contracted(layer.equation) if kind is layers.EinsumDense else -1])
    left = joined(lambda x, up: _patches(layer, x, up) if kind in _CONVOLUTIONS else x, inputs)
    return found | {
        id(layer.kernel): _Products(
            left, joined(lambda _, up: up, math.prod(shape) // inputs), shape
        )
    }


def _patches(layer: keras.Layer, x: Tensor, outputs: Tensor) -> Tensor:
    """`(rows, places, kernel's inputs)`. With the channels first, long runs are copied."""
    joined = ops.concatenate(_windows(layer, x, outputs, channels_first=True), 1)
    return ops.swapaxes(ops.reshape(joined, (*joined.shape[:2], -1)), 1, 2)


def _windows(
    layer: keras.Layer, x: Tensor, outputs: Tensor, channels_first: bool = False
) -> list[Tensor]:
    """For each place in the kernel, what it meets at each place of the output."""
    pads, slices = [], []
    for have, made, size, stride, rate in zip(
        x.shape[1:-1], outputs.shape[1:-1], layer.kernel_size, layer.strides, layer.dilation_rate
    ):
        span = (made - 1) * stride + 1
        missing = max(0, span + (size - 1) * rate - have)
        before = missing if layer.padding == "causal" else missing // 2
        pads.append((before, missing - before))
        slices.append([slice(at * rate, at * rate + span, stride) for at in range(size)])
    x = ops.pad(x, [(0, 0), *pads, (0, 0)]) if np.any(pads) else x
    x, whole = ops.moveaxis(x, -1, 1) if channels_first else x, [slice(None)] * (1 + channels_first)
    return [x[(*whole, *place)] for place in itertools.product(*slices)]


def _normalized(layer: keras.Layer, x: Tensor) -> Tensor:
    neutral = [(layer.gamma, ops.ones(layer.gamma.shape))]
    neutral += [] if layer.beta is None else [(layer.beta, ops.zeros(layer.beta.shape))]
    with isolated(neutral):
        return layer.call(x)


def _contracted(equation: str) -> int:
    """How many of the kernel's first axes meet the input's last, if it is such a plain product."""
    x, kernel, y = re.split(",|->", equation)
    count = len(set(x) & set(kernel))
    return count if count and x.endswith(kernel[:count]) and y == x[:-count] + kernel[count:] else 0


def _gram(vectors: Tensor) -> Tensor:
    return ops.matmul(vectors, ops.swapaxes(vectors, 1, 2))
