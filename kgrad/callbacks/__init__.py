"""Callbacks that read gradients during `fit`."""

from kgrad.callbacks.gradient_monitor import GradientMonitor
from kgrad.callbacks.input_gradient import InputGradient
from kgrad.callbacks.self_influence import SelfInfluence

__all__ = ["GradientMonitor", "InputGradient", "SelfInfluence"]
