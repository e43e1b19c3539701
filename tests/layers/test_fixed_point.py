import warnings

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import compiled_on_jax, sgd_step
from tests.helpers.data import normal
from tests.helpers.runtime import BACKEND, MODES

X = normal(4, 2)


def cell(dropout=0.0):
    z, x = keras.Input((3,)), keras.Input((2,))
    recurrent = kgrad.Linear(3, kernel_initializer=keras.initializers.Orthogonal(0.5, seed=0))
    injected = layers.Dense(3, kernel_initializer=keras.initializers.GlorotUniform(1))
    return keras.Model([z, x], ops.tanh(recurrent(z) + layers.Dropout(dropout)(injected(x))))


def solved(inner):
    return keras.Sequential(
        [keras.Input((2,)), kgrad.FixedPoint(inner, tolerance=1e-6, state_shape=(3,))]
    )


def unrolled(inner):
    x = keras.Input((2,))
    z = ops.zeros_like(ops.concatenate([x, x[:, :1]], axis=1))
    for _ in range(20):
        z = inner([z, x])
    return keras.Model(x, z)


@pytest.mark.slow
def test_the_update_equals_that_of_unrolling():
    y = normal(4, 3)
    close(sgd_step(solved(cell()), X, y)[0], sgd_step(unrolled(cell()), X, y, run_eagerly=True)[0])


@pytest.mark.slow
def test_second_derivatives_against_the_implicit_formula():
    inner = cell()
    model = solved(inner)
    w = {
        layer.kernel.shape[0]: layer.kernel.numpy().astype("float64")
        for layer in inner.layers
        if layer.weights
    }

    def jacobian(x):
        z = np.zeros((4, 3))
        for _ in range(60):
            z = np.tanh(z @ w[3] + x @ w[2])
        slope = (1 - z**2)[:, :, None]
        return np.linalg.solve(np.eye(3) - slope * w[3].T, slope * w[2].T)

    hessian = (
        np.stack([jacobian(X + shift) - jacobian(X - shift) for shift in 1e-6 * np.eye(2)], -1)
        / 2e-6
    )
    close(kgrad.jacobian(model, X), jacobian(X))
    close(kgrad.hessian(model, X, target=1), hessian[:, 1])


def test_anderson_beats_plain_iteration():
    # Plain iteration would need over a thousand steps.
    slow = layers.Lambda(lambda pair: 0.99 * pair[0] + pair[1])
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        close(
            compiled_on_jax(kgrad.FixedPoint(slow, max_steps=10, tolerance=1e-6))(X),
            100 * X,
            rtol=1e-3,
        )


def test_dropout_keeps_one_mask_within_a_solve_and_draws_another_for_the_next():
    model = solved(cell(dropout=0.5))
    first, second = (to_numpy(model(X, training=True)) for _ in range(2))
    assert model.layers[0].residual.numpy() <= 1e-6 and not np.allclose(first, second)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_failed_solve_is_visible(mode, capfd):
    def make(**options):
        no_fixed_point = layers.Lambda(lambda pair: pair[0] ** 2 + 1 + pair[1] ** 2)
        layer = kgrad.FixedPoint(no_fixed_point, max_steps=3, name="stuck", **options)
        return keras.Sequential([keras.Input((2,)), layers.Dense(2), layer])

    model = make()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sgd_step(model, X, X, **MODES[mode])
    assert model.layers[1].residual.numpy() > 0.1
    said = capfd.readouterr().err + "".join(str(warning.message) for warning in caught)
    # Code that TensorFlow compiles with XLA cannot speak; the weight and the NaNs still show.
    assert ("forward solve of FixedPoint 'stuck' did not converge" in said) == (
        (BACKEND, mode) != ("tensorflow", "xla")
    )
    strict = make(on_failure="nan")
    strict.compile(**MODES[mode])
    with warnings.catch_warnings(action="ignore"):  # The warning is the one that was seen above.
        assert np.isnan(strict.predict(X, verbose=0)).all()
