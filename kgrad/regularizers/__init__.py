"""Penalties on a model's input gradients, and the model that trains with them."""

from kgrad.regularizers.adversarial import Adversarial
from kgrad.regularizers.cross_lipschitz import CrossLipschitz
from kgrad.regularizers.gradient_penalty import GradientPenalty
from kgrad.regularizers.gradient_regularizer import GradientRegularizer
from kgrad.regularizers.jacobian_norm import JacobianNorm
from kgrad.regularizers.loss_gradient import LossGradient
from kgrad.regularizers.monotonic import Monotonic
from kgrad.regularizers.regularized import Regularized

__all__ = [
    "Adversarial",
    "CrossLipschitz",
    "GradientPenalty",
    "GradientRegularizer",
    "JacobianNorm",
    "LossGradient",
    "Monotonic",
    "Regularized",
]
