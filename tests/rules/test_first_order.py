"""`custom_gradient(order=1)`: right first derivatives, nothing kept, and no second."""

import gc
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from examples.reversible import Reversible, network
from tests.helpers.assertions import close
from tests.helpers.autodiff import compiled
from tests.helpers.runtime import BACKEND, MODES

RANDOM = np.random.default_rng(0)
X, UPSTREAM = RANDOM.normal(size=(2, 5, 3)).astype("float32")


@kgrad.custom_gradient(order=1)
def sine(x):
    return ops.sin(x), lambda upstream: upstream * ops.cos(x)


@kgrad.custom_gradient(order=1)
def triple(x):
    return 3 * x, lambda upstream: 3 * upstream


def in_mode(mode, function):
    return function if mode == "eager" else compiled(function, xla=mode == "xla")


class Plain(Reversible):
    def call(self, a, b):
        return self.run(a, b)


@pytest.mark.parametrize("mode", MODES)
def test_first_derivatives_in_both_directions(mode):
    def derivatives(x):
        wide = kgrad.ops.jacobian(lambda x: sine(x[:, :1] * ops.arange(4.0)), x[:, :1])
        return kgrad.ops.gradient(sine, x, UPSTREAM), kgrad.ops.jvp(sine, x, UPSTREAM)[1], wide

    gradient, change, wide = in_mode(mode, derivatives)(ops.convert_to_tensor(X))
    close(gradient, UPSTREAM * np.cos(X))
    close(change, UPSTREAM * np.cos(X))
    close(wide[..., 0], np.arange(4) * np.cos(X[:, :1] * np.arange(4)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "f",
    [sine, lambda x: triple(x) ** 2, lambda x: sine(x) + x**3],
    ids=["own", "upstream", "beside"],
)
def test_a_second_derivative_names_the_keyword(mode, f):
    with pytest.raises(NotImplementedError, match="function `.*` is declared `order=1`"):
        in_mode(mode, lambda x: kgrad.ops.hvp(f, x, UPSTREAM))(ops.convert_to_tensor(X))


def test_a_second_derivative_after_the_rule_is_given():
    stack = [layers.Lambda(sine, name="first"), layers.Lambda(lambda x: x**3)]
    model = keras.Sequential([keras.Input((3,)), *stack])
    close(kgrad.hvp(model, X, UPSTREAM, wrt="first", target="sum"), 6 * np.sin(X) * UPSTREAM)


def test_a_penalty_is_refused():
    net = keras.Sequential([keras.Input((3,)), layers.Dense(2), layers.Lambda(sine)])
    model, before = kgrad.Regularized(net, [kgrad.JacobianNorm(1.0)]), net.get_weights()
    model.compile("sgd", "mse")
    with pytest.raises(NotImplementedError, match="`order=1`"):
        model.fit(X, X[:, :2], verbose=0)
    if BACKEND != "jax":  # There, stock `fit` keeps the weights after any error.
        close(net.get_weights(), before)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_reversible_stack_trains_as_autodiff_does(mode, policy):
    keras.config.set_dtype_policy(policy)
    ours, plain = (network(3, 4, 3, kind) for kind in (Reversible, Plain))
    plain.set_weights(start := ours.get_weights())
    y = RANDOM.normal(size=(5, 10))
    for model in (ours, plain):
        model.compile(keras.optimizers.SGD(0.1), "mse", **MODES[mode])
        model.fit(X, y, epochs=2, shuffle=False, verbose=0)
    updates = [[w - s for w, s in zip(model.get_weights(), start)] for model in (ours, plain)]
    close(*updates, atol=1e-6 if policy == "float32" else 3e-3)
    if policy == "float32":
        close(kgrad.gradient(ours, X, target=1), kgrad.gradient(plain, X, target=1))


def test_the_checker_finds_a_wrong_one():
    @kgrad.custom_gradient(order=1)
    def wrong(x):
        return ops.sin(x), lambda upstream: 1.01 * upstream * ops.cos(x)

    assert kgrad.check_gradients(sine, X).passed
    assert kgrad.check_gradients(wrong, X, raise_on_failure=False).failures == ["x"]
    with pytest.raises(NotImplementedError, match="`order=1`"):
        kgrad.check_gradients(sine, X, order=2)


def test_it_keeps_only_what_the_rule_closes_over():
    seen = []

    @kgrad.custom_gradient(order=1)
    def double(x):
        seen.append(weakref.ref(inner := ops.tanh(x)))
        return 2 * x + 0 * inner * inner, lambda upstream: 2 * upstream

    def f(x):
        for _ in range(3):
            seen.append(weakref.ref(x := double(x)))
        return triple(x)

    _, pullback = kgrad.ops.vjp(f, X)
    gc.collect()
    assert [reference() for reference in seen] == [None] * 6
    close(pullback(UPSTREAM), 24 * UPSTREAM)


def test_state_moves_once_and_the_rule_draws_the_same_mask():
    class Noisy(keras.Layer):
        def __init__(self):
            super().__init__()
            self.dropout, self.calls = (
                layers.Dropout(0.5, seed=1),
                keras.Variable(0, dtype="int32", trainable=False),
            )

        @kgrad.custom_gradient(order=1)
        def call(self, x):
            self.calls.assign_add(1)
            return self.dropout(x, training=True), lambda up: self.dropout(up, training=True)

        def build(self, shape):
            pass

    layer = Noisy()
    y, gradient = kgrad.ops.value_and_gradient(layer, np.ones((8, 5), "float32"))
    close(gradient, y)
    assert layer.calls.numpy() == 1


def test_a_loss_inside_is_refused():
    stack = Reversible([layers.Dense(3, activity_regularizer="l2")])
    with pytest.raises(ValueError, match="would train nothing"):
        stack(X, X)


@pytest.mark.parametrize("order", [0, 2, True, "1"])
def test_other_orders_are_refused(order):
    with pytest.raises(ValueError, match="`order` must be 1"):
        kgrad.custom_gradient(order=order)


@pytest.mark.skipif(BACKEND != "jax", reason="These are JAX's transforms")
@pytest.mark.parametrize("x", [2.0, np.float32(2)])
def test_a_second_derivative_by_jax_itself_is_refused(x):
    import jax

    def f(x):
        return sine(x) + x * x

    close(jax.grad(f)(x), np.cos(2) + 4)
    for second in (jax.grad(jax.grad(f)), jax.hessian(f), jax.jit(jax.grad(jax.grad(f)))):
        with pytest.raises((NotImplementedError, TypeError), match="order=1|forward-mode"):
            second(x)
