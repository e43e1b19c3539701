"""The identity, with its gradient multiplied by a factor."""

from typing import Any

import keras
from keras import ops, tree

from kgrad._backend import Tensor
from kgrad._core.protocols import Readable
from kgrad._core.tensors import is_float
from kgrad._core.types import Rule, Structure
from kgrad._rules.decorator import custom_gradient
from kgrad._settings.factor import FactorLayer


@keras.saving.register_keras_serializable(package="kgrad")
class GradientScale(FactorLayer, Readable):
    """Passes its inputs on, and multiplies their gradient by `factor`.

    Put it before a head, to weaken or strengthen that head's pull on the layers below.

    Args:
        factor: A callback can set `layer.factor = value` during training, with no retrace.

    Examples:
        >>> ops.convert_to_numpy(kgrad.ops.gradient(kgrad.GradientScale(0.5), [[3.0]])).item()
        0.5
    """

    _sign = 1

    def __init__(self, factor: float, **kwargs: Any) -> None:
        super().__init__(factor, **kwargs)
        self.supports_masking = True

    def call(self, inputs: Structure) -> Structure:
        return tree.map_structure(lambda x: self._identity(x) if is_float(x) else x, inputs)

    @custom_gradient
    def _identity(self, inputs: Tensor) -> tuple[Tensor, Rule]:
        def grad(upstream: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            return upstream * ops.cast(self._sign * self.factor, upstream.dtype), {}

        return inputs, grad

    def compute_output_shape(self, input_shape: Structure) -> Structure:
        return input_shape
