"""Masks, step weights and loss weights count as they do in Keras."""

import keras
import numpy as np
import pytest
from keras import layers

import kgrad
from tests.helpers.assertions import close
from tests.helpers.autodiff import sgd_step
from tests.helpers.models import Applied
from tests.helpers.runtime import MODES


def steps_model(masked=False):
    front = [layers.Masking(-1.0)] * masked
    square = Applied(lambda x: (x + 1) * (x - 1) + 1)
    square.supports_masking = True
    return keras.Sequential(
        [keras.Input((None, 1)), *front, layers.Dense(1, None, False, "ones"), square]
    )


def one_step(net, penalty, x, weights, **options):
    """The penalty, and the gradient of the one weight."""
    model = kgrad.Regularized(net, penalty)
    x = np.array(x, "float32").reshape(1, -1, 1)
    fit = {"sample_weight": weights and np.array([weights], "float32")}
    (gradient,), logs = sgd_step(model, x, np.zeros_like(x), fit=fit, **options)
    return logs[penalty.name], gradient.item()


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("last", [0, 100])
def test_a_step_without_weight_takes_no_part(last, mode):
    # y = (w x)^2, so the penalty is 4 w^4 (2 * 1 + 4), and the loss w^4 (2 * 1 + 16) / 3.
    penalty = kgrad.GradientPenalty(1.0, target_norm=0)
    close(
        one_step(steps_model(), penalty, [1, 2, last], [2, 1, 0], **MODES[mode]), (24, 4 * (24 + 6))
    )


@pytest.mark.parametrize("last", [0, 100])
def test_nor_does_it_in_the_loss_gradient(last):
    value, _ = one_step(steps_model(), kgrad.LossGradient(1.0), [1, 2, last], [1, 1, 0])
    close(value, (4 / 3) ** 2 + (32 / 3) ** 2)


@pytest.mark.parametrize("last", [3, 100])
def test_a_masked_step_takes_no_part(last):
    class MaskLast(keras.Layer):
        def call(self, x):
            return x * 1

        def compute_mask(self, x, previous_mask):
            return x[..., 0] < 2.5

    net = keras.Sequential([keras.Input((None, 1)), MaskLast(), *steps_model().layers])
    close(one_step(net, kgrad.GradientPenalty(1.0, target_norm=0), [1, 2, last], None)[0], 20)


def test_the_loss_gradient_is_of_the_loss_that_is_reported():
    x = keras.Input((1,))
    net = keras.Model(x, [layers.Rescaling(1, name="z")(x), layers.Rescaling(3, name="a")(x)])
    model = kgrad.Regularized(net, kgrad.LossGradient(1.0))
    model.compile("sgd", ["mse", "mse"], loss_weights={"z": 0.5, "a": 2.0})
    logs = model.evaluate(np.ones((1, 1)), [np.zeros((1, 1))] * 2, verbose=0, return_dict=True)
    # At x = 1 the data loss is c x^2, whose gradient is twice itself.
    close(logs["loss_gradient"], (2 * (logs["loss"] - logs["loss_gradient"])) ** 2)


def test_each_output_has_its_own_sample_weights():
    x = keras.Input((1,))
    net = keras.Model(x, {"z": x * 1, "a": 3 * x})
    ones, weights = np.ones((2, 1)), {"z": np.array([1.0, 1]), "a": np.array([0.0, 0])}
    value = kgrad.LossGradient(1.0)(
        net, ones, {"z": 0 * ones, "a": 0 * ones}, loss="mse", sample_weight=weights
    )
    close(value, 4)
