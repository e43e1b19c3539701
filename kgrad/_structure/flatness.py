"""Explain second derivatives that are zero because a network is piecewise linear."""

import warnings
from typing import Any

import keras
from keras import activations, layers

from kgrad._structure.layer_tree import all_layers, is_plain_dense, unwrap

_KINKS = (activations.relu, activations.relu6, activations.leaky_relu, activations.hard_tanh)
_KINKED_LAYERS = (layers.ReLU, layers.LeakyReLU, layers.PReLU)
_STRAIGHT_LAYERS = (
    *(layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.Activation),
    *(layers.MaxPooling1D, layers.MaxPooling2D, layers.AveragePooling1D, layers.AveragePooling2D),
    *(layers.Flatten, layers.Reshape, layers.Dropout, layers.Add, layers.Concatenate),
    *(layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D, *_KINKED_LAYERS),
)


def warn_if_kinked(model: keras.Layer) -> None:
    """Explain second derivatives that came out as zero, if piecewise linear layers are why."""
    for layer in all_layers(model):
        if isinstance(layer, _KINKED_LAYERS) or getattr(layer, "activation", None) in _KINKS:
            warnings.warn(
                f"The second derivatives of '{model.name}' are zero: with ReLU-like activations "
                f"(layer '{layer.name}') it is piecewise linear, and its curvature sits in kinks. "
                "Use a smooth activation such as tanh, softplus or gelu.",
                stacklevel=3,
            )
            return


def warn_if_piecewise_linear(function: Any) -> None:
    """The same warning from the layers alone, where there are no values to look at."""
    model = unwrap(function)
    if isinstance(model, keras.Model) and all(map(_is_straight, all_layers(model))):
        warn_if_kinked(model)


def _is_straight(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.Function):
        return all(isinstance(operation, keras.Layer) for operation in layer.operations)
    known = type(layer) in (keras.Sequential, *_STRAIGHT_LAYERS) or is_plain_dense(layer)
    return known and getattr(layer, "activation", None) in (None, activations.linear, *_KINKS)
