"""Each example's weight gradient, from what went into a layer and the gradient at what came out."""

import collections
import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

import keras
import numpy as np
from keras import layers, ops

from kgrad._analysis.weight_uses import (
    CONVOLUTIONS,
    DEPTHWISE,
    NORMALIZATIONS,
    WeightUses,
    contracted_axes,
    visiting,
)
from kgrad._backend import Tensor
from kgrad._backend.keras_scopes import Scope
from kgrad._core.linearization import Linearization
from kgrad._core.structures import distinct
from kgrad._core.tensors import sum_rows
from kgrad._core.types import Shape
from kgrad._function.interception import in_place_of
from kgrad._structure.layer_tree import uses_dtype

#: For each call of a layer, its input and the gradient before its activation.
Calls: TypeAlias = list[tuple[Tensor, Tensor]]


class Gradients:
    """One weight's gradient for each row. Subclasses get the squares without forming it."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self.whole = make

    @classmethod
    def of(cls, whole: Tensor) -> "Gradients":
        return cls(lambda: whole)

    def squared_norms(self) -> tuple[Tensor, Tensor]:
        """For each row, the squared norm, and the size of the terms that were added up for it.

        Where the first is far below the second, those terms have cancelled and rounding is left.
        """
        return _sum_of(ops.square(self.whole()), signed=False)

    def summed_squares(self, counted: Tensor) -> Tensor:
        """The squared gradients summed over the rows, with the weights `counted`."""
        return ops.tensordot(counted, ops.square(self.whole()), 1)


class _Products(Gradients):
    """Gradients that are sums of outer products over positions (Goodfellow, 2015).

    Both factors have the shape `(rows, positions, width)`.
    """

    def __init__(self, left: Tensor, right: Tensor, shape: Shape) -> None:
        super().__init__(
            lambda: ops.reshape(ops.matmul(ops.swapaxes(left, 1, 2), right), (-1, *shape))
        )
        self._left, self._right, self._shape = left, right, shape

    def squared_norms(self) -> tuple[Tensor, Tensor]:
        (_, positions, inputs), units = self._left.shape, self._right.shape[2]
        if positions == 1:
            squares = sum_rows(ops.square(self._left)) * sum_rows(ops.square(self._right))
            return squares, squares
        if positions * (inputs + units) > inputs * units:
            return super().squared_norms()
        return _sum_of(_gram(self._left) * _gram(self._right))

    def summed_squares(self, counted: Tensor) -> Tensor:
        if self._left.shape[1] > 1:
            return super().summed_squares(counted)
        left, right = ops.square(self._left[:, 0]), ops.square(self._right[:, 0]) * counted[:, None]
        return ops.reshape(ops.matmul(ops.transpose(left), right), self._shape)


class _Lookups(Gradients):
    """The gradients of a table of `count` entries. `ids` is `(rows, steps)`."""

    def __init__(self, ids: Tensor, upstream: Tensor, count: int) -> None:
        super().__init__(lambda: _summed_by(ids, upstream, count))
        self._ids, self._upstream, self._count = ids, upstream, count

    def squared_norms(self) -> tuple[Tensor, Tensor]:
        return _sum_of(ops.square(self._by_id()[1]), signed=False)

    def summed_squares(self, counted: Tensor) -> Tensor:
        ids, sums = self._by_id()
        squares = ops.reshape(ops.square(sums) * counted[:, None, None], (-1, sums.shape[2]))
        return ops.segment_sum(squares, ops.reshape(ids, (-1,)), self._count)

    def _by_id(self) -> tuple[Tensor, Tensor]:
        """Each row's ids in order, and at the first step of each id the sum of its upstreams."""
        steps, order = self._ids.shape[1], ops.argsort(self._ids, axis=1)
        ids = ops.take_along_axis(self._ids, order, axis=1)
        is_new = ids != ops.pad(ids, ((0, 0), (1, 0)), constant_values=-1)[:, :-1]
        slots = ops.cumsum(ops.cast(is_new, "int32"), axis=1) - 1
        sums = _summed_by(slots, _take_steps(self._upstream, order), steps)
        return ids, ops.where(is_new[..., None], _take_steps(sums, slots), 0)


def _summed_by(slots: Tensor, values: Tensor, count: int) -> Tensor:
    """Within each row, add up the steps of `values` that share a slot: `(rows, count, width)`."""
    rows, _, width = values.shape
    sums = ops.segment_sum(ops.reshape(values, (-1, width)), _flat(slots, count), rows * count)
    return ops.reshape(sums, (rows, count, width))


def _take_steps(values: Tensor, steps: Tensor) -> Tensor:
    taken = ops.take(ops.reshape(values, (-1, values.shape[2])), _flat(steps, steps.shape[1]), 0)
    return ops.reshape(taken, values.shape)


