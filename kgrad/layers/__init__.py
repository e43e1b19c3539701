"""Layers with their own gradients, and the layer that returns a model's derivatives."""

from kgrad.layers.derivatives import Derivatives
from kgrad.layers.fixed_point import FixedPoint
from kgrad.layers.gradient_clip import GradientClip
from kgrad.layers.gradient_reversal import GradientReversal
from kgrad.layers.gradient_scale import GradientScale
from kgrad.layers.learned_step_quantizer import LearnedStepQuantizer
from kgrad.layers.linear import Linear
from kgrad.layers.overridden import Overridden
from kgrad.layers.straight_through import StraightThrough

__all__ = [
    "Derivatives",
    "FixedPoint",
    "GradientClip",
    "GradientReversal",
    "GradientScale",
    "LearnedStepQuantizer",
    "Linear",
    "Overridden",
    "StraightThrough",
]
