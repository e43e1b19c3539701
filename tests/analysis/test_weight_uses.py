"""A formula gives a weight's gradient only where it holds, for all weights and all data."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from kgrad._weights import per_example
from tests.helpers.assertions import close
from tests.helpers.autodiff import compiled_on_jax, native_gradient
from tests.helpers.data import normal
from tests.helpers.models import Subclassed, Tied
from tests.helpers.runtime import BACKEND


def by_native_autodiff(model, x):
    """For each weight, the gradient of each row's summed outputs."""
    weights = model.trainable_weights

    @compiled_on_jax
    def of_row(values, row):
        def total(values):
            with keras.StatelessScope(list(zip(weights, values))):
                return model(row)

        return native_gradient(total, values)

    values = [ops.convert_to_tensor(weight.numpy()) for weight in weights]
    rows = [of_row(values, x[row : row + 1]) for row in range(len(x))]
    return [ops.stack(each) for each in zip(*rows)]


def assert_right(model, x):
    close(
        list(kgrad.weight_gradients(model, x, target="sum").values()), by_native_autodiff(model, x)
    )


def test_the_formulas_under_every_setting_with_no_probe_to_check_them(monkeypatch):
    monkeypatch.setattr(per_example, "_agreeing", None)
    image = keras.Input((5, 6, 2))
    steps, volume = layers.Reshape((10, 6))(image), layers.Reshape((5, 3, 2, 2))(image)
    branches = [
        *(layers.Conv1D(2, 3, s, p)(steps) for s in (1, 2, 4) for p in ("causal", "same", "valid")),
        layers.Conv1D(2, 2, padding="causal", dilation_rate=3)(steps),
        layers.DepthwiseConv1D(4, 3, "same", 2)(steps),
        layers.Conv2D(2, (4, 1), (3, 2), "same")(image),
        layers.DepthwiseConv2D(2, padding="same", dilation_rate=(1, 2))(image),
        layers.Conv3D(2, 2, 2, "same")(volume),
        layers.LayerNormalization(axis=(-2, -1), center=False)(image),
        layers.LayerNormalization(scale=False)(steps),
        layers.BatchNormalization(moving_mean_initializer="ones")(image),
        layers.EinsumDense("abcd,cdef->abef", (5, 2, 3), bias_axes="ef")(image),
        layers.EinsumDense("...c,cd->...d", 3, bias_axes="d")(image),
        layers.TimeDistributed(layers.Dense(2))(image),
    ]
    flat = layers.Concatenate()([layers.Flatten()(each) for each in branches])
    assert_right(keras.Model(image, layers.Dense(1, "tanh")(flat)), normal(2, 5, 6, 2))


def test_settings_that_no_formula_covers():
    x = keras.Input((3, 3))
    y = layers.LayerNormalization(axis=1)(x) * layers.BatchNormalization(axis=1)(x)
    y = layers.EinsumDense("abc,cde->abde", (3, 3, 3), "tanh", bias_axes="d")(y)
    assert_right(keras.Model(x, y), normal(3, 3, 3))


def test_a_tied_kernel_behind_a_gate_before_and_after_training():
    model, x = keras.Sequential([keras.Input((2,)), Tied(2)]), normal(5, 2)
    assert_right(model, x)
    model.compile(keras.optimizers.SGD(0.5), "mse")
    influence = kgrad.SelfInfluence(x, x)
    model.fit(x, 3 * x, epochs=2, callbacks=[influence], verbose=0)
    assert abs(model.layers[0].gate.numpy()) > 0.1
    assert_right(model, x)


def test_a_tied_kernel_whose_second_use_has_no_weight_in_the_first_rows():
    dense, ones = layers.Dense(1, None, False, keras.initializers.Constant(2.0)), np.ones((5, 1))
    model = Subclassed(dense, lambda code: [code, ops.matmul(code, ops.transpose(dense.kernel))])
    model(ones)
    weights = [np.ones(5), np.array([0, 0, 0, 1, 1.0])]
    found = kgrad.weight_gradients(model, ones, [0 * ones] * 2, loss="mse", sample_weight=weights)
    close(found[dense.kernel.path].ravel(), 2 * 2 + 4 * 2**3 * weights[1])


