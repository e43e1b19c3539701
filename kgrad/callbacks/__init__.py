"""Callbacks that read gradients during `fit`."""

from kgrad.callbacks.gradient_monitor import GradientMonitor
from kgrad.callbacks.input_gradient import InputGradient

__all__ = ["GradientMonitor", "InputGradient"]
