"""The ready-made methods on a trained model of masked text, with attention and a recurrence."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.autodiff import native_weight_gradients, plain_attention, sgd_step
from tests.helpers.data import normal
from tests.helpers.noise import mask_not_passed_on

pytestmark = [pytest.mark.slow, mask_not_passed_on]
IDS = np.array([[1, 2, 0, 0], [3, 4, 5, 1], [2, 2, 5, 0]], "int32")
TARGETS = [normal(3, 2), normal(3, 1, seed=1)]


@pytest.fixture
def net():
    ids = keras.Input((4,), dtype="int32")
    words = layers.Embedding(6, 3, "he_normal", mask_zero=True, name="embed")(ids)
    words = layers.LayerNormalization()(
        layers.Add()([words, layers.MultiHeadAttention(1, 2)(words, words)])
    )
    text = layers.GRU(3)(words)
    model = keras.Model(ids, [layers.Dense(2)(text), layers.Dense(1)(text)])
    model.compile(keras.optimizers.Adam(0.05), ["mse", "mse"])
    model.fit(IDS, TARGETS, epochs=3, verbose=0)
    return model


def task_gradients(net, task):
    def loss():
        return ops.mean(ops.square(ops.subtract(net(IDS)[task], TARGETS[task])))

    with plain_attention():
        return native_weight_gradients(net, loss)


def test_sharpness_aware_and_multi_task(net):
    start = net.get_weights()
    first, second = (task_gradients(net, task) for task in (0, 1))
    weighted = kgrad.MultiTask(net, method=lambda gram: ops.array([2.0, -1.0]))
    found = sgd_step(weighted, IDS, TARGETS, loss=["mse", "mse"])[0]
    shared = [2 * a - b for a, b in zip(first[:-4], second)]
    close(found, [*shared, *first[-4:-2], *second[-2:]], atol=1e-4)

    total = list(map(np.add, first, second))
    norm = np.sqrt(sum(np.square(each).sum() for each in total))
    net.set_weights([w + 0.05 * g / norm for w, g in zip(start, total)])
    expected = list(map(np.add, *(task_gradients(net, task) for task in (0, 1))))
    net.set_weights(start)
    found = sgd_step(kgrad.SharpnessAware(net), IDS, TARGETS, loss=["mse", "mse"])[0]
    close(found, expected, atol=1e-4)
