"""The meaning of `target`: which part of an output is differentiated."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Literal, Self

import keras
import numpy as np
from keras import ops

from kgrad._analysis.cache import function_key
from kgrad._analysis.verdicts import Head
from kgrad._backend import Tensor, native
from kgrad._core.structures import describe
from kgrad._core.tensors import as_matrix, at_least_float32, dtype_of, is_float, sum_rows
from kgrad._core.types import Data, Shape, TargetLike
from kgrad._data.frames import is_pandas


@dataclasses.dataclass(frozen=True)
class Target:
    """A validated `target`. Equality ignores the indices, which reach a program as data."""

    kind: Literal["default", "sum", "predicted", "index", "function"] = "default"
    function: Callable[[Tensor], Tensor] | None = None
    #: One index, or one for each row.
    indices: np.ndarray | None = dataclasses.field(default=None, compare=False)
    #: The same as a pandas object, if that is how they came.
    labels: Data = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, target: TargetLike, *, per_row: bool = False) -> Self:
        if target is None:
            return cls()
        if callable(target):
            return cls("function", function=target)
        if isinstance(target, str):
            if target in ("sum", "predicted"):
                return cls("sum" if target == "sum" else "predicted")
        else:
            is_tensor = not isinstance(target, int) and ops.is_tensor(target)
            indices = native.to_numpy(target) if is_tensor else np.asarray(target)
            if indices.dtype.kind in "iu" and indices.ndim == 0:
                return cls("index", indices=indices)
            if indices.dtype.kind in "iu" and per_row and indices.shape[1:] in ((), (1,)):
                return cls(
                    "index",
                    indices=indices.reshape(-1),
                    labels=target if is_pandas(target) else None,
                )
        shown = describe(target) if hasattr(target, "shape") else repr(target)[:100]
        raise ValueError(
            f"`target` must be an integer index, {'one integer per row, ' * per_row}'predicted', "
            f"'sum' or a function of the output. Received: target={shown}"
        )

    @property
    def setting(self) -> TargetLike:
        """What `of` was given, in a form that a config can hold."""
        if self.indices is not None:
            return self.indices.tolist()
        return None if self.kind == "default" else self.function or self.kind

    def key(self, model: keras.Layer) -> Hashable:
        """Identifies what the function computes, if there is one. `None` if that cannot be seen."""
        return () if self.function is None else function_key(self.function, model)

    def check_range(self, shape: Shape) -> None:
        size = shape[-1] if len(shape) > 1 else 1
        if self.indices is not None and size is not None and self.indices.size:
            low, high = self.indices.min(), self.indices.max()
            if low < -size or high >= size:
                raise ValueError(
                    f"`target` must index the last axis of the output, which has {size} entries: "
                    f"pass 0 to {size - 1}. Received: target={high if high >= size else low}"
                )

    def choose(self, y: Tensor, head: Head, indices: Tensor | None = None) -> Tensor | None:
        """Flag the entries of `y` that are summed into one number per row; `None` for all.

        For the predicted one of two classes in one output, it is floats instead: on a further
        axis, the factor and the offset that turn each entry into the score of that class.
        """
        if self.kind == "predicted" and head.threshold is not None:
            sign = ops.where(y > head.threshold, 1.0, -1.0)
            return ops.stack([sign, (1 - sign) * head.threshold], -1)
        if self.kind == "index":
            if indices is None:
                self.check_range(tuple(y.shape))
                indices = ops.convert_to_tensor(self.indices, "int32")
            return _flag_indices(y, indices)
        if self.kind == "function" or len(y.shape) == 1 or (head.axis and y.shape[head.axis] == 1):
            return None
        if self.kind == "sum":
            if head.kind in ("softmax", "distribution"):
                raise ValueError(
                    "The sum of this output has no gradient, as for the outputs of a softmax, "
                    "which always sum to 1. Pass a class index or 'predicted', or `logits=True`. "
                    "Received: target='sum'"
                )
            return None
        if self.kind == "default" and head.kind in ("plain", "sigmoid", "logits"):
            return None
        axes = tuple(range(1, len(y.shape))) if head.axis is None else head.axis
        scores = y
        if head.kind == "distribution":  # With a negative factor, the largest class is the lowest.
            scores = ops.where(ops.all(y <= 0, axes, keepdims=True), -y, y)
        predicted = _flag_largest(scores, head.axis)
        if self.kind == "default" and head.kind == "unknown":
            return ops.logical_or(predicted, ops.logical_not(_on_simplex(y)))
        if self.kind == "default" and head.total is not None:
            # Only a probe showed a distribution. So check each real row, and sum it if it is not
            # one.
            sums = ops.sum(ops.abs(at_least_float32(y)), axes, keepdims=True)
            return ops.logical_or(
                predicted, ops.logical_or(sums < head.total[0], sums > head.total[1])
            )
        return predicted

    def scalar(self, y: Tensor, chosen: Tensor | None) -> Tensor:
        """Sum the `chosen` entries of `y` into one number for each row."""
        if self.function is not None:
            return sum_rows(_apply(self.function, y))
        return sum_rows(at_least_float32(_keep(y, chosen)))

    def select(self, y: Tensor, head: Head, indices: Tensor | None = None) -> Tensor:
        """The target with its remaining axes kept; all of `y` when there is none."""
        if self.kind == "default":
            return y
        if self.function is not None:
            return _apply(self.function, y)
        kept = _keep(y, self.choose(y, head, indices))
        if self.kind == "sum" or len(y.shape) == 1 or (self.kind != "index" and head.axis is None):
            return sum_rows(kept)
        return ops.sum(kept, axis=-1 if self.kind == "index" else head.axis)


def _on_simplex(y: Tensor) -> Tensor:
    """Whether every vector on the last axis is a probability distribution."""
    tolerance = 1e-5 if dtype_of(y) in ("float32", "float64") else 2e-2
    total = ops.sum(at_least_float32(y), axis=-1)
    return ops.logical_and(ops.all(ops.abs(total - 1) < tolerance), ops.all(y >= 0))


def class_of(y: Tensor, head: Head, chosen: Tensor | None) -> Tensor:
    """For each row, the one class that is `chosen`; -1 if there are several."""
    if chosen is None:
        return ops.zeros_like(sum_rows(at_least_float32(y))) - 1
    if is_float(chosen):
        share = ops.mean(as_matrix([ops.cast(chosen[..., 0] > 0, "float32")]), 1)
        return ops.where(ops.logical_or(share == 0, share == 1), share, -1.0)
    flags = ops.cast(chosen, "float32")
    if head.axis is None:
        flags = as_matrix([flags])
    elif len(y.shape) > 2:
        flags = ops.max(
            flags, tuple(a for a in range(1, len(y.shape)) if a != head.axis % len(y.shape))
        )
    return ops.where(ops.sum(flags, 1) == 1, ops.cast(ops.argmax(flags, 1), "float32"), -1.0)


def _keep(y: Tensor, chosen: Tensor | None) -> Tensor:
    if chosen is None:
        return y
    if is_float(chosen):
        return at_least_float32(y) * chosen[..., 0] + chosen[..., 1]
    return ops.where(chosen, y, ops.zeros_like(y))


def _flag_largest(y: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return ops.reshape(_flag_largest(as_matrix([y]), 1), ops.shape(y))
    positions = ops.cumsum(ops.ones_like(y, "int32"), axis=axis) - 1
    return positions == ops.expand_dims(ops.argmax(y, axis=axis), axis)


def _flag_indices(y: Tensor, indices: Tensor) -> Tensor | None:
    if len(y.shape) == 1:
        return None
    size = ops.shape(y)[-1]
    indices = ops.reshape(ops.mod(indices, size), (-1, *[1] * (len(y.shape) - 1)))
    return ops.broadcast_to(ops.arange(size, dtype="int32") == indices, ops.shape(y))


def _apply(function: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
    result = function(y)
    is_tensor = ops.is_tensor(result) and is_float(result) and len(result.shape) > 0
    if not is_tensor or len({y.shape[0], result.shape[0]} - {None}) > 1:
        raise ValueError(
            f"A function given as `target` must map the output, {describe(y)}, to a float "
            f"tensor with the same rows; do not reduce over axis 0. It gave {describe(result)}."
        )
    return result
