"""`value_and_weight_gradient` and `using_weights`."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from kgrad.ops import using_weights, value_and_weight_gradient
from tests.helpers.assertions import assert_state, close, state_of, to_numpy
from tests.helpers.autodiff import native_gradient, native_weight_gradients
from tests.helpers.data import normal
from tests.helpers.models import mlp
from tests.helpers.runtime import BACKEND
from tests.helpers.trainers import X, Y, squared_error, twins

both_ways = pytest.mark.parametrize("run", [lambda f: f(), lambda f: kgrad.jit(f)()])


def stateful():
    first = layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l2")
    stack = [first, layers.BatchNormalization(), layers.Dropout(0.5, seed=1)]
    return keras.Sequential([keras.Input((3,)), *stack, layers.Dense(2, bias_regularizer="l1")])


@both_ways
def test_the_effects_happen_once_and_added_losses_count(run):
    (net, twin), mean = twins(stateful), keras.metrics.Sum()

    def loss(model):
        y = model(X, training=True)
        return ops.mean(y * y) + sum(model.losses), {"y": y, "none": None}

    def counted():
        mean.update_state(1.0)
        return loss(net)

    first = net.layers[0]
    (value, aux), gradients = run(lambda: value_and_weight_gradient(counted, first, has_aux=True))
    close(gradients, native_weight_gradients(twin, lambda: loss(twin)[0])[:2])
    close([value, aux], to_numpy(loss(twin)))
    close([state_of(net), mean.result()], [state_of(twin), 1])


@both_ways
def test_what_was_computed_outside_is_a_constant_and_no_path_is_none(run):
    a, b, frozen = keras.Variable(3.0), keras.Variable(5.0), keras.Variable(2.0, trainable=False)

    def gradients():
        outside = a * b
        return value_and_weight_gradient(lambda: outside * a * frozen, [a, b, frozen])

    close(run(gradients), (90, [30, None, 45]))


@both_ways
def test_it_nests_with_itself_and_with_input_gradients(run):
    net = mlp()
    x = ops.convert_to_tensor(X)

    def steepness(gradient):
        return lambda: ops.sum(ops.square(gradient(net, x)))

    def norm():
        _, slopes = value_and_weight_gradient(steepness(kgrad.ops.gradient), net.weights[:3])
        return sum(ops.sum(slope * slope) for slope in slopes)

    def native_norm():
        def at(values):
            with keras.StatelessScope([*zip(net.weights, [*values, 0 * net.weights[3]])]):
                return steepness(native_gradient)()

        slopes = native_gradient(at, [weight.value for weight in net.weights[:3]])
        return sum(ops.sum(slope * slope) for slope in slopes)

    found = run(lambda: value_and_weight_gradient(norm, net.weights[:3])[1])
    close(found, native_weight_gradients(net, native_norm)[:3], atol=1e-3)


@both_ways
def test_an_input_gradient_of_a_weight_gradient(run):
    w = keras.Variable([1.0, -2.0, 0.5])

    def slope(x):
        return value_and_weight_gradient(lambda: ops.sum(ops.sin(x * w)), [w])[1][0]

    angle = X * w.numpy()
    close(run(lambda: kgrad.ops.gradient(slope, X)), np.cos(angle) - angle * np.sin(angle))


@both_ways
def test_rules_hold_at_other_weights_which_get_the_gradient(run):
    stack = [kgrad.Linear(4, "tanh"), kgrad.GradientScale(-3.0), layers.Dense(2)]
    net, plain = keras.Sequential([keras.Input((3,)), *stack]), mlp(hidden=4)
    before = state_of(net)

    def at(values):
        with using_weights(net, values):
            return squared_error(net)()

    values = plain.get_weights()
    found = run(lambda: kgrad.ops.gradient(at, values))
    expected = native_weight_gradients(plain, squared_error(plain))
    close(found, [-3 * expected[0], -3 * expected[1], *expected[2:]])
    assert_state(net, before)


@both_ways
@pytest.mark.parametrize("discard", [False, True])
def test_updates_at_other_weights(discard, run):
    net, twin = twins(stateful)
    values = [normal(*weight.shape) for weight in net.trainable_weights]

    def passes():
        net(X)
        with using_weights(net, values, discard_updates=discard):
            y = net(X, training=True)
            net.weights[0].assign(0 * net.weights[0])
        return y, sum(net.layers[0].losses)

    found, start = run(passes), [weight.numpy() for weight in twin.trainable_weights]
    twin(X)
    own_loss, before = to_numpy(sum(twin.layers[0].losses)), state_of(twin)
    for weight, value in zip(twin.trainable_weights, values):
        weight.assign(value)
    expected = to_numpy(twin(X, training=True))
    for weight, value in zip(twin.trainable_weights, start):
        weight.assign(value)
    close(found, (expected, own_loss if discard else sum(twin.layers[0].losses)))
    close(state_of(net), before if discard else state_of(twin))


def test_small_gradients_survive_float16():
    net = mlp()
    keras.config.set_dtype_policy("mixed_float16")
    half = mlp()
    half.set_weights(net.get_weights())

    def loss(model):
        return lambda: 1e-6 * ops.mean(ops.square(ops.cast(model(X), "float32") - Y[0, 0]))

    expected = native_weight_gradients(net, loss(net))
    close(value_and_weight_gradient(loss(half), half)[1], expected, rtol=1e-2, atol=1e-9)


def test_inside_a_layer_of_mixed_precision():
    class Slope(keras.Layer):
        def __init__(self):
            super().__init__(dtype="mixed_bfloat16")
            self.w = self.add_weight((), "ones")

        def call(self, x):
            with using_weights([self.w], [1.001]):
                return value_and_weight_gradient(lambda: ops.sum(x * self.w), [self.w])[1][0]

    close(Slope()(np.array([1.0, 2.0], "float32")), 3)


@pytest.mark.skipif(BACKEND != "torch", reason="torch's own modules")
def test_a_wrapped_torch_module():
    import torch

    layer = layers.TorchModuleWrapper(torch.nn.Linear(3, 2, bias=False))
    x, other = ops.convert_to_tensor(X), normal(2, 3)
    gradients = value_and_weight_gradient(lambda: ops.sum(layer(x)), layer)[1]
    close(gradients, [np.tile(X.sum(0), (2, 1))])
    with using_weights(layer, [other]):
        close(layer(x), X @ other.T)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="TensorFlow's own functions")
def test_a_tf_function_follows_the_values_and_a_saved_model_refuses(tmp_path):
    import tensorflow as tf

    net, other = mlp(), mlp()
    function, expected = tf.function(net), [other(X), net(X)]
    with using_weights(net, other.weights):
        found = function(X)
    close([found, function(X)], expected)
    net.export(tmp_path / "saved", verbose=False)
    loaded = layers.TFSMLayer(str(tmp_path / "saved"))
    gradients = value_and_weight_gradient(squared_error(loaded), loaded)[1]
    close(gradients, native_weight_gradients(net, squared_error(net)))
    with pytest.raises(ValueError, match="reads its own"), using_weights(loaded, other.weights):
        loaded(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: value_and_weight_gradient(lambda: ops.ones(()), [w]), "depends on none"),
        (lambda w: value_and_weight_gradient(lambda: w * w, [w], has_aux=True), "a pair"),
        (lambda w: value_and_weight_gradient(lambda: w * w, [w, w]), "twice"),
        (lambda w: value_and_weight_gradient(lambda: w * w, [ops.ones(())]), "list of Keras var"),
        (lambda w: value_and_weight_gradient(lambda: w * w, []), "is empty"),
        (lambda w: using_weights([w], [1.0, 2.0]).__enter__(), "each of the 1 weights"),
        (lambda w: using_weights([w], [[1.0, 2.0]]).__enter__(), r"its shape, \(\)"),
        (lambda w: using_weights(layers.Dense(1), []).__enter__(), "must be built"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(keras.Variable(1.0))


def test_small_gradients_survive_float16_with_a_list_of_weights():
    dense = layers.Dense(2, use_bias=False, dtype="mixed_float16")
    x = normal(3, 4)
    dense.build(x.shape)

    def loss():
        return 1e-8 * ops.sum(ops.cast(dense(x), "float32"))

    _, (gradient,) = kgrad.ops.value_and_weight_gradient(loss, dense.trainable_weights)
    close(1e8 * gradient, np.tile(x.sum(0)[:, None], 2), atol=5e-3)
