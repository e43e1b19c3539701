"""Host code in a model."""

import functools

import keras
import numpy as np
import pytest
import scipy.special
from keras import layers, ops

import kgrad
from kgrad.ops import numpy_function
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import compiled, native_gradient, sgd_step
from tests.helpers.data import normal
from tests.helpers.models import Applied
from tests.helpers.runtime import BACKEND, MODES

X = np.abs(normal(4, 3))
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])


@kgrad.custom_gradient
def j1(x):
    slope = functools.partial(scipy.special.jvp, 1)
    return numpy_function(scipy.special.j1, x), lambda upstream: upstream * numpy_function(slope, x)


@kgrad.custom_gradient
def j0(x):
    return numpy_function(scipy.special.j0, x), lambda upstream: -upstream * j1(x)


def bessel_model(function=j0):
    return keras.Sequential(
        [keras.Input((3,)), layers.Dense(2, use_bias=False, name="dense"), Applied(function)]
    )


@both_ways
def test_several_arguments_and_results(wrap):
    def host(parts, power, ids):
        return {
            "sum": (parts["x"] ** power).sum(1, dtype="float64"),
            "more": (parts["x"].argmax(1), ids[:, None] > 1),
        }

    def f(x, ids):
        like = {
            "sum": x[:, 0],
            "more": [keras.KerasTensor((None,), "int32"), keras.KerasTensor((None, 1), "bool")],
        }
        return numpy_function(host, {"x": x}, 2, ids, like=like)

    result = wrap(f)(ops.convert_to_tensor(X), ops.arange(4))
    close(result, {"sum": (X**2).sum(1), "more": [X.argmax(1), np.arange(4)[:, None] > 1]})
    assert [keras.backend.standardize_dtype(y.dtype) for y in keras.tree.flatten(result)] == [
        "int32",
        "bool",
        "float32",
    ]


@pytest.mark.parametrize("mode", ["default", "eager"])
def test_fit_evaluate_and_predict(mode):
    model, y = bessel_model(), normal(4, 2)
    z = X @ model.get_weights()[0]
    errors = scipy.special.j0(z) - y
    gradient, logs = sgd_step(model, X, y, **MODES.get(mode, {}))
    close(
        [gradient, logs["loss"]], [[X.T @ (-errors * scipy.special.j1(z)) / 4], np.mean(errors**2)]
    )
    now = scipy.special.j0(X @ model.get_weights()[0])
    close(model.predict(X, batch_size=3, verbose=0), now)
    close(model.evaluate(X, y, batch_size=3, verbose=0), np.mean((now - y) ** 2))


def test_queries_and_the_checker_to_second_order():
    model, v = bessel_model(), normal(4, 3, seed=1)
    (kernel,) = model.get_weights()
    jacobian, hessian = (scipy.special.jvp(0, X @ kernel, order) for order in (1, 2))
    jacobian, hessian = (
        jacobian[..., None] * kernel.T,
        np.einsum("nk,ik,jk->nkij", hessian, kernel, kernel),
    )
    close(kgrad.jacobian(model, X), jacobian)
    close(kgrad.jvp(model, X, v), np.einsum("nki,ni->nk", jacobian, v))
    close(kgrad.hessian(model, X), hessian)
    close(kgrad.JacobianNorm(1.0)(model, X), np.square(jacobian).sum() / 8)
    close(
        kgrad.integrated_gradients(model, X, target=0).values.sum(1),
        scipy.special.j0(X @ kernel)[:, 0] - 1,
    )
    assert kgrad.check_gradients(j0, X, order=2).passed


def test_a_rule_that_sends_its_upstream_to_the_host():
    def backward(upstream):
        return numpy_function(lambda u: u.sum(1, keepdims=True), upstream, like=upstream[:, :1])

    @kgrad.custom_gradient
    def spread(x):
        return numpy_function(
            lambda a: np.tile(a, 3), x, like=keras.KerasTensor((None, 3))
        ), backward

    model = keras.Sequential([keras.Input((1,)), Applied(spread)])
    close(kgrad.jacobian(model, X[:, :1]), np.ones((4, 3, 1)))
    close(kgrad.jvp(model, X[:, :1], 2.0), np.full((4, 3), 2))


@both_ways
def test_the_first_order_that_is_not_covered_is_an_error(wrap):
    def bare(x):
        return x + numpy_function(np.sin, x)

    x = ops.convert_to_tensor(X)
    for ask in (
        lambda: wrap(lambda x: kgrad.ops.gradient(bare, x))(x),
        lambda: wrap(lambda x: native_gradient(bare, x))(x),
        lambda: wrap(lambda x: kgrad.ops.hvp(lambda x: j1(x) + x**3, x, 1.0))(x),
        lambda: kgrad.gradient(bessel_model(bare), X),
        lambda: sgd_step(bessel_model(bare), X, X[:, :2]),
    ):
        with pytest.raises(NotImplementedError, match="custom_gradient"):
            ask()
    after = keras.Sequential(
        [keras.Input((3,)), Applied(bare), Applied(j0, name="after"), layers.Rescaling(2.0)]
    )
    close(kgrad.gradient(after, X, wrt="after"), 2)


@both_ways
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: {}["the solver diverged"], "the solver diverged"),
        (lambda x: x.T, r"shape \(4, 3\) of float32. Received: shape \(3, 4\)"),
        (lambda x: x * 1j, "complex"),
        (lambda x: (x, x), "structure of `like`"),
    ],
)
def test_errors_reach_the_user(function, message, wrap):
    with pytest.raises(Exception, match=message):
        to_numpy(wrap(lambda x: numpy_function(function, x))(ops.convert_to_tensor(X)))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="The others can call the host when compiled")
def test_xla_is_refused_with_its_reason():
    with pytest.raises(ValueError, match="jit_compile=False"):
        sgd_step(bessel_model(), X, X[:, :2], jit_compile=True)


@pytest.mark.skipif(BACKEND == "torch", reason="Keras exports no SavedModel from torch")
def test_a_model_that_needs_python_is_not_exported(tmp_path):
    with pytest.raises(ValueError, match="calls NumPy or Python"):
        kgrad.export(bessel_model(), tmp_path / "saved")
    assert not list(tmp_path.iterdir())
