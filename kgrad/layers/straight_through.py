"""A hard function forward, a smooth one's derivative backward (Bengio and others, 2013)."""

from collections.abc import Callable
from typing import Any, Self

import keras
from keras import ops

from kgrad._backend import Tensor
from kgrad._core.protocols import Readable
from kgrad._core.tensors import shapes_agree
from kgrad._core.types import Config, Rule, Structure
from kgrad._rules.decorator import custom_gradient
from kgrad._settings.configs import deserialize_settings, serialize_setting

Function = Callable[[Tensor], Tensor]

_FUNCTIONS: dict[str, Function] = {
    "round": ops.round,
    "floor": ops.floor,
    "sign": lambda x: ops.cast(x >= 0, x.dtype) * 2 - 1,
    "heaviside": lambda x: x > 0,
    "one_hot": lambda x: ops.arange(ops.shape(x)[-1]) == ops.argmax(x, axis=-1)[..., None],
}
_SURROGATES: dict[str, Function] = {
    "identity": lambda x: x,
    # Written out, because the back ends' `clip` disagree on the slope at exactly 1.
    "hard_tanh": lambda x: ops.where(ops.abs(x) <= 1, x, ops.stop_gradient(ops.sign(x))),
    "sigmoid": ops.sigmoid,
    "fast_sigmoid": lambda x: x / (1 + ops.abs(x)),
}


@keras.saving.register_keras_serializable(package="kgrad")
class StraightThrough(keras.Layer, Readable):
    """Returns exactly `function(x)`, with the gradient of `surrogate(x)`.

    Use it to train through a hard decision, whose own slope is zero.

    Args:
        function: "round", "floor", "sign" (-1 or 1, and 1 at zero), "heaviside" (1 above zero),
            "one_hot" (of the largest entry on the last axis), or a function that keeps the shape.
        surrogate: `None` for the identity, "hard_tanh", "sigmoid", "fast_sigmoid"
            (`x / (1 + |x|)`), or a function. It is the smooth stand-in, not its derivative.

    Examples:
        >>> y, dx = kgrad.ops.value_and_gradient(kgrad.StraightThrough("round"), [[1.7]])
        >>> ops.convert_to_numpy(y).item(), ops.convert_to_numpy(dx).item()
        (2.0, 1.0)
    """

    def __init__(
        self, function: str | Function, *, surrogate: str | Function | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.function, self.surrogate = function, surrogate
        self._resolved()
        self.supports_masking = True

    def call(self, inputs: Tensor) -> Tensor:
        inputs = ops.cast(inputs, self.compute_dtype)
        function, surrogate = self._resolved()
        hard, soft = function(ops.stop_gradient(inputs)), surrogate(inputs)
        for name, result in (("function", hard), ("surrogate", soft)):
            if not shapes_agree(tuple(result.shape), tuple(inputs.shape)):
                raise ValueError(
                    f"`{name}` of layer '{self.name}' must keep the shape of its input, "
                    f"{tuple(inputs.shape)}. Received shape: {tuple(result.shape)}"
                )
        return _substitute(ops.cast(hard, inputs.dtype), ops.cast(soft, inputs.dtype))

    def compute_output_shape(self, input_shape: Structure) -> Structure:
        return input_shape

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "function": serialize_setting(self.function),
            "surrogate": serialize_setting(self.surrogate),
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**deserialize_settings(config, "function", "surrogate"))

    def _keeps_rows(self) -> bool:
        return not callable(self.function) and not callable(self.surrogate)

    def _resolved(self) -> tuple[Function, Function]:
        surrogate = "identity" if self.surrogate is None else self.surrogate
        return _get("function", self.function, _FUNCTIONS), _get(
            "surrogate", surrogate, _SURROGATES
        )


@custom_gradient
def _substitute(hard: Tensor, soft: Tensor) -> tuple[Tensor, Rule]:
    return hard, lambda upstream: (None, upstream)


def _get(name: str, value: Structure, known: dict[str, Function]) -> Function:
    if callable(value):
        return value
    if not isinstance(value, str) or value not in known:
        raise ValueError(
            f"`{name}` must be a function or one of {list(known)}. Received: {name}={value!r}"
        )
    return known[value]
