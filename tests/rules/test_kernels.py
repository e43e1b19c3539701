"""A rule around a kernel that autodiff cannot follow: Pallas on JAX, raw memory on torch."""

import ctypes

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close
from tests.helpers.data import normal
from tests.helpers.runtime import BACKEND

pytestmark = pytest.mark.skipif(
    BACKEND == "tensorflow", reason="Its kernels are ops like any other"
)
X = normal(4, 3)


def kernel(x):
    """The exponential."""
    if BACKEND == "jax":
        import jax
        from jax.experimental import pallas

        def body(source, result):
            result[...] = jax.numpy.exp(source[...])

        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(body, out_shape=shape, interpret=True)(x)
    if x.is_meta:
        return x
    on_host = x.cpu().contiguous()
    result = on_host.new_empty(x.shape)
    # Triton also gets the addresses of its tensors.
    source, target = (
        np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(each.data_ptr()))
        for each in (on_host, result)
    )
    np.exp(source, out=target)
    return result.to(x.device)


@kgrad.custom_gradient
def with_outputs(x):
    return kernel(x), lambda upstream, outputs: upstream * outputs


@kgrad.custom_gradient
def with_forward_value(x):
    y = kernel(x)
    return y, lambda upstream: upstream * y


@kgrad.custom_gradient
def with_backward_kernel(x):
    return kernel(x), lambda upstream: upstream * kernel(x)


def second(f):
    return kgrad.ops.gradient(lambda x: kgrad.ops.gradient(f, x), X)


@pytest.mark.parametrize("f", [with_outputs, with_forward_value, with_backward_kernel])
def test_the_first_derivative_in_a_query_and_in_fit(f):
    dense = layers.Dense(3, use_bias=False, kernel_initializer="identity")
    model = keras.Sequential([keras.Input((3,)), dense, layers.Lambda(f, (3,))])
    close(kgrad.gradient(model, X), np.exp(X))
    model.compile(keras.optimizers.SGD(1.0), lambda y, y_pred: ops.sum(y_pred, -1))
    model.train_on_batch(X, X)
    close(dense.kernel.numpy(), np.eye(3) - X.T @ np.exp(X) / 4)


def test_a_second_derivative_is_right_or_refused():
    close(second(with_outputs), np.exp(X))
    for f in (with_forward_value, with_backward_kernel):
        with pytest.raises(NotImplementedError, match="kernel"):
            second(f)


@pytest.mark.skipif(BACKEND != "jax", reason="These are JAX's transforms")
def test_a_kernel_that_is_compiled_or_rematerialised():
    import jax

    compiled = jax.jit(kernel)
    compiled(X)
    f = kgrad.custom_gradient(lambda x: (compiled(x), lambda up, outputs: up * outputs))
    close(second(f), np.exp(X))
    close(jax.grad(lambda x: jax.jit(keras.remat(with_forward_value))(x).sum())(X), np.exp(X))
