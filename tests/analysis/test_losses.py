"""A loss is examined as a model is: it may mix rows, and a model may have its own."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import assert_state, close, state_of
from tests.helpers.data import dataset, normal

X, Y = normal(8, 1), np.array([[0], [0], [0], [0], [0], [1], [1], [0]], "float32")


def balanced(y, p):
    share = ops.mean(y)
    return ops.mean((y / (share + 0.1) + (1 - y) / (1.1 - share)) * ops.square(y - p), -1)


def contrastive(y, p):
    return ops.logsumexp(ops.matmul(p, ops.transpose(y)), axis=1) - ops.sum(p * y, axis=1)


def line(loss, kind=keras.Sequential, **keywords):
    dense = layers.Dense(1, None, False, keras.initializers.Constant(3.0), **keywords)
    model = kind([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(1.0), loss)
    return model


def test_curvature_is_that_of_all_rows_as_one_batch():
    y = normal(8, 1, seed=1)
    shares = np.exp(3 * X @ y.T) / np.exp(3 * X @ y.T).sum(1, keepdims=True)
    expected = np.mean(X**2 * (shares @ y**2 - (shares @ y) ** 2))
    close(kgrad.curvature(line(contrastive), X, y) @ np.ones(1), expected)
    expected = np.mean(2 * X**2 * np.where(Y, 1 / 0.35, 1 / 0.85))
    close(kgrad.curvature(line(balanced), X, Y, batch_size=8) @ np.ones(1), expected)
    for data, size in (((X, Y), 4), ((dataset(X, Y), None), None)):
        with pytest.raises(ValueError, match="the loss.*all rows must go through as one batch"):
            kgrad.curvature(line(balanced), *data, batch_size=size)


@pytest.mark.parametrize("labels", [Y, 0 * Y, Y.astype("int32")], ids=["rare", "none", "integer"])
def test_an_example_has_no_loss_of_its_own_unless_it_is_alone(labels):
    model = line(balanced)
    for ask in (kgrad.weight_gradient_norms, kgrad.loss_gradient, kgrad.fisher_diagonal):
        with pytest.raises(ValueError, match="affect each other.*`batch_size=1`"):
            ask(model, X, labels)
    close(kgrad.loss_gradient(model, X, labels, batch_size=1), 6 * (3 * X - labels) / 1.1)


def test_a_penalty_on_the_gradient_of_such_a_loss():
    model = kgrad.Regularized(line(None), kgrad.LossGradient(1.0))
    model.compile("sgd", balanced)
    with pytest.raises((ValueError, RuntimeError), match="affect each other"):
        model.fit(X, Y, verbose=0)


def test_minimize_does_not_split_it():
    x, y, model = np.ones((100, 1), "float32"), np.zeros((100, 1), "float32"), line(balanced)
    y[[1, 2, 3, 60]] = 1
    before = state_of(model)
    with pytest.raises(ValueError, match="Leave `batch_size` out"):
        kgrad.minimize(model, x, y, batch_size=25, verbose=0)
    assert_state(model, before)
    kgrad.minimize(model, x, y, verbose=0)
    close(model.get_weights()[0].item(), 4 / 0.14 / (4 / 0.14 + 96 / 1.06), atol=2e-3)


class OfLogs(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, ops.log(y), y_pred, sample_weight, training)


class Rebuilds(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return ops.mean(ops.square(y_pred - x))


class Contrasts(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return ops.mean(contrastive(y, y_pred))


def test_a_model_with_its_own_compute_loss():
    model, y = line("mse", OfLogs, kernel_regularizer="l2", activity_regularizer="l2"), Y + 1
    (found,) = kgrad.weight_gradients(model, X, y, sample_weight=np.arange(8.0)).values()
    close(found[:, 0], 2 * (3 * X - np.log(y)) * X * np.arange(8)[:, None])
    close(kgrad.curvature(model, X, y) @ np.ones(1), np.mean(2 * X**2))
    close(kgrad.loss_gradient(model, X, y, loss="mse"), 6 * (3 * X - y))
    close(kgrad.loss_gradient(line(None, Rebuilds), X, None), 8 * X)
    with pytest.raises(ValueError, match="affect each other"):
        kgrad.weight_gradients(line(None, Contrasts), X, y)


@pytest.mark.parametrize("rows", [2, 16])
def test_targets_that_would_broadcast_across_the_rows_are_refused(rows):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(rows)])
    with pytest.raises(ValueError, match="must have the axes of a row of the output"):
        kgrad.loss_gradient(model, normal(rows, 3), normal(rows), loss="mse")