@pytest.mark.parametrize("where", ["activation", "another layer", "loss"])
def test_other_places_that_read_a_kernel(where):
    first, second, x = (
        layers.Dense(2, use_bias=False),
        layers.Dense(2, use_bias=False),
        normal(3, 2),
    )
    model = keras.Sequential([keras.Input((2,)), first, second])
    if where == "loss":
        found = kgrad.weight_gradients(model, x, x, loss=lambda y, p: 0 * p + ops.sum(first.kernel))
        close(list(found.values()), [np.ones((3, 2, 2)), np.zeros((3, 2, 2))])
        return
    if where == "activation":
        first.activation = lambda z: ops.matmul(z, first.kernel)
    else:
        vars(second)["_kernel"] = first.kernel
    found = kgrad.weight_gradients(model, x, target="sum", weights=[first.kernel])
    close(found[first.kernel.path], by_native_autodiff(model, x)[0])


def test_a_kernel_that_is_read_only_once_a_condition_holds():
    dense, switch = layers.Dense(2, use_bias=False), keras.Variable(0.0, trainable=False)

    def again(h):
        return ops.cond(switch > 0, lambda: ops.matmul(h, dense.kernel), lambda: h * 1)

    model, x = Subclassed(dense, again), normal(3, 2)
    model(x)
    for value in (0.0, 1.0):
        switch.assign(value)
        assert_right(model, x)


def test_a_model_with_a_tape_of_its_own():
    dense = layers.Dense(2, "tanh")
    dense.build((None, 2))

    def with_slope(x):
        if BACKEND != "torch":
            return dense(x) + native_gradient(dense, x)
        import torch

        with torch.enable_grad():
            return dense(x) + native_gradient(dense, x)

    model = Subclassed(layers.Identity(), with_slope)
    model.dense = dense
    assert_right(model, normal(3, 2))


def test_a_negative_id_after_the_first_rows():
    embedding = layers.Embedding(4, 1, "ones")
    model = keras.Sequential([keras.Input((2,), dtype="int32"), embedding, layers.Flatten()])
    ids = np.array([[0, 1], [1, 1], [2, 0], [1, 2], [-1, 3]])
    (gradients,) = kgrad.weight_gradients(model, ids, target="sum").values()
    close(gradients[4, :, 0], np.array([0, 0, 0, 2]))
    close(kgrad.weight_gradient_norms(model, ids, target="sum")[4], 2)


@pytest.mark.parametrize("make", [lambda: layers.Dense(1, None, False), layers.PReLU])
def test_a_frozen_weight_that_is_named_itself(make):
    model = keras.Sequential([keras.Input((1,)), make()])
    model.trainable = False
    (gradients,) = kgrad.weight_gradients(model, -np.ones((5, 1)), weights=model.weights).values()
    close(gradients, -1)


def test_the_norm_for_a_pair_that_is_nearly_equal():
    a, b, tower = keras.Input((64,)), keras.Input((64,)), layers.Dense(64, "tanh", False)
    model, x = keras.Model([a, b], ops.sum(tower(a) - tower(b), 1, True)), normal(8, 64)
    pair = [x, x + np.float32([1, 1, 1, *[1e-4] * 5])[:, None] * normal(8, 64, seed=1)]
    kernel = model.get_weights()[0].astype("float64")
    each = [v[:, :, None] / np.cosh(v @ kernel)[:, None] ** 2 for v in pair]
    expected = np.linalg.norm(each[0] - each[1], axis=(1, 2))
    close(kgrad.weight_gradient_norms(model, pair), expected, rtol=0.02, atol=0)
