import keras
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

import kgrad
from tests.helpers.assertions import assert_state, close, state_of
from tests.helpers.autodiff import (
    compiled_on_jax,
    native_gradient,
    native_weight_gradients,
    sgd_step,
)
from tests.helpers.data import LINE_X, LINE_Y, normal
from tests.helpers.models import mlp
from tests.helpers.noise import float64_truncated, ignoring
from tests.helpers.runtime import BACKEND, MODES


@pytest.mark.parametrize(
    ("use_bias", "weights", "loss"), [(False, [53 / 31], 0.5645), (True, [2, -1], 0)]
)
def test_the_line_is_fitted(use_bias, weights, loss):
    half = keras.initializers.Constant(0.5)
    model = keras.Sequential([kgrad.Linear(1, use_bias=use_bias, kernel_initializer=half)])
    model.compile(keras.optimizers.SGD(0.01), "mse", steps_per_execution=1)
    model.fit(
        np.tile(LINE_X, (1000, 1)),
        np.tile(LINE_Y, (1000, 1)),
        batch_size=6,
        shuffle=False,
        verbose=0,
    )
    close([w.item() for w in model.get_weights()], weights, atol=1e-4)
    assert model.evaluate(LINE_X, LINE_Y, verbose=0) == pytest.approx(loss, abs=1e-4)


@float64_truncated
@ignoring("You are using a softmax over axis")
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float32", 1e-5), ("float64", 1e-5), ("mixed_float16", 1e-2), ("mixed_bfloat16", 6e-2)],
)
@given(
    shape=st.lists(st.integers(1, 4), min_size=2, max_size=5),
    units=st.integers(1, 4),
    use_bias=st.booleans(),
    activation=st.sampled_from([None, "tanh", "softmax"]),
)
def test_values_and_gradients_equal_those_of_dense(
    dtype, tolerance, shape, units, use_bias, activation
):
    x, upstream = normal(*shape), normal(*shape[:-1], units, seed=1)
    results, weights = [], [normal(shape[-1], units), normal(units)][: 1 + use_bias]
    for kind in (layers.Dense, kgrad.Linear):
        layer = kind(units, activation, use_bias, dtype=dtype)
        layer.build(shape)
        layer.set_weights(weights)

        def loss(layer=layer):
            return ops.sum(ops.cast(layer(x), "float32") * ops.convert_to_tensor(upstream))

        y, dx = compiled_on_jax(
            lambda v, layer=layer: (layer(v), native_gradient(layer, v, upstream))
        )(x)
        results.append([y, dx, *native_weight_gradients(layer, loss)])
    assert results[0][0].dtype == results[1][0].dtype
    close(results[1], results[0], rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_it_trains_to_the_weights_of_dense(mode):
    trained = []
    for kind in (layers.Dense, kgrad.Linear):
        first = kind(
            4,
            "tanh",
            kernel_initializer=keras.initializers.HeNormal(1),
            bias_initializer="ones",
            kernel_regularizer="l2",
            bias_regularizer="l1",
            activity_regularizer="l2",
            kernel_constraint=keras.constraints.MaxNorm(1.0),
            bias_constraint="non_neg",
        )
        second = kind(2, kernel_initializer=keras.initializers.HeNormal(2))
        model = keras.Sequential([keras.Input((None, 3)), first, second])
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", **MODES[mode])
        model.fit(
            normal(7, 5, 3), normal(7, 5, 2), batch_size=4, epochs=2, shuffle=False, verbose=0
        )
        trained.append(model.get_weights())
    close(*trained)


def test_bad_arguments():
    with pytest.raises(ValueError, match="units=0"):
        kgrad.Linear(0)
    layer = kgrad.Linear(2)
    layer(normal(1, 3))
    with pytest.raises(ValueError, match="axis -1"):
        layer(normal(1, 4))


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2, "lora_alpha": 6}])
@pytest.mark.parametrize("mode", MODES)
def test_the_config_of_dense_gives_a_layer_that_trains_and_saves_alike(mode, lora, tmp_path):
    dense = layers.Dense(4, "tanh", kernel_regularizer="l2", **lora)
    linear, x, y = kgrad.Linear.from_config(dense.get_config()), normal(5, 3), normal(5, 4)
    models = [keras.Sequential([keras.Input((3,)), layer]) for layer in (dense, linear)]
    for model in models:
        model.set_weights([normal(*weight.shape) / 3 for weight in dense.weights])
    assert [w.name for w in linear.trainable_weights] == [w.name for w in dense.trainable_weights]
    close(*(sgd_step(model, x, y, **MODES[mode])[0] for model in models))
    models[1].save(tmp_path / "model.keras")
    close(keras.saving.load_model(tmp_path / "model.keras")(x), models[0](x))


def test_lora_can_be_enabled_later_and_quantising_changes_nothing():
    model, x = mlp(dense=kgrad.Linear), normal(4, 3)
    model.layers[0].enable_lora(2, b_initializer="ones")
    assert kgrad.check_gradients(model, x).passed
    before = state_of(model)
    with pytest.raises(NotImplementedError, match="`Dense`"):
        model.layers[1].quantize("int8")
    with pytest.raises(ValueError, match="enabled already"):
        model.layers[0].enable_lora(2)
    assert_state(model, before)


@pytest.mark.skipif(BACKEND == "torch", reason="Keras has no sparse tensors on torch")
def test_sparse_inputs_train_as_with_dense():
    x, y, updates = scipy.sparse.csr_matrix(np.maximum(normal(6, 3), 0)), normal(6, 2), []
    for dense in (layers.Dense, kgrad.Linear):
        model = keras.Sequential(
            [keras.Input((3,), sparse=True), dense(2, kernel_initializer="ones")]
        )
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(x, y, shuffle=False, verbose=0)
        updates.append(model.get_weights())
    close(*updates)
