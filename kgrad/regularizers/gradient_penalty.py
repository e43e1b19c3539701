"""The gradient penalty of WGAN-GP (Gulrajani and others, 2017), and R1 (Mescheder and others)."""

from typing import Any

import keras
from keras import ops

from kgrad._backend import Tensor
from kgrad._core.types import Config
from kgrad._settings.arguments import require_number
from kgrad.regularizers._context import Context, gradient_squares
from kgrad.regularizers.gradient_regularizer import GradientRegularizer


@keras.saving.register_keras_serializable(package="kgrad")
class GradientPenalty(GradientRegularizer):
    """`(|dy/dx| - target_norm)^2` per example.

    Use it to keep the slope of a GAN's critic near a given norm.

    Args:
        factor: The penalty's weight.
        target_norm: The norm to aim for. Zero gives R1, without its usual half.
        one_sided: Whether only norms above `target_norm` count.
        **kwargs: As for `GradientRegularizer`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: 3 * x)])
        >>> value = kgrad.GradientPenalty(1.0, target=0)(model, np.ones((4, 2)))
        >>> ops.convert_to_numpy(value).item()
        4.0
    """

    def __init__(
        self, factor: float, *, target_norm: float = 1.0, one_sided: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(factor, **kwargs)
        self.target_norm = require_number("target_norm", target_norm, minimum=0)
        self.one_sided = one_sided

    def per_example(self, context: Context) -> Tensor:
        squares = gradient_squares(context)
        if self.target_norm == 0:
            return squares
        # The square root has no derivative at zero; below the floor it is held constant.
        excess = ops.sqrt(ops.maximum(squares, 1e-24)) - self.target_norm
        return ops.square(ops.relu(excess) if self.one_sided else excess)

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "target_norm": self.target_norm,
            "one_sided": self.one_sided,
        }
