"""The gradient reversal of domain-adversarial training (Ganin and Lempitsky, 2015)."""

from typing import Any

import keras

from kgrad.layers.gradient_scale import GradientScale


@keras.saving.register_keras_serializable(package="kgrad")
class GradientReversal(GradientScale):
    """Passes its inputs on, and multiplies their gradient by `-factor`.

    Put it before a head, to make the layers below hide what that head looks for.

    Args:
        factor: A callback can set `layer.factor = value` during training, with no retrace.

    Examples:
        >>> ops.convert_to_numpy(kgrad.ops.gradient(kgrad.GradientReversal(), [[3.0]])).item()
        -1.0
    """

    _sign = -1

    def __init__(self, factor: float = 1.0, **kwargs: Any) -> None:
        super().__init__(factor, **kwargs)
