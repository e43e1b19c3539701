"""The curvature of the loss, against dense matrices from native autodiff."""

import math

import keras
import numpy as np
import pytest
import scipy.sparse.linalg
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import compiled_on_jax, native_gradient
from tests.helpers.data import dataset, normal
from tests.helpers.models import mlp

X, LABELS = normal(7, 2), np.array([0, 2, 1, 1, 0, 2, 2])


def as_function(model, f):
    """`f()` as a function of the flattened weights, and their present value."""
    weights = model.trainable_weights
    ends = np.cumsum([0, *(math.prod(weight.shape) for weight in weights)])

    def of_vector(vector):
        values = [ops.reshape(vector[a:b], w.shape) for a, b, w in zip(ends, ends[1:], weights)]
        with keras.StatelessScope(list(zip(weights, values))):
            return f()

    return of_vector, np.concatenate([weight.numpy().ravel() for weight in weights])


def dense_jacobian(f, point, size):
    row = compiled_on_jax(lambda upstream: native_gradient(f, point, upstream))
    return np.stack(to_numpy([row(unit) for unit in np.eye(size, dtype="float32")]))


@pytest.mark.parametrize("batch_size", [None, 3])
def test_the_hessian_of_a_masked_and_weighted_loss(batch_size):
    model = keras.Sequential(
        [keras.Input((3, 1)), layers.Masking(), kgrad.Linear(2, "tanh"), layers.Dense(1)]
    )
    x, y, weights = normal(7, 3, 1), normal(7, 3, 1, seed=1), np.abs(normal(7, 3))
    x[:3, 1:] = 0
    model.compile(loss="mse")
    loss, point = as_function(model, lambda: keras.losses.MeanSquaredError()(y, model(x), weights))
    expected = dense_jacobian(lambda w: native_gradient(loss, w), point, len(point))
    operator = kgrad.curvature(model, x, y, sample_weight=weights, batch_size=batch_size)
    close(operator @ np.eye(len(point)), expected)
    close(
        scipy.sparse.linalg.eigsh(operator, 1, which="LA")[0][0], np.linalg.eigvalsh(expected)[-1]
    )


@pytest.mark.parametrize("head", [None, "softmax"])
def test_gauss_newton_under_a_cross_entropy(head):
    net = mlp(2, 3, hidden=2)
    model = net if head is None else ending_of(net)
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=head is None))
    logits, point = as_function(net, lambda: ops.reshape(net(X), (-1,)))
    jacobian, p = dense_jacobian(logits, point, 21).reshape(7, 3, -1), to_numpy(ops.softmax(net(X)))
    bends = p[:, :, None] * (np.eye(3) - p[:, None])
    expected = np.einsum("nki,nkl,nlj->ij", jacobian, bends, jacobian) / 7
    close(kgrad.curvature(model, X, LABELS, kind="gauss_newton") @ np.eye(len(point)), expected)


def ending_of(net):
    return keras.Sequential([keras.Input((2,)), net, layers.Softmax()])


def test_conjugate_gradients_solve_least_squares():
    model, y = keras.Sequential([keras.Input((2,)), layers.Dense(1, use_bias=False)]), normal(7)
    solution, _ = scipy.sparse.linalg.cg(
        kgrad.curvature(model, dataset(X, y), None, loss="mse"), 2 * X.T @ y / 7
    )
    close(solution, np.linalg.lstsq(X, y, rcond=None)[0])


def test_bad_input():
    x = keras.Input((2,))
    model = keras.Model(x, [layers.Dense(1)(x), layers.Dense(1, name="unused")(x)])
    with pytest.raises(ValueError, match="unused/kernel.*`weights=`"):
        kgrad.curvature(model, X, [LABELS, LABELS], loss="mse", output=0)
    with pytest.raises(ValueError, match="gauss_newton"):
        kgrad.curvature(model, X, LABELS, kind="fisher")
