"""The gradient of each example's own data loss."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.data import dataset, normal
from tests.helpers.models import mlp, mlp_derivatives

X, LABELS = normal(5, 3), np.array([0, 3, 1, 2, 2])


@pytest.mark.parametrize("head", [None, "softmax"])
def test_cross_entropy_in_closed_form(head):
    model, weights = mlp(3, 4, head=head), np.arange(5.0)
    model.layers[0].kernel_regularizer = keras.regularizers.L2(9.0)
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=head is None))
    p = to_numpy(model(X) if head else ops.softmax(model(X)))
    expected = np.einsum("nk,nki->ni", p - np.eye(4)[LABELS], mlp_derivatives(model, X)[0])
    close(kgrad.loss_gradient(model, X, LABELS, batch_size=2), expected)
    close(
        kgrad.loss_gradient(model, dataset(X, LABELS, weights), None), weights[:, None] * expected
    )
    shuffled = pd.Series(LABELS)[::-1]
    close(
        kgrad.loss_gradient(model, pd.DataFrame(X), shuffled, sample_weight=weights),
        weights[:, None] * expected,
    )
    close(
        kgrad.loss_gradient(model, X, LABELS, wrt="hidden"),
        (p - np.eye(4)[LABELS]) @ model.layers[1].kernel.numpy().T,
    )


def test_several_outputs_and_a_loss_that_changes():
    x = keras.Input((1,))
    model = keras.Model(x, {"z": x * 1, "a": 3 * x})
    ones, y = np.ones((2, 1)), {"a": np.zeros((2, 1)), "z": np.zeros((2, 1))}
    for weight in (0.5, 4.0):
        model.compile(loss={"z": "mse", "a": "mae"}, loss_weights={"z": weight, "a": 2.0})
        close(kgrad.loss_gradient(model, ones, y), 2 * weight + 6)
    close(kgrad.loss_gradient(model, ones, y, output="a"), 6)
    close(kgrad.loss_gradient(model, ones, y, loss="mse"), 20)


def test_masked_steps_count_as_in_evaluate():
    model = keras.Sequential(
        [keras.Input((3, 1)), layers.Masking(), layers.Dense(1, None, False, "ones")]
    )
    model.compile(loss="mse")
    x = np.array([[1.0, 2, 0], [1, 2, 3]])[..., None]
    gradient = kgrad.loss_gradient(model, x, 0 * x)
    # The loss is of degree two in x.
    close(
        (gradient * x).sum((1, 2)) / 2,
        np.array([model.evaluate(row, 0 * row, verbose=0) for row in x[:, None]]),
    )


@pytest.mark.parametrize(
    ("x", "y", "loss", "message"),
    [
        (X, LABELS, None, "has no loss"),
        (X, None, "mse", "needs targets"),
        (X, LABELS[:3], "mse", "one entry per row"),
        (iter([X]), LABELS, "mse", "its own targets"),
    ],
)
def test_bad_input(x, y, loss, message):
    with pytest.raises(ValueError, match=message):
        kgrad.loss_gradient(mlp(), x, y, loss=loss)


def test_targets_and_weights_as_plain_lists():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    found = kgrad.loss_gradient(model, [[1.0]] * 3, [0, 1, 2], loss="mse", sample_weight=[1, 2, 3])
    close(found[:, 0], np.array([2, 0, -6]))
