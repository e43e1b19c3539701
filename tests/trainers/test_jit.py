"""`jit` gives the results and the state of a plain call."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import assert_state, close, state_of
from tests.helpers.autodiff import native_weight_gradients
from tests.helpers.models import mlp, mlp_derivatives
from tests.helpers.runtime import BACKEND
from tests.helpers.trainers import QUIET, X, Y, squared_error, twins

compiles = pytest.mark.skipif(BACKEND == "torch", reason="torch runs the function as it is")


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [True, False, "auto"])
@pytest.mark.parametrize("name", ["Adam", "Nadam"])
def test_a_loop_that_builds_its_network_and_optimizer_ends_as_fit(name, jit_compile):
    net, twin = twins(lambda: keras.Sequential([layers.Dense(2), layers.BatchNormalization()]))
    kind, mean = getattr(keras.optimizers, name), keras.metrics.Mean()
    optimizer = keras.optimizers.LossScaleOptimizer(kind(0.1, epsilon=0.1), initial_scale=1.0)

    def step(x, y):
        error = squared_error(net, x, y, training=True)
        loss, gradients = kgrad.ops.value_and_weight_gradient(error, net)
        optimizer.apply(gradients, net.trainable_weights)
        mean.update_state(loss)

    step = kgrad.jit(step, jit_compile=jit_compile)
    assert [step(X, y=Y.astype("float64")) for _ in range(3)] == [None] * 3
    twin.compile(kind(0.1, epsilon=0.1), "mse")
    close(mean.result(), np.mean(twin.fit(X, Y, epochs=3, **QUIET).history["loss"]))
    close(state_of(net), state_of(twin))


def test_it_follows_assignments_from_outside_and_draws_new_noise():
    gain, seed, twin = keras.Variable(1.0), *(keras.random.SeedGenerator(1) for _ in range(2))
    noise = kgrad.jit(lambda: {"a": [gain * keras.random.uniform((3,), seed=seed)], "b": gain})
    for value in (2.0, 3.0):
        gain.assign(value)
        close(noise(), {"a": [value * keras.random.uniform((3,), seed=twin)], "b": value})


@compiles
def test_it_is_traced_again_only_for_new_shapes_and_python_arguments(capsys):

    @kgrad.jit
    def scaled(x, factor, layer=None):
        print(x.shape[0], factor)
        return x * factor

    calls = [(X, 2), (X + 1, 2), (X[:4], 2), (X, 3)]
    for x, factor in calls:
        close(scaled(x, factor), x * factor)
    assert set(capsys.readouterr().out.splitlines()) == {"11 2", "4 2", "11 3"}
    for x, factor in calls:
        close(scaled(-x, factor), -x * factor)
    assert not capsys.readouterr().out


def test_layers_and_variables_as_arguments():
    first, second = mlp(), mlp()

    @kgrad.jit
    def shrink(net, weight, x):
        weight.assign(0.5 * weight)
        return net(x)

    for net in (first, second, first):
        before = net.weights[0].numpy()
        close(shrink(net, net.weights[0], X), net(X))
        close(net.weights[0].numpy(), before / 2)


def test_inside_gradients_other_weights_and_itself():
    net, other = mlp(), mlp()
    forward = kgrad.jit(net)
    close(kgrad.jit(lambda x: forward(x))(X), forward(X))
    close(kgrad.ops.gradient(forward, X), mlp_derivatives(net, X)[0].sum(1))
    found = kgrad.ops.value_and_weight_gradient(squared_error(forward), net)[1]
    close(found, native_weight_gradients(net, squared_error(net)))
    expected = other(X)
    with kgrad.ops.using_weights(net, other.weights):
        close(forward(X), expected)


@compiles
def test_a_python_branch_is_named_and_changes_nothing():
    net = mlp()
    before = state_of(net)

    def step(x):
        net.weights[0].assign(0 * net.weights[0])
        return x if ops.sum(x) > 0 else -x

    with pytest.raises(TypeError, match="reads one in Python"):
        kgrad.jit(step)(X)
    assert_state(net, before)


def test_bad_arguments_and_results():
    with pytest.raises(TypeError, match="must be a tensor, an array or hashable"):
        kgrad.jit(lambda x: x)(bytearray(2))
    with pytest.raises(TypeError, match="must return tensors"):
        kgrad.jit(lambda: "text")()
    with pytest.raises(ValueError, match="jit_compile='yes'"):
        kgrad.jit(print, jit_compile="yes")


@pytest.mark.parametrize("jit_compile", ["auto", True])
def test_a_layer_that_xla_cannot_run_keeps_it_off(jit_compile, monkeypatch, recwarn):
    if BACKEND == "tensorflow":  # There, "auto" means XLA only beside an accelerator.
        monkeypatch.setattr("kgrad._backend.tensorflow.programs.has_accelerator", lambda: True)
    lookup = keras.layers.IntegerLookup(vocabulary=[5, 7])
    close(kgrad.jit(lambda ids: lookup(ids), jit_compile=jit_compile)(np.array([7, 5])), [2, 1])
    is_warned = any("without XLA" in str(each.message) for each in recwarn)
    assert is_warned == (jit_compile is True and BACKEND != "torch")
