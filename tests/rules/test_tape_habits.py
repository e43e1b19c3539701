"""What people write with a tape works in `kgrad.ops` and in a rule."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import sgd_step
from tests.helpers.data import normal
from tests.helpers.runtime import MODES

X = normal(5, 3)


def test_variables_as_the_point_are_followed_through_their_layers():
    dense, gain, upstream = layers.Dense(2), keras.Variable(3.0), normal(5, 2, seed=1)
    dense.build(X.shape)
    kernel = dense.get_weights()[0]

    def f(point):
        return gain * ops.sum(ops.multiply(dense(X), upstream)) + ops.sum(
            ops.square(point["weights"][0])
        )

    found = kgrad.ops.gradient(f, {"weights": dense.trainable_variables, "gain": [gain]})
    close(found["weights"], [3 * X.T @ upstream + 2 * kernel, 3 * upstream.sum(0)])
    close(found["gain"], [np.sum(X @ kernel * upstream)])
    close(kgrad.ops.hvp(lambda _: gain * gain * gain, gain, 1.0), 18)
    close(dense.get_weights()[0], kernel, rtol=0, atol=0)


def test_what_the_function_assigns_happens_once():
    norm = layers.BatchNormalization(momentum=0.5)
    norm.build(X.shape)
    kgrad.ops.gradient(lambda _: norm(X, training=True), norm.trainable_variables)
    close(norm.moving_mean.numpy(), X.mean(0) / 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("from_argument", [False, True])
def test_variables_as_the_point_inside_a_rule(from_argument, mode):
    class Recomputed(keras.Layer):
        def build(self, input_shape):
            self.dense = layers.Dense(2)
            self.dense.build(input_shape)

        @kgrad.custom_gradient
        def call(self, x):
            def grad(upstream, variables):
                weights = variables if from_argument else self.dense.trainable_variables
                return kgrad.ops.gradient(lambda at: self.dense(at[0]), (x, weights), upstream)

            return self.dense(x), grad

    model, y = keras.Sequential([keras.Input((3,)), Recomputed()]), normal(5, 2, seed=1)
    upstream = (to_numpy(model(X)) - y) / 5
    close(sgd_step(model, X, y, **MODES[mode])[0], [X.T @ upstream, upstream.sum(0)])


class Noisy(keras.Layer):
    """Its forward pass drops entries, and its rule drops the same ones and then adds noise."""

    def __init__(self, source):
        super().__init__()
        self.source, self.seed = source, keras.random.SeedGenerator(0)
        self.dropout, self.unseeded = layers.Dropout(0.5, seed=1), layers.Dropout(0.5)

    @kgrad.custom_gradient(linear=False)
    def call(self, x):
        def noise(like):
            if self.source == "layer":
                return self.unseeded(ops.ones_like(like), training=True)
            seed = self.seed if self.source == "own" else self.dropout.seed_generator
            return keras.random.uniform(ops.shape(like), seed=seed)

        def grad(upstream):
            return 10 * self.dropout(upstream, training=True) + noise(upstream)

        return self.dropout(x, training=True), grad


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("source", ["own", "shared", "layer"])
def test_noise_in_a_rule_is_fresh_and_a_mask_is_that_of_the_forward_pass(source, mode):
    parts = [layers.Dense(32, None, False, "ones"), Noisy(source)]
    model, noises = keras.Sequential([keras.Input((1,)), *parts]), []
    model.compile(keras.optimizers.SGD(1.0), lambda _, p: ops.sum(p), **MODES[mode])
    for _ in range(3):
        parts[0].set_weights([np.ones((1, 32))])
        loss = model.fit(np.ones((1, 1)), np.ones((1, 1)), verbose=0).history["loss"][0]
        step = 1 - model.get_weights()[0][0]
        close(2 * np.sum(step > 10), loss)
        noises.append(tuple((step - 20 * (step > 10)).round(3)))
    assert len(set(noises)) == 3


def test_derivatives_inside_vectorized_map():
    def derivatives(a):
        def f(v):
            return a * v * v + v

        jacobian = kgrad.ops.jacobian(f, ops.ones((1, 2)))
        both = kgrad.ops.gradient(f, 2.0), kgrad.ops.jvp(f, 2.0, 1.0)[1]
        return ops.stack([*both, kgrad.ops.hvp(f, 2.0, 1.0), ops.sum(jacobian)])

    a = np.arange(3, dtype="float32")
    found = ops.vectorized_map(derivatives, ops.convert_to_tensor(a))
    close(found, np.stack([4 * a + 1, 4 * a + 1, 2 * a, 4 * a + 2], 1))
    with pytest.raises(ValueError, match="does not depend"):
        ops.vectorized_map(lambda a: kgrad.ops.gradient(lambda _: a * 2, 2.0), ops.ones(3))
