"""Partial derivatives against closed forms."""

import math

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.autodiff import compiled_on_jax
from tests.helpers.data import normal
from tests.helpers.runtime import MODES

X = normal(4, 3)


def waves(units):
    """sin(x K), and its derivative along any columns."""
    kernel = normal(3, units, seed=1)
    dense = kgrad.Linear(units, use_bias=False)
    model = keras.Sequential([keras.Input((3,)), dense, layers.Lambda(ops.sin)])
    model.set_weights([kernel])

    def expected(along):
        return np.sin(X @ kernel + len(along) * np.pi / 2) * math.prod(kernel[c] for c in along)

    return model, expected


@pytest.mark.parametrize("units", [1, 5])
def test_to_the_fourth_order(units):
    model, expected = waves(units)
    partials = {"a": (2,), "b": (2, 0), "c": (2, 0, -1, 1), "d": (1, 1)}
    layer = kgrad.Derivatives(model, ("value", "laplacian"), partials=partials, columns=[1])
    results = {"value": expected(()), "laplacian": expected((1, 1))}
    close(compiled_on_jax(layer)(X), results | {k: expected(v) for k, v in partials.items()})


def test_structures_names_and_a_constant_derivative():
    def f(x):
        return {"p": x["t"] * x["u"][:, 0] ** 2, "q": x["u"] ** 3}

    x, names = {"t": X[:, 0], "u": X[:, 1:]}, ["t", "u", "v"]
    found = kgrad.ops.partial_derivative(f, x, ("u", "t", "u"), feature_names=names)
    close(found, {"p": np.full(4, 2), "q": np.zeros((4, 2))})
    close(kgrad.ops.partial_derivative(lambda x: 2 * x[:, 0], X, (0, 0, 0)), np.zeros(4))


def test_a_rule_counts_in_every_order():
    @kgrad.custom_gradient
    def doubled_slope(x):
        return ops.exp(x), lambda upstream, outputs: 2 * upstream * outputs

    third = compiled_on_jax(lambda x: kgrad.ops.partial_derivative(doubled_slope, x, (1, 1, 1)))
    close(third(ops.convert_to_tensor(X)), 8 * np.exp(X) * [0, 1, 0])


@pytest.mark.parametrize("mode", MODES)
def test_a_loss_on_them_trains_and_the_layer_reloads(mode, tmp_path):
    net = keras.Sequential([keras.Input((2,)), layers.Dense(1, "exponential", use_bias=False)])
    inputs, x, w = keras.Input((2,)), X[:, :2], net.get_weights()[0][:, 0]
    layer = kgrad.Derivatives(net, (), partials={"xxt": ("x", "x", "t")}, feature_names=["t", "x"])
    keras.Model(inputs, layer(inputs)["xxt"]).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.compile(keras.optimizers.SGD(1.0), lambda _, y: y, **MODES[mode])
    model.fit(x, np.zeros(4), verbose=0)
    y = np.exp(x @ w) * w[0] * w[1] ** 2
    close(model.get_weights()[0][:, 0], w - y @ (x + [1, 2] / w) / 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kgrad.ops.partial_derivative(ops.sin, X, (0, 3)), ValueError, "from 0 to 2"),
        (lambda: kgrad.ops.partial_derivative(ops.sin, X, (0.5,)), TypeError, "one column"),
        (lambda: kgrad.ops.partial_derivative(ops.sin, X, "t"), ValueError, "feature_names"),
        (lambda: kgrad.ops.partial_derivative(ops.sum, X, 0), ValueError, "one row per example"),
        (lambda: kgrad.ops.partial_derivative(ops.stop_gradient, X, 0), ValueError, "not depend"),
        (lambda: kgrad.Derivatives(waves(1)[0], partials={"value": (0,)}), ValueError, "none of"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
