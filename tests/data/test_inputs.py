"""Integer and float64 inputs."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.data import normal
from tests.helpers.models import Subclassed
from tests.helpers.noise import float64_truncated
from tests.helpers.runtime import BACKEND


def test_an_integer_number_has_one_documented_answer_at_each_entry():
    model = Subclassed(layers.Identity(), lambda x: 2 * x[0] + 6 * ops.cast(x[1], "float32"))
    x, two = [normal(2, 1), np.array([[1], [2]])], np.full((2, 1), 2)
    close(kgrad.gradient(model, x), [two, 3 * two])
    close(kgrad.ops.gradient(model, x), [two, None])
    for ask, expected in (
        (lambda: kgrad.Derivatives(model)(x)["gradient"], [two]),
        (lambda: kgrad.GradientPenalty(1.0, target_norm=0)(model, x), 4),
        (lambda: kgrad.check_gradients(model, x).passed, True),
    ):
        with pytest.warns(UserWarning, match=r"leaves out the integer input.*\[1\]"):
            close(ask(), expected)


@pytest.mark.filterwarnings("error::UserWarning")
def test_ids_are_left_out_without_a_warning():
    embed = layers.Embedding(3, 1)
    embed.build()
    model = Subclassed(layers.Identity(), lambda x: 2 * x[0] + embed(x[1][:, 0]))
    close(
        kgrad.Derivatives(model)([normal(2, 1), np.array([[1], [2]])])["gradient"],
        [np.full((2, 1), 2)],
    )


@float64_truncated
def test_a_float64_input_keeps_its_digits_or_says_that_it_does_not():
    inputs, x = keras.Input((1,), dtype="float64"), 1.7e9 + np.arange(3.0)[:, None]
    model = keras.Model(inputs, ops.sin(inputs - 1.7e9))
    if BACKEND == "tensorflow":
        close(kgrad.gradient(model, x), np.cos(x - 1.7e9))
        close(kgrad.ops.gradient(model, x), np.cos(x - 1.7e9))
    else:
        with pytest.warns(UserWarning, match="too coarse"):
            close(kgrad.gradient(model, x) ** 2, 1 - to_numpy(model(x)) ** 2)
