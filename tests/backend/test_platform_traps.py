"""Stock layers and precisions on which the frameworks fail, often silently."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import compiled, compiled_on_jax, native_jacobian
from tests.helpers.data import normal
from tests.helpers.models import mlp
from tests.helpers.noise import float64_truncated
from tests.helpers.runtime import BACKEND

STEPS, IMAGE = (3, 2), (4, 2, 1)
LAYERS = {
    "bilinear": (lambda x: layers.UpSampling2D(interpolation="bilinear")(x), IMAGE),
    "bicubic": (lambda x: layers.UpSampling2D(interpolation="bicubic")(x), IMAGE),
    "attention": (lambda x: layers.MultiHeadAttention(2, 2)(x, x), STEPS),
    "lstm": (lambda x: layers.LSTM(2)(x), STEPS),
    "gru": (lambda x: layers.GRU(2, return_sequences=True)(x), STEPS),
    "convolution and max pooling": (
        lambda x: layers.MaxPooling2D()(layers.Conv2D(2, 2, padding="same")(x)),
        IMAGE,
    ),
    "average pooling": (lambda x: layers.AveragePooling2D(2)(x), IMAGE),
    "normalisation": (
        lambda x: layers.BatchNormalization()(layers.LayerNormalization(axis=(1, 2))(x)),
        STEPS,
    ),
}


def around(name, outputs=2):
    apply, shape = LAYERS[name]
    inputs = keras.Input(shape)
    hidden = layers.Flatten()(ops.tanh(apply(inputs)))
    return keras.Model(inputs, layers.Dense(outputs, "tanh")(hidden)), normal(2, *shape)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_every_operator_agrees_with_autodiff_and_differences(name):
    model, x = around(name)
    size, v = x[0].size, normal(*x.shape, seed=1)
    reference = compiled_on_jax(lambda point: native_jacobian(model, point, 2))
    # Central differences of the native Jacobian, along every axis at once.
    shifts = 4e-3 * np.eye(size, dtype="float32").reshape(size, 1, *x.shape[1:])
    points = np.concatenate([x[None], x + shifts, x - shifts]).reshape(-1, *x.shape[1:])
    jacobians = to_numpy(reference(points)).reshape(-1, 2, 2, size)
    hessian = np.moveaxis(jacobians[1 : 1 + size] - jacobians[1 + size :], 0, -1) / 8e-3
    assert np.abs(hessian).max() > 0.01

    close(kgrad.jacobian(model, x).reshape(2, 2, size), jacobians[0])
    close(kgrad.jvp(model, x, v), np.einsum("nki,ni->nk", jacobians[0], v.reshape(2, -1)))
    close(kgrad.hessian(model, x).reshape(hessian.shape), hessian, atol=3e-4)
    close(kgrad.laplacian(model, x), np.einsum("nkii->nk", hessian), atol=1e-3)
    close(
        kgrad.hvp(model, x, v).reshape(2, -1),
        np.einsum("nkij,nj->ni", hessian, v.reshape(2, -1)),
        atol=1e-3,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_recurrent_jacobian_under_xla(name):
    model, x = around(name, outputs=3)
    close(kgrad.jacobian(model, x, jit_compile=True), native_jacobian(model, x, 3))


def test_xla_does_not_recompile_a_step_on_a_jacobian():
    model = mlp(6, 3, activation="relu")

    def step(x):
        return kgrad.ops.gradient(lambda z: kgrad.ops.jacobian(model, z) ** 2 * ops.sum(z), x)

    function = compiled(step, xla=True)
    first, second = (ops.convert_to_tensor(normal(4, 6, seed=seed)) for seed in (0, 1))
    close(function(second), step(second))
    if BACKEND == "tensorflow":  # Values that are baked in would show in the compiled code.
        assert len({function.experimental_get_compiler_ir(x)("hlo") for x in (first, second)}) == 1
    elif BACKEND == "jax":
        function(first)
        assert function._cache_size() == 1


@float64_truncated
def test_float64_is_real_or_refused():
    model = keras.Sequential(
        [keras.Input((1,), dtype="float64"), layers.Dense(1, dtype="float64", name="precise")]
    )
    model.set_weights([np.array([[1 + 1e-12]]), np.zeros(1)])
    if BACKEND == "tensorflow":
        assert kgrad.gradient(model, [[1.0]]).item() == 1 + 1e-12
    else:
        with pytest.raises(ValueError, match="'precise' asks for float64"):
            kgrad.gradient(model, [[1.0]])


def test_an_int8_layer_as_wrt():
    model, x = mlp(), normal(4, 3)
    model.layers[0].quantize("int8")
    close(
        kgrad.gradient(model, x, wrt="hidden"),
        np.tile(model.layers[1].kernel.numpy().sum(1), (4, 1)),
    )
