"""The identity, with its gradient multiplied by a factor."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from kgrad._backend import Tensor
from kgrad._models.factor import FactorLayer
from kgrad._models.tensors import is_float
from kgrad._rules.decorator import custom_gradient


@keras.saving.register_keras_serializable(package="kgrad")
class GradientScale(FactorLayer):
    """Passes its inputs on, and multiplies their gradient by `factor`.

    A callback can set `layer.factor = value` during training, with no retrace.

    Example:

    >>> ops.convert_to_numpy(kgrad.ops.gradient(kgrad.GradientScale(0.5), [[3.0]])).item()
    0.5
    """

    _sign = 1

    def __init__(self, factor: float, **kwargs: Any) -> None:
        super().__init__(factor, **kwargs)
        self.supports_masking = True

    def call(self, inputs: Any) -> Any:
        return tree.map_structure(lambda x: self._identity(x) if is_float(x) else x, inputs)

    @custom_gradient
    def _identity(self, inputs: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        def grad(upstream: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            return upstream * ops.cast(self._sign * self.factor, upstream.dtype), {}

        return inputs, grad

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape
