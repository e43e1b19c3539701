"""Other weights reach all of a model and end with their scope. An extra pass leaves no trace."""

import threading

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.optimizers import SGD

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import native_gradient
from tests.helpers.data import normal
from tests.helpers.models import mlp
from tests.helpers.runtime import BACKEND
from tests.helpers.trainers import QUIET, X, Y, twins


def only(backend):
    return pytest.mark.skipif(backend != BACKEND, reason=f"This is code for {backend}")


def doubled(model):
    return kgrad.ops.using_weights(model, [2 * w.numpy() for w in model.trainable_weights])


def around(layer):
    return keras.Sequential([keras.Input((3,)), layers.Dense(3, "tanh"), layer, layers.Dense(2)])


def after_a_step(model, net, x=X):
    model.compile(SGD(1.0), "mse")
    model.fit(x, Y, batch_size=len(x), **QUIET)
    return net.get_weights()


@pytest.mark.parametrize("jit_compile", ["auto", False, True])
def test_a_query_sees_the_weights_of_a_scope_and_does_not_keep_them(jit_compile):
    model, twin = twins()
    twin.set_weights([2 * weight for weight in twin.get_weights()])
    upstream = normal(*Y.shape)
    for _ in range(2):
        with doubled(model):
            inside = kgrad.gradient(model, X, upstream=upstream, jit_compile=jit_compile)
        close(inside, native_gradient(twin, X, upstream))
        outside = kgrad.gradient(model, X, upstream=upstream, jit_compile=jit_compile)
        close(outside, native_gradient(model, X, upstream))


@pytest.mark.parametrize("wrap", [lambda net: net, kgrad.ModelTrainer])
def test_predict_and_evaluate_see_a_scope_and_keep_the_weights(wrap):
    net, twin = twins()
    model, before = wrap(net), net.get_weights()
    model.compile("sgd", "mse")
    twin.set_weights([2 * weight for weight in before])
    with doubled(net):
        close(model.predict(X, verbose=0), twin(X))
        close(model.evaluate(X, Y, verbose=0), np.mean((to_numpy(twin(X)) - Y) ** 2))
    close(net.get_weights(), before)
    close(model.predict(X, verbose=0), net(X))


def test_a_refused_fit_of_a_stock_model_keeps_the_weights():
    class Refusing(keras.Layer):
        def call(self, x, training=False):
            if training:
                raise ValueError("Refused.")
            return x

    model = around(Refusing())
    kgrad.gradient(model, X)
    model.set_weights([weight + 1 for weight in model.get_weights()])
    before = model.get_weights()
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="Refused"):
        model.fit(X, Y, **QUIET)
    close(model.get_weights(), before)


class Block(keras.Layer):
    def __init__(self, recomputes):
        super().__init__()
        self.recomputes, self.dense = recomputes, layers.Dense(4, "tanh")
        self.wrapped = keras.remat(self.dense.call)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        if self.recomputes == "from the start":
            return self.wrapped(x)
        return (keras.remat(self.dense.call) if self.recomputes else self.dense.call)(x)


@pytest.mark.parametrize("when", ["in the call", "from the start"])
def test_other_weights_reach_the_backward_pass_of_remat(when):
    results = []
    for recomputes in (when, None):
        keras.utils.set_random_seed(0)
        net = around(Block(recomputes))
        results.append(after_a_step(kgrad.SharpnessAware(net, rho=0.5), net))
    close(*results)


def test_both_passes_start_from_one_state_of_an_rnn():
    net, twin = twins(
        lambda: keras.Sequential(
            [keras.Input((3, 1), batch_size=11), layers.LSTM(2, stateful=True)]
        )
    )
    x = X[..., None]
    twin(x)
    states = [state.numpy() for state in twin.layers[0].states]
    twin.layers[0].reset_state()
    close(after_a_step(kgrad.SharpnessAware(net, rho=0), net, x), after_a_step(twin, twin, x))
    close(net.layers[0].states, states)


def test_a_repeated_call_draws_the_same_and_moves_the_seed_once():
    dropout, twin = twins(lambda: layers.Dropout(0.5, seed=3))

    def both(x):
        draw = kgrad.ops.repeatable(lambda: dropout(x, training=True))
        return draw(), draw()

    for run in (both, kgrad.jit(both), both):
        close(run(X), [twin(X, training=True)] * 2)


@pytest.mark.skipif(not hasattr(keras.optimizers, "ScheduleFreeAdamW"), reason="an older Keras")
def test_what_an_optimizer_assigns_as_it_builds_is_kept():
    results = []
    for wrap, net in zip((kgrad.jit, lambda f: f), twins()):
        optimizer = keras.optimizers.ScheduleFreeAdamW(0.01)

        def step(x, net=net, optimizer=optimizer):
            _, gradients = kgrad.ops.value_and_weight_gradient(lambda: ops.mean(net(x) ** 2), net)
            optimizer.apply(gradients, net.trainable_weights)

        wrap(step)(X)
        results.append(net.get_weights())
    close(*results)


@only("torch")
@pytest.mark.parametrize("wrap", [kgrad.ModelTrainer, kgrad.SharpnessAware])
def test_the_buffers_of_a_torch_module_move_once(wrap):
    import torch

    norms = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)
    modules = iter(norms)
    net, twin = twins(
        lambda: around(layers.TorchModuleWrapper(next(modules), output_shape=(None, 3)))
    )
    after_a_step(wrap(net), net)
    twin(X, training=True)
    assert int(norms[0].num_batches_tracked) == 1
    close(norms[0].running_mean, norms[1].running_mean)


@only("torch")
def test_a_hook_runs_at_every_call():
    model, calls = mlp(), []
    for _ in range(40):
        kgrad.gradient(model, X)
    model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    for _ in range(40):
        calls.clear()
        kgrad.gradient(model, X)
        assert calls


@only("tensorflow")
def test_a_scope_reaches_a_tf_function_and_leaves_other_threads_their_graphs():
    import tensorflow as tf

    w, eager = keras.Variable(1.0), []
    read = tf.function(lambda: w * 1)
    other = threading.Thread(target=tf.function(lambda: eager.append(tf.executing_eagerly())))
    with kgrad.ops.using_weights([w], [2.0]):
        other.start()
        other.join()
        close(read(), 2)
    close(read(), 1)
    assert eager == [False]


@only("jax")
def test_a_correction_applies_under_another_library_s_wrapper(monkeypatch):
    import jax.numpy as jnp

    original = jnp.ldexp
    monkeypatch.setattr(jnp, "ldexp", lambda *args: original(*args))
    close(kgrad.ops.gradient(lambda x: jnp.ldexp(x, 3), 0.0), 8)


@pytest.mark.parametrize("wrap", [kgrad.ModelTrainer, lambda net: kgrad.Regularized(net, [])])
def test_fit_with_other_weights_in_place_is_refused(wrap):
    net, twin = twins()
    model = wrap(net)
    model.compile("sgd", "mse")
    zeros = [0 * weight for weight in net.get_weights()]
    with pytest.raises(ValueError, match="`using_weights`"), kgrad.ops.using_weights(net, zeros):
        model.fit(X, Y, **QUIET)
    close(net.get_weights(), twin.get_weights())
