"""Learned step size quantization (Esser and others, 2020)."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from kgrad._backend import Tensor
from kgrad._core.protocols import Readable
from kgrad._core.tensors import at_least_float32
from kgrad._core.types import Config, Rule, Shape, Structure
from kgrad._rules.decorator import custom_gradient
from kgrad._settings.arguments import require_count

_SMALLEST_STEP = 1e-12


@keras.saving.register_keras_serializable(package="kgrad")
class LearnedStepQuantizer(keras.Layer, Readable):
    """`step * round(clip(x / step, -Q_N, Q_P))`, with a step that is learnt.

    Use it to train a network that will run in a few bits. `Q_N` and `Q_P` are the numbers of levels
    below and above zero.

    The step is 1 until the first training batch sets it to `2 * mean(|x|) / sqrt(Q_P)`. Its
    gradient is scaled by `1 / sqrt(N * Q_P)`, where N entries of one example share it.

    Called on a weight, as in `self.quantizer(self.kernel)`, no axis is taken for the batch. For a
    tensor computed from a weight, say so with `batched=False`.

    Args:
        bits: The width of the integers.
        signed: Whether they run from `-2**(bits - 1)`, or from 0 as suits a ReLU's output.
        axis: The axis with one step per channel; `None` for one step in all.

    Examples:
        >>> quantizer = kgrad.LearnedStepQuantizer(2, signed=False)
        >>> ops.convert_to_numpy(quantizer(np.array([[0.4, 0.6, 5.0]]))).tolist()
        [[0.0, 1.0, 3.0]]
    """

    def __init__(
        self, bits: int, *, signed: bool = True, axis: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        # One signed bit has no positive level; `StraightThrough("sign")` binarises.
        self.bits = require_count("bits", bits, minimum=2 if signed else 1)
        if self.bits > 24:
            raise ValueError(f"`bits` must be at most 24, as float32 holds. Received: bits={bits}")
        if isinstance(axis, bool) or not isinstance(axis, int | None):
            raise TypeError(f"`axis` must be an integer or `None`. Received: axis={axis!r}")
        self.signed, self.axis = signed, axis
        self._lowest = -(2 ** (self.bits - 1)) if signed else 0
        self._highest = self._lowest + 2**self.bits - 1
        self.supports_masking = True

    def __call__(self, inputs: Structure, *args: Any, **kwargs: Any) -> Structure:
        if isinstance(inputs, keras.Variable):
            inputs, kwargs = ops.convert_to_tensor(inputs) * 1, {"batched": False, **kwargs}
        return super().__call__(inputs, *args, **kwargs)

    def build(self, input_shape: Shape) -> None:
        shape: tuple[int, ...] = ()
        if self.axis is not None:
            if not -len(input_shape) <= self.axis < len(input_shape) or not input_shape[self.axis]:
                raise ValueError(
                    f"`axis` must be an axis of known size in the input, {tuple(input_shape)}. "
                    f"Received: axis={self.axis}"
                )
            shape = (input_shape[self.axis],)
            self.input_spec = keras.InputSpec(axes={self.axis: shape[0]})
        # The step is a sum, because on JAX a call cannot assign to a trainable weight.
        options = {"shape": shape, "initializer": "zeros", "autocast": False, "aggregation": "mean"}
        self.step_change = self.add_weight(name="step_change", **options)
        self.initial_step = self.add_weight(name="initial_step", trainable=False, **options)

    @property
    def step(self) -> Tensor:
        """The present step, always positive. Setting it also stands in for the first batch."""
        total = ops.add(self._initial_step_or(1.0), self.step_change)
        return ops.maximum(ops.abs(total), _SMALLEST_STEP)

    @step.setter
    def step(self, value: Structure) -> None:
        steps = np.asarray(value, self.variable_dtype)
        shape = tuple(self.initial_step.shape) if self.built else None
        if (
            shape is None
            or steps.shape not in ((), shape)
            or not np.all(np.isfinite(steps) & (steps > 0))
        ):
            raise ValueError(
                "`step` can be set once the layer is built, to a positive number or one for each "
                f"channel. Received: step={value!r}"
            )
        self.initial_step.assign(np.broadcast_to(steps, shape))
        self.step_change.assign(np.zeros(shape))

    def call(
        self,
        inputs: Tensor,
        training: bool = False,
        mask: Tensor | None = None,
        batched: bool = True,
    ) -> Tensor:
        values, rank = at_least_float32(inputs), len(inputs.shape)
        channel = None if self.axis is None else self.axis % rank
        if batched and channel == 0:
            raise ValueError(f"`axis` must not be the batch axis. Received: axis={self.axis}")
        shared = tuple(axis for axis in range(rank) if axis != channel)
        if training and self.trainable:
            self._initialize_once(values, shared, mask)
        step = ops.reshape(self.step, [-1 if axis == channel else 1 for axis in range(rank)])
        count = math.prod(ops.shape(values)[axis] for axis in shared if axis or not batched)
        step_scale = ops.rsqrt(ops.cast(count, values.dtype) * self._highest)
        quantized = _quantize(values, step, step_scale, self._lowest, self._highest, shared)
        return ops.cast(quantized, self.compute_dtype)

    def compute_output_shape(self, input_shape: Structure) -> Structure:
        return input_shape

    def get_config(self) -> Config:
        return {**super().get_config(), "bits": self.bits, "signed": self.signed, "axis": self.axis}

    def _initialize_once(self, values: Tensor, axes: tuple[int, ...], mask: Tensor | None) -> None:
        kept = ops.ones_like(values)
        if mask is not None:
            trailing = (1,) * (len(values.shape) - len(mask.shape))
            kept = kept * ops.reshape(ops.cast(mask, values.dtype), (*ops.shape(mask), *trailing))
        total, count = ops.abs(values) * kept, kept
        if axes:
            total, count = ops.sum(total, axes), ops.sum(count, axes)
        # A channel of zeros gives zero, and so waits for a later batch.
        proposed = 2 * ops.divide_no_nan(total, count) / math.sqrt(self._highest)
        self.initial_step.assign(self._initial_step_or(ops.stop_gradient(proposed)))

    def _initial_step_or(self, fallback: Any) -> Tensor:
        initial = ops.convert_to_tensor(self.initial_step)
        return ops.where(initial > 0, initial, fallback)


@custom_gradient
def _quantize(
    values: Tensor,
    step: Tensor,
    step_scale: Tensor,
    lowest: int,
    highest: int,
    axes: tuple[int, ...],
) -> tuple[Tensor, Rule]:
    scaled = values / step
    levels = ops.round(ops.clip(scaled, lowest, highest))

    def grad(upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        inside = ops.logical_and(scaled > lowest, scaled < highest)
        per_entry = upstream * ops.where(inside, levels - scaled, levels)
        step_grad = ops.sum(per_entry, axes, keepdims=True) if axes else per_entry
        return upstream * ops.cast(inside, upstream.dtype), step_grad * step_scale, None

    return levels * step, grad
