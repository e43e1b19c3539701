"""Adversarial training (Goodfellow and others, 2015; Madry and others, 2018)."""

import math
from typing import Any

import keras
from keras import ops

from kgrad._backend import Tensor
from kgrad._core.structures import float_positions, floats_of, replace_leaves
from kgrad._core.tensors import as_matrix, at_least_float32, split_axis
from kgrad._core.types import Config, Structure
from kgrad._settings.arguments import require_count, require_number
from kgrad._settings.factor import Setting
from kgrad.regularizers._context import Context, loss_slopes
from kgrad.regularizers.gradient_regularizer import GradientRegularizer, require_live_seed


@keras.saving.register_keras_serializable(package="kgrad")
class Adversarial(GradientRegularizer):
    """Each example's own data loss, at the worst point nearby that projected ascent finds.

    Use it to train a model that withstands small, deliberate changes of its input.

    The search and the loss run in inference mode, and change no state. The offset that was found
    is a constant to the weight gradient. For text, pass the embedding as `wrt`.

    Args:
        factor: The penalty's weight.
        epsilon: How far an example may move, over all of its float inputs together. A callback
            can set it during training, as it can `step_size`.
        steps: The number of steps of the search. One step in the "inf" norm is FGSM.
        step_size: Their length. By default `epsilon`, or `2.5 * epsilon / steps` if that is less.
            As an attribute, 0 stands for that default.
        norm: "inf" or 2.
        clip: `(low, high)`, the range that the moved inputs are kept in. An input that is already
            outside it moves no further out.
        random_start: Whether the search starts at a random point within `epsilon`.
        seed: For that point.
        **kwargs: As for `GradientRegularizer`, except `target` and `logits`.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: 2 * x)])
        >>> penalty = kgrad.Adversarial(1.0, epsilon=0.5)
        >>> value = penalty(model, [[1.0]], np.zeros((1, 1)), loss="mse")
        >>> ops.convert_to_numpy(value).item()
        9.0
    """

    epsilon, step_size = Setting(), Setting()

    def __init__(
        self,
        factor: float,
        *,
        epsilon: float,
        steps: int = 1,
        step_size: float | None = None,
        norm: str | int = "inf",
        clip: tuple[float, float] | None = None,
        random_start: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(factor, **kwargs)
        if self.target is not None or self.logits:
            raise ValueError(
                "`Adversarial` raises the loss, so `target` and `logits` do not apply; leave them "
                f"out. Received: target={self.target!r}, logits={self.logits}"
            )
        if norm not in ("inf", math.inf, 2):
            raise ValueError(f"`norm` must be 'inf' or 2. Received: norm={norm!r}")
        self.epsilon = epsilon
        self.steps, self.norm = require_count("steps", steps), 2 if norm == 2 else "inf"
        if step_size is not None:
            step_size = require_number("step_size", step_size, positive=True)
        self.step_size, self.clip = step_size or 0, _require_range(clip)
        self.random_start, self.seed = bool(random_start), seed
        if self.random_start:
            self.seed_generator = keras.random.SeedGenerator(seed)

    def per_example(self, context: Context) -> Tensor:
        clean, positions = floats_of(context.inputs), float_positions(context.inputs)
        slopes = loss_slopes(context, context.inputs)
        # An input without a derivative may hold ids, which must stay as they are.
        moving = [at for at, slope in enumerate(slopes) if slope is not None]
        like = [clean[at] for at in moving]
        start = ops.stop_gradient(as_matrix(like))

        def moved(offset: Tensor) -> Structure:
            leaves = [at_least_float32(x) + d for x, d in zip(like, split_axis(offset, 1, like))]
            return replace_leaves(context.inputs, [positions[at] for at in moving], leaves)

        offset = ops.zeros_like(start)
        if self.random_start:
            offset = self._projected(self._random_offset(start), start)
        given, epsilon = (ops.cast(each, start.dtype) for each in (self.step_size, self.epsilon))
        length = ops.where(given > 0, given, epsilon * min(1, 2.5 / self.steps))
        for step in range(self.steps):
            if step or self.random_start:
                slopes = loss_slopes(context, moved(offset))
            direction = self._steepest(as_matrix([slopes[at] for at in moving]))
            offset = self._projected(offset + length * direction, start)
        return context.loss(moved(offset))

    def get_config(self) -> Config:
        names = ("steps", "norm", "clip", "random_start", "seed")
        return {
            **super().get_config(),
            "epsilon": Adversarial.epsilon.number(self),
            "step_size": Adversarial.step_size.number(self) or None,
            **{name: getattr(self, name) for name in names},
        }

    def _steepest(self, slope: Tensor) -> Tensor:
        """The direction of length 1 in which each row rises most."""
        if self.norm == "inf":
            return ops.sign(slope)
        # The slope of a confident example is so small that its square would be zero.
        slope = ops.divide_no_nan(slope, ops.max(ops.abs(slope), axis=1, keepdims=True))
        return ops.divide_no_nan(slope, _lengths(slope))

    def _projected(self, offset: Tensor, start: Tensor) -> Tensor:
        epsilon = ops.cast(self.epsilon, start.dtype)
        if self.norm == "inf":
            offset = ops.clip(offset, -epsilon, epsilon)
        else:
            offset *= ops.minimum(ops.divide_no_nan(epsilon, _lengths(offset)), 1)
        if self.clip is None:
            return offset
        low, high = self.clip
        return ops.clip(offset, ops.minimum(low - start, 0), ops.maximum(high - start, 0))

    def _random_offset(self, start: Tensor) -> Tensor:
        """Uniform in the cube or the ball."""
        require_live_seed(self.seed_generator.state, f"'{self.name}'")
        (rows, size), noise = ops.shape(start), {"dtype": start.dtype, "seed": self.seed_generator}
        epsilon = ops.cast(self.epsilon, start.dtype)
        if self.norm == "inf":
            return epsilon * keras.random.uniform((rows, size), -1, 1, **noise)
        radius = keras.random.uniform((rows, 1), **noise) ** (1 / ops.cast(size, start.dtype))
        return epsilon * radius * self._steepest(keras.random.normal((rows, size), **noise))


def _lengths(rows: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(ops.square(rows), axis=1, keepdims=True))


def _require_range(clip: Any) -> tuple[float, float] | None:
    if clip is None:
        return None
    is_pair = isinstance(clip, list | tuple) and len(clip) == 2
    low, high = (require_number("clip", end) for end in clip) if is_pair else (0, 0)
    if low >= high:
        raise ValueError(f"`clip` must be `(low, high)`, with low < high. Received: clip={clip!r}")
    return low, high
