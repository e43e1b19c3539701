"""A rule that is not linear sees the gradient of the loss itself, whatever scales that loss."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.data import normal
from tests.helpers.runtime import BACKEND, MODES
from tests.helpers.trainers import Plain

# Larger inputs would overflow at the first scale, and that step would be skipped.
X, Y = normal(5, 3) / 3, 3 * normal(5, 2, seed=1)


@kgrad.custom_gradient(linear=False)
def squashed(x):
    return x, ops.tanh


RULES = {
    "value": (lambda: kgrad.GradientClip(value=0.25), lambda g: g.clip(-0.25, 0.25)),
    "norm": (
        lambda: kgrad.GradientClip(norm=0.5),
        lambda g: g / np.maximum(np.linalg.norm(g, axis=1, keepdims=True) / 0.5, 1),
    ),
    "own": (lambda: layers.Lambda(squashed, output_shape=(2,)), np.tanh),
}


def assert_two_steps(name, wrap=lambda net: net, optimizer=keras.optimizers.SGD, **mode):
    make, rule = RULES[name]
    net = keras.Sequential([keras.Input((3,)), layers.Dense(2, use_bias=False), make()])
    kernel, model = net.get_weights()[0], wrap(net)
    model.compile(optimizer(0.1), "mse", **mode)
    model.fit(X, Y, epochs=2, shuffle=False, verbose=0)
    assert getattr(model.optimizer, "inner_optimizer", model.optimizer).iterations.numpy() == 2
    for _ in range(2):
        kernel = kernel - 0.1 * X.T @ rule(2 * (X @ kernel - Y) / Y.size)
    close(net.get_weights()[0], kernel, atol=1e-3)


@pytest.mark.parametrize("mode", MODES)
def test_stock_fit_in_each_mode(mode):
    keras.config.set_dtype_policy("mixed_float16")
    assert_two_steps("value", **MODES[mode])


@pytest.mark.parametrize("name", ["norm", "own"])
def test_other_rules_and_a_trainer(name):
    keras.config.set_dtype_policy("mixed_float16")
    assert_two_steps(name, Plain)


def test_a_fixed_scale_in_float32():
    assert_two_steps("own", optimizer=lambda r: keras.optimizers.SGD(r, loss_scale_factor=64.0))


def test_an_overflow_is_not_clipped_away():
    keras.config.set_dtype_policy("mixed_float16")
    net = keras.Sequential([keras.Input((3,)), layers.Dense(2), kgrad.GradientClip(value=1e-3)])
    net.compile("sgd", "mse")
    before = net.get_weights()
    net.train_on_batch(X, 100 * Y)
    close(net.get_weights(), before, 0, 0)
    assert net.optimizer.dynamic_scale.numpy() == 2**14


@pytest.mark.slow
def test_inside_a_recurrent_cell():
    class Cell(layers.SimpleRNNCell):
        def call(self, sequence, states, training=False):
            y = squashed(super().call(sequence, states)[0])
            return y, [y]

    def stepped(policy, unroll=False):
        keras.config.set_dtype_policy(policy)
        keras.utils.set_random_seed(0)
        net = keras.Sequential([keras.Input((3, 1)), layers.RNN(Cell(2), unroll=unroll)])
        net.compile(keras.optimizers.SGD(0.5), "mse")
        net.train_on_batch(X[..., None], Y / 4)
        return net.get_weights()

    if BACKEND == "jax":
        with pytest.raises(NotImplementedError, match="`unroll=True`"):
            stepped("mixed_float16")
    close(stepped("mixed_float16", unroll=BACKEND == "jax"), stepped("float32"), atol=3e-3)
