"""The meaning of `target`: which part of an output is differentiated."""

from typing import Any

import numpy as np
from keras import ops

from kgrad._backend import Tensor, native
from kgrad._models.heads import Head
from kgrad._models.tensors import at_least_float32, describe, dtype_of, is_float, sum_rows


class Target:
    def __init__(self, target: Any, *, allow_per_row: bool = False) -> None:
        #: `None`, "sum", "predicted", a function, an index, or an array with an index per row.
        self.value = _parse(target, allow_per_row)
        #: Whether an output of unknown origin sums to one; `None` leaves it to each batch.
        self.sums_to_one: bool | None = None

    @property
    def is_index(self) -> bool:
        return isinstance(self.value, int | np.ndarray)

    def is_named(self, *names: str | None) -> bool:
        return not self.is_index and self.value in names

    def check_range(self, shape: tuple[Any, ...]) -> None:
        size = shape[-1] if len(shape) > 1 else 1
        if self.is_index and size is not None and np.size(self.value):
            low, high = np.min(self.value), np.max(self.value)
            if low < -size or high >= size:
                raise ValueError(
                    f"`target` must index the last axis of the output, which has {size} entries: "
                    f"pass 0 to {size - 1}. Received: target={high if high >= size else low}"
                )

    def choose(self, y: Tensor, head: Head, indices: Tensor | None = None) -> Tensor | None:
        """Flag the entries of `y` that are summed into one number per row; `None` for all."""
        if self.is_index:
            if indices is None:
                self.check_range(tuple(y.shape))
                indices = ops.convert_to_tensor(self.value, "int32")
            return _flag_indices(y, indices)
        if callable(self.value) or len(y.shape) == 1 or y.shape[head.axis] == 1:
            return None
        constant_sum = self.sums_to_one if head.kind == "unknown" else head.kind == "softmax"
        if self.value == "sum":
            if constant_sum:
                raise ValueError(
                    "The outputs of a softmax always sum to 1, so that sum has no gradient. Pass "
                    "a class index or 'predicted', or `logits=True`. Received: target='sum'"
                )
            return None
        if self.value is None and constant_sum is False and head.kind != "scores":
            return None
        positions = ops.cumsum(ops.ones_like(y, "int32"), axis=head.axis) - 1
        predicted = positions == ops.expand_dims(ops.argmax(y, axis=head.axis), head.axis)
        if self.value is None and constant_sum is None:
            return ops.logical_or(predicted, ops.logical_not(on_simplex(y)))
        return predicted

    def scalar(self, y: Tensor, chosen: Tensor | None) -> Tensor:
        """One number per row."""
        if callable(self.value):
            return sum_rows(self._apply(y))
        return sum_rows(at_least_float32(_keep(y, chosen)))

    def select(self, y: Tensor, head: Head, indices: Tensor | None = None) -> Tensor:
        """The target with its remaining axes kept; all of `y` when there is none."""
        if self.value is None:
            return y
        if callable(self.value):
            return self._apply(y)
        kept = _keep(y, self.choose(y, head, indices))
        if self.is_named("sum") or len(y.shape) == 1:
            return sum_rows(kept)
        return ops.sum(kept, axis=-1 if self.is_index else head.axis)

    def _apply(self, y: Tensor) -> Tensor:
        result = self.value(y)
        is_tensor = ops.is_tensor(result) and is_float(result) and len(result.shape) > 0
        if not is_tensor or len({y.shape[0], result.shape[0]} - {None}) > 1:
            raise ValueError(
                f"A function given as `target` must map the output, {describe(y)}, to a float "
                f"tensor with the same rows; do not reduce over axis 0. It gave {describe(result)}."
            )
        return result


def on_simplex(y: Tensor) -> Tensor:
    """Whether every vector on the last axis is a probability distribution."""
    tolerance = 1e-5 if dtype_of(y) in ("float32", "float64") else 2e-2
    total = ops.sum(at_least_float32(y), axis=-1)
    return ops.logical_and(ops.all(ops.abs(total - 1) < tolerance), ops.all(y >= 0))


def _keep(y: Tensor, chosen: Tensor | None) -> Tensor:
    return y if chosen is None else ops.where(chosen, y, ops.zeros_like(y))


def _flag_indices(y: Tensor, indices: Tensor) -> Tensor | None:
    if len(y.shape) == 1:
        return None
    size = ops.shape(y)[-1]
    indices = ops.reshape(ops.mod(indices, size), (-1, *[1] * (len(y.shape) - 1)))
    return ops.broadcast_to(ops.arange(size, dtype="int32") == indices, ops.shape(y))


def _parse(target: Any, allow_per_row: bool) -> Any:
    if target is None or callable(target):
        return target
    if isinstance(target, str):
        if target in ("sum", "predicted"):
            return target
    else:
        indices = native.to_numpy(target) if ops.is_tensor(target) else np.asarray(target)
        if indices.dtype.kind in "iu" and indices.ndim == 0:
            return int(indices)
        if indices.dtype.kind in "iu" and allow_per_row and indices.shape[1:] in ((), (1,)):
            return indices.reshape(-1)
    per_row = "one integer per row, " if allow_per_row else ""
    shown = describe(target) if hasattr(target, "shape") else repr(target)[:100]
    raise ValueError(
        f"`target` must be an integer index, {per_row}'predicted', 'sum' or a function of the "
        f"output. Received: target={shown}"
    )
