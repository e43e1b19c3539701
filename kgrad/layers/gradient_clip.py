"""The identity, with its gradient clipped."""

from typing import Any

import keras
from keras import ops

from kgrad._backend import Tensor
from kgrad._core.protocols import Readable
from kgrad._core.tensors import at_least_float32
from kgrad._core.types import Config, Rule, Structure
from kgrad._rules.decorator import custom_gradient
from kgrad._settings.arguments import require_number
from kgrad._settings.factor import FactorLayer


@keras.saving.register_keras_serializable(package="kgrad")
class GradientClip(FactorLayer, Readable):
    """Passes its input on, and clips its gradient.

    Put it where gradients explode, as between the steps of a recurrent cell.

    What is clipped is the gradient of the loss as `fit` computes it, so with a mean over the batch
    each example's share is already divided by the batch size.

    Args:
        value: Clip each entry to `[-value, value]`.
        norm: Shrink each example's gradient to at most this Euclidean norm.
        factor: Multiplies the limit. A callback can set it during training, with no retrace.

    Examples:
        >>> clip = kgrad.GradientClip(value=0.5)
        >>> ops.convert_to_numpy(kgrad.ops.gradient(clip, [[1.0, 1.0]], [[3.0, -0.25]])).tolist()
        [[0.5, -0.25]]
    """

    _minimum_factor = 0.0

    def __init__(
        self,
        *,
        value: float | None = None,
        norm: float | None = None,
        factor: float = 1.0,
        **kwargs: Any,
    ) -> None:
        if (value is None) == (norm is None):
            raise ValueError(
                "Pass exactly one of `value`, to clip each entry, and `norm`, to clip each "
                f"example. Received: value={value!r}, norm={norm!r}"
            )
        super().__init__(factor, **kwargs)
        self.value = None if value is None else require_number("value", value, positive=True)
        self.norm = None if norm is None else require_number("norm", norm, positive=True)
        self.supports_masking = True

    @custom_gradient(linear=False)
    def call(self, inputs: Tensor) -> tuple[Tensor, Rule]:
        def grad(upstream: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            upstream = at_least_float32(upstream)
            limit = ops.cast(self.factor, upstream.dtype) * (self.value or self.norm)
            if self.value is not None:
                return ops.minimum(ops.maximum(upstream, -limit), limit), {}
            return _clip_norm(upstream, limit), {}

        return inputs, grad

    def compute_output_shape(self, input_shape: Structure) -> Structure:
        return input_shape

    def get_config(self) -> Config:
        return {**super().get_config(), "value": self.value, "norm": self.norm}


def _clip_norm(rows: Tensor, limit: Tensor) -> Tensor:
    # Add an axis, so that a tensor of rank one also has one to reduce.
    rows = ops.expand_dims(rows, -1)
    axes = tuple(range(1, len(rows.shape)))
    # Measured in units of the largest entry: an exploding gradient's square would overflow.
    unit = ops.stop_gradient(ops.maximum(ops.max(ops.abs(rows), axes, keepdims=True), 1e-30))
    squares = ops.sum(ops.square(rows / unit), axes, keepdims=True)
    length = ops.sqrt(ops.maximum(squares, 0.5))  # At least 1 unless the row is zero.
    return ops.squeeze(ops.where(length * unit > limit, rows / unit * (limit / length), rows), -1)
