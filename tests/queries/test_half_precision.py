"""Under `mixed_float16`, nothing underflows or sums badly over many pixels."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.models import Applied

HALF = {"dtype": "mixed_float16", "use_bias": False}
PIXELS = np.random.default_rng(0).random((4, 256, 256, 1), "float32")
ROUNDING = {"rtol": 1e-2, "atol": 0}


def faint(*stack):
    """A model whose last step makes every gradient too small for float16."""
    scale = Applied(lambda y: y * 1e-8, dtype="float32")
    return keras.Sequential([keras.Input((1,)), *stack, scale])


@pytest.mark.parametrize("kind", ["hessian", "gauss_newton"])
def test_curvature_of_a_segmentation_model(kind):
    dense = layers.Dense(1, kernel_initializer="zeros", **HALF)
    head = layers.Activation("sigmoid", dtype="float32")
    model = keras.Sequential([keras.Input((256, 256, 1)), dense, head])
    # This weight makes each pixel's upstream as small as it is among 400 such images.
    loss = lambda y, p: keras.losses.binary_crossentropy(y, p) / 100  # noqa: E731
    operator = kgrad.curvature(model, PIXELS, PIXELS.round(), loss=loss, kind=kind)
    close(operator @ np.ones(1), [np.mean(PIXELS**2) / 400], **ROUNDING)


def test_example_gradients_of_a_convolution():
    convolution = layers.Conv2D(2, 1, kernel_initializer="ones", **HALF)
    pooling = layers.GlobalAveragePooling2D(dtype="float32")
    model = keras.Sequential([keras.Input((256, 256, 1)), convolution, pooling])
    (found,) = kgrad.weight_gradients(model, PIXELS, target=0).values()
    close(found[..., 0].ravel(), PIXELS.mean((1, 2, 3)), **ROUNDING)


def test_a_second_derivative_that_is_too_small_for_float16():
    model, y = faint(layers.Dense(1, "tanh", kernel_initializer="ones", **HALF)), np.tanh(0.5)
    close(kgrad.hessian(model, [[0.5]]).item(), -2e-8 * y * (1 - y * y), **ROUNDING)


def test_a_penalty_on_a_gradient_that_is_too_small_for_float16():
    model = faint(layers.Dense(1, kernel_initializer="ones", **HALF))
    close(ops.mean(kgrad.JacobianNorm(2e16)(model, np.ones((2, 1), "f"))), 1.0, **ROUNDING)
