"""A rule that is not kgrad's gives the right second derivative, or an error."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.autodiff import sgd_step
from tests.helpers.models import Applied
from tests.helpers.runtime import BACKEND

X = np.array([[0.5], [1.25]], "float32")


@ops.custom_gradient
def four_squares(x):
    doubled = 2 * x

    def grad(*args, upstream=None):
        return 4 * doubled * (args[0] if upstream is None else upstream)

    return doubled * doubled, grad


@ops.custom_gradient
def straight_through(x):
    return ops.round(x), lambda *args, upstream=None: args[0] if upstream is None else upstream


def second(function):
    return kgrad.hessian(keras.Sequential([keras.Input((1,)), Applied(function)]), X).ravel()


def test_a_value_that_the_rule_keeps_is_differentiated():
    close(second(lambda x: four_squares(x) + x * x), [10, 10])


def test_the_output_follows_the_rule_at_the_second_order():
    close(second(lambda x: ops.square(straight_through(x))), [2, 2])


def test_a_penalty_trains_through_a_value_that_the_rule_keeps():
    net = keras.Sequential(
        [keras.Input((1,)), layers.Dense(1, use_bias=False), Applied(four_squares)]
    )
    net.set_weights([np.full((1, 1), 0.5)])
    model = kgrad.Regularized(net, [kgrad.JacobianNorm(1.0)])
    # The data loss is at its minimum, and the penalty is half the mean of (8 w^2 x)^2.
    (step,), _ = sgd_step(model, X, X**2)
    close(step.item(), 128 * 0.5**3 * np.mean(X**2))


def quantized(mode):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1, "tanh", use_bias=False)])
    model.set_weights([np.array([[1.0], [-0.5]])])
    model.quantize(mode)
    return model


def test_the_hessian_of_an_int8_model():
    w, y = np.array([1.0, -0.5]), np.tanh(0.75)
    found = kgrad.hessian(quantized("int8"), [[1.0, 0.5]])[0, 0]
    close(found, -2 * y * (1 - y * y) * np.outer(w, w), rtol=0.03)  # The weights have 8 bits.


@pytest.mark.parametrize("ask", [kgrad.gradient, kgrad.ops.gradient])
def test_a_float8_model_is_refused(ask):
    with pytest.raises(ValueError, match="float8.*no derivative"):
        ask(quantized("float8"), np.ones((1, 2), "float32"))


def torch_square(style):
    import torch

    def backward(context, upstream):
        (x,) = context.saved_tensors
        if style == "numpy":
            return upstream * upstream.new_tensor(2 * x.detach().cpu().numpy())
        if style == "unrecorded":
            with torch.no_grad():
                return upstream * 2 * x
        return upstream * context.doubled

    def forward(context, x):
        context.save_for_backward(x)
        context.doubled = torch.mul(x, 2, out=torch.empty_like(x)) if style == "out" else 2 * x
        return x * x

    wrap = torch.autograd.function.once_differentiable if style == "once" else lambda f: f
    methods = {"forward": staticmethod(forward), "backward": staticmethod(wrap(backward))}
    return type("Square", (torch.autograd.Function,), methods).apply


@pytest.mark.skipif(BACKEND != "torch", reason="These are torch's own")
@pytest.mark.parametrize("style", ["kept", "numpy", "unrecorded", "once", "out"])
def test_a_function_of_torch(style):
    square = torch_square(style)

    def function(x):
        return x * x if x.is_meta else square(x) + x * x

    close(kgrad.ops.gradient(function, X), 4 * X)
    if style == "kept":
        close(second(function), [4, 4])
    else:
        with pytest.raises(ValueError, match="`Square`.*order 2.*kgrad.custom_gradient"):
            second(function)


@pytest.mark.skipif(BACKEND != "jax", reason="It is JAX's own kind of rule")
def test_a_custom_jvp_in_a_loop_holds_at_the_second_order():
    import jax

    # The rule is not the true derivative, so that it shows when it is dropped.
    tripled = jax.custom_jvp(lambda x: x)
    tripled.defjvp(lambda x, dx: (tripled(*x), 3 * dx[0]))

    def body(x):
        return tripled(x) ** 2 / 2

    def looped(x):
        return ops.fori_loop(0, 1, lambda _, y: body(y), x)

    found = kgrad.ops.gradient(lambda x: kgrad.ops.gradient(looped, x), 2.0)
    close([found, jax.grad(jax.grad(body))(2.0)], [9, 9])
