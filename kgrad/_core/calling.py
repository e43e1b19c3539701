"""Calling a model in a mode."""

import inspect

import keras

from kgrad._core.types import Structure


def trains_in_fit(model: keras.Layer) -> bool:
    """Whether `fit` runs `model` in training mode: only if its `call` takes that argument."""
    return "training" in inspect.signature(model.call).parameters


def call_model(model: keras.Layer, x: Structure, training: bool | None) -> Structure:
    """Call `model`, naming the mode even if its `call` does not, so that sublayers inherit it."""
    return model(x) if training is None else model(x, training=training)
