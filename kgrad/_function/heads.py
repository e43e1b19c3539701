"""Find the softmax or sigmoid that an output came from, and what went into it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import activations

from kgrad._backend import Tensor
from kgrad._core.passes import Tap
from kgrad._core.taps import call_tap, untapped
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import places

_PLAIN_ACTIVATIONS = (activations.linear, activations.relu, activations.tanh)


class Head(NamedTuple):
    #: "softmax", "sigmoid", "scores" for a softmax's input, "distribution" for what only computes
    #: like a multiple of a softmax, "logits" for a classifier's own, "plain" for others, or
    #: "unknown".
    kind: str = "unknown"
    logits: Tensor | None = None
    #: The axis of the classes; `None` if they are spread over all but the batch.
    axis: int | None = -1
    #: -1 if the largest class has the lowest value.
    sign: int = 1

    def activate(self, logits: Tensor) -> Tensor:
        if self.kind == "softmax":
            return activations.softmax(logits, axis=self.axis)
        return activations.sigmoid(logits)


class HeadFinder:
    """Taps that watch one pass of `model`, and the heads that they saw."""

    def __init__(self, model: keras.Layer) -> None:
        self.taps: list[Tap] = []
        self._seen: list[tuple[Tensor, Head]] = []
        for layer in [
            model,
            *(place.layer for place in places(model) if place.repeated_by is None),
        ]:
            self._watch_layer(layer)
            for operation in layer.operations if isinstance(layer, keras.Function) else ():
                # `ops.softmax` and `ops.sigmoid` on symbolic tensors leave such nodes.
                kind = type(operation).__name__.lower()
                if kind in ("softmax", "sigmoid") and not isinstance(operation, keras.Layer):
                    hook = self._recorder(kind, getattr(operation, "axis", -1))
                    self.taps.append(Tap(operation, "call", hook))

    def head_of(self, output: Tensor) -> Head:
        return next((head for tensor, head in self._seen if tensor is output), Head())

    def _watch_layer(self, layer: keras.Layer) -> None:
        activation = untapped(vars(layer).get("activation"))
        if isinstance(layer, keras.layers.Softmax):
            self.taps.append(call_tap(layer, self._recorder("softmax", layer.axis)))
        elif activation in (activations.softmax, activations.sigmoid):
            self.taps.append(Tap(layer, "activation", self._recorder(activation.__name__)))
        elif activation in _PLAIN_ACTIVATIONS and hasattr(layer, "kernel_initializer"):
            self.taps.append(call_tap(layer, self._recorder("plain")))

    def _recorder(self, kind: str, axis: Any = -1) -> Callable[[Any, Any], Any]:
        seen, axis = self._seen, axis if isinstance(axis, int) else -1

        def record(argument: Structure, result: Structure) -> Structure:
            seen.append((result, Head(kind, None if kind == "plain" else argument, axis)))
            return result

        return record


def head_from_values(y: np.ndarray, half: str | None, moved: bool) -> tuple[Head, bool]:
    """The head that the outputs of a few rows show, and whether they differ enough to be sure.

    `half` is the half type that the model computes in, if any. Rows that were not `moved` off the
    data may sum to one only because the data does.
    """
    y = y[np.isfinite(y).reshape(len(y), -1).all(axis=1)]
    if not len(y):
        return Head(), False
    with np.errstate(over="ignore"):
        if not (y.astype("float32").view("uint32") & 0xFFFF).any():
            half = "bfloat16"
        elif (y.astype("float16") == y).all():
            half = half or "float16"
    y = y.astype("float64")
    tolerance, share = {None: (2e-5, 0.03), "float16": (3e-3, 0.1), "bfloat16": (2e-2, 0.1)}[half]
    varies = bool(np.ptp(y, axis=0).any())
    if y.ndim < 2 or y.min() < 0 < y.max():
        return Head("plain"), varies
    if y.shape[-1] > 1 and y.max() <= 0 and np.abs(np.exp(y).sum(axis=-1) - 1).max() < tolerance:
        return Head("logits"), varies
    sign, y = -1 if y.min() < 0 else 1, np.abs(y)
    for axis in (-1, *range(1, y.ndim - 1), None):
        axes = tuple(range(1, y.ndim)) if axis is None else axis
        sums = y.sum(axis=axes)
        total, drift = sums.mean(), sums.std()
        if sums.size == y.size or not np.abs(sums - total).max() < tolerance * total:
            continue
        # How far the sums would drift if the entries moved on their own.
        loose = np.sqrt(y.var(axis=0, keepdims=True).sum(axis=axes).mean())
        if abs(total - 1) < tolerance or drift < share * loose:
            return Head("distribution", axis=axis, sign=sign), varies and moved
        if loose < tolerance * total:
            return Head("plain"), False
    return Head("plain"), varies
