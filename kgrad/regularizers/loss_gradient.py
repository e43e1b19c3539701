"""Double backpropagation (Drucker and LeCun, 1992)."""

from typing import Any

import keras

from kgrad._backend import Tensor
from kgrad.regularizers._context import Context, loss_gradient_squares
from kgrad.regularizers.gradient_regularizer import GradientRegularizer


@keras.saving.register_keras_serializable(package="kgrad")
class LossGradient(GradientRegularizer):
    """The squared norm of the gradient of each example's own data loss.

    Use it to train a model whose loss changes little when its input is slightly disturbed.

    The loss is the compiled one, summed over the outputs with their `loss_weights`, or that of
    `output` alone.

    Args:
        factor: The penalty's weight.
        **kwargs: As for `GradientRegularizer`, except `target` and `logits`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: 3 * x)])
        >>> value = kgrad.LossGradient(1.0)(model, [[1.0, 1.0]], np.zeros((1, 2)), loss="mse")
        >>> ops.convert_to_numpy(value).item()
        162.0
    """

    def __init__(self, factor: float, **kwargs: Any) -> None:
        super().__init__(factor, **kwargs)
        if self.target is not None or self.logits:
            raise ValueError(
                "`LossGradient` differentiates the loss, so `target` and `logits` do not apply; "
                f"leave them out. Received: target={self.target!r}, logits={self.logits}"
            )

    def per_example(self, context: Context) -> Tensor:
        return loss_gradient_squares(context)
