"""`SelfInfluence` against closed forms, on a model whose weights do not move."""

import keras
import numpy as np
import pytest
from keras import layers

import kgrad
from tests.helpers.assertions import close

X = np.float32([[1], [2], [3], [30]])


class Still(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        pass

    def _parallel_update_step(self, gradients, variables, learning_rate):
        pass


class Falling(keras.optimizers.schedules.LearningRateSchedule):
    """It has no `get_config`, and is zero once training has ended."""

    def __call__(self, step):
        return 1 - keras.ops.cast(step, "float32") / 8


def scores(loss, y, rate=1.0, activation=None, units=1, more=(), **keywords):
    kernel = keras.initializers.Constant(np.eye(1, units))
    model = keras.Sequential([keras.Input((1,)), layers.Dense(units, activation, False, kernel)])
    model.compile(Still(rate), loss, **keywords)
    influence = kgrad.SelfInfluence(X, y, every=2)
    model.fit(X, y, batch_size=1, epochs=2, callbacks=[*more, influence], verbose=0)
    return influence.scores


@pytest.mark.parametrize("steps", [1, 2])
def test_a_schedule_counts_with_its_mean(steps):
    found = scores("mse", 0 * X, Falling(), steps_per_execution=steps)
    close(found, (1 - 3.5 / 8) * 4 * X[:, 0] ** 4)


def test_a_rate_that_a_callback_sets_counts_with_its_mean():
    setting = keras.callbacks.LearningRateScheduler(lambda epoch: 1.0 + 2 * epoch)
    close(scores("mse", 0 * X, more=[setting]), 2 * 4 * X[:, 0] ** 4)


@pytest.mark.parametrize(
    ("activation", "units", "loss", "label"),
    [("sigmoid", 1, "bce", 0), ("softmax", 2, "sparse_categorical_crossentropy", 1)],
)
def test_a_confidently_wrong_example_is_not_lost_to_clipping(activation, units, loss, label):
    found = scores(loss, np.full(4, label), activation=activation, units=units)
    close(found, units * (X[:, 0] / (1 + np.exp(-X[:, 0]))) ** 2)