def _flat(indices: Tensor, count: int) -> Tensor:
    """Indices into rows of `count` entries, as indices into all those rows joined."""
    starts = count * ops.arange(indices.shape[0], dtype="int32")
    return ops.reshape(ops.cast(indices, "int32") + starts[:, None], (-1,))


def formula_gradients(
    model: keras.Layer, uses: WeightUses, values: Callable[[], Tensor]
) -> dict[int, Gradients]:
    """By id, the gradients of the sum of `values()` in the weights of `uses`, from one pullback."""
    owners = distinct(layer for layer, _ in uses.calls)

    def shifted(offsets: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        # The gradient in a zero that is added to a layer's result is the upstream of that layer.
        inputs: list[Tensor] = []

        def shift(_: keras.Layer, x: Tensor, z: Tensor) -> Tensor:
            inputs.append(x)
            return in_place_of(z, z + offsets[len(inputs) - 1])

        with visiting(model, owners, shift, [None]):
            return values(), inputs

    zeros = [ops.zeros(shape, "float32") for _, shape in uses.calls]
    linearized = Linearization(shifted, zeros, half=uses_dtype(model, "float16"))
    upstreams, calls = linearized.pull([ops.ones_like(linearized.y)]), collections.defaultdict(list)
    for (layer, _), x, upstream in zip(uses.calls, linearized.aux, upstreams):
        calls[layer].append((x, upstream))
    return {key: each for layer in owners for key, each in _of_layer(layer, calls[layer]).items()}


def _of_layer(layer: keras.Layer, calls: Calls) -> dict[int, Gradients]:
    """The gradients of the layer's weights, by the id of each weight."""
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
        # Keras counts negative ids from the end of the table.
        ids = ops.where(ids < 0, ids + layer.input_dim, ids)
        return {
            id(layer.embeddings): _Lookups(
                ids, joined(lambda _, up: up, layer.output_dim), layer.input_dim
            )
        }
    if kind in NORMALIZATIONS:
        summed(layer.gamma, lambda x, upstream: upstream * _normalized(layer, x))
        summed(layer.beta, lambda _, upstream: upstream)
        return found
    summed(layer.bias, lambda _, upstream: upstream)
    shape = tuple(layer.kernel.shape)
    if kind in DEPTHWISE:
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
    inputs = math.prod(
        shape[: contracted_axes(layer.equation) if kind is layers.EinsumDense else -1]
    )
    left = joined(lambda x, up: _patches(layer, x, up) if kind in CONVOLUTIONS else x, inputs)
    return found | {
        id(layer.kernel): _Products(
            left, joined(lambda _, up: up, math.prod(shape) // inputs), shape
        )
    }


def _patches(layer: keras.Layer, x: Tensor, outputs: Tensor) -> Tensor:
    """The input windows of a convolution, `(rows, positions, inputs of the kernel)`.

    They are gathered with the channels first, because long runs are faster to copy.
    """
    joined = ops.concatenate(_windows(layer, x, outputs, channels_first=True), 1)
    return ops.swapaxes(ops.reshape(joined, (*joined.shape[:2], -1)), 1, 2)


def _windows(
    layer: keras.Layer, x: Tensor, outputs: Tensor, channels_first: bool = False
) -> list[Tensor]:
    """For each offset in the kernel, the entries of `x` that it covers as the kernel slides."""
    pads, slices = [], []
    for have, made, size, stride, rate in zip(
        x.shape[1:-1], outputs.shape[1:-1], layer.kernel_size, layer.strides, layer.dilation_rate
    ):
        span = (made - 1) * stride + 1
        missing = max(0, span + (size - 1) * rate - have)
        before = (size - 1) * rate if layer.padding == "causal" else missing // 2
        pads.append((before, max(0, missing - before)))
        slices.append([slice(at * rate, at * rate + span, stride) for at in range(size)])
    x = ops.pad(x, [(0, 0), *pads, (0, 0)]) if np.any(pads) else x
    x, whole = ops.moveaxis(x, -1, 1) if channels_first else x, [slice(None)] * (1 + channels_first)
    return [x[(*whole, *place)] for place in itertools.product(*slices)]


def _normalized(layer: keras.Layer, x: Tensor) -> Tensor:
    """The layer's output before it is scaled and shifted."""
    neutral = [(layer.gamma, ops.ones(layer.gamma.shape))]
    neutral += [] if layer.beta is None else [(layer.beta, ops.zeros(layer.beta.shape))]
    with Scope(neutral):
        return layer.call(x)


def _sum_of(terms: Tensor, signed: bool = True) -> tuple[Tensor, Tensor]:
    total = sum_rows(terms)
    return total, sum_rows(ops.abs(terms)) if signed else total


def _gram(vectors: Tensor) -> Tensor:
    return ops.matmul(vectors, ops.swapaxes(vectors, 1, 2))
