"""The shortcuts equal the general path, and are taken only where they hold."""

import queue

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import kgrad
from kgrad._core.protocols import Affine
from kgrad._operators.dense_chain import DenseChain
from kgrad._operators.leading_affine import LeadingAffine
from tests.helpers.assertions import close
from tests.helpers.autodiff import compiled_on_jax, native_weight_gradients
from tests.helpers.data import normal
from tests.helpers.models import Subclassed, mlp
from tests.helpers.noise import ignoring

ACTIVATIONS = [None, "tanh", "relu", "gelu", "softplus", "sigmoid", "elu", "silu"]


@st.composite
def chains(draw):
    seed = draw(st.integers(0, 999))
    keras.utils.set_random_seed(seed)
    parts = [keras.Input((draw(st.integers(2, 9)),))]
    for _ in range(draw(st.integers(1, 3))):
        dense = draw(st.sampled_from([layers.Dense, kgrad.Linear]))
        activation, use_bias = draw(st.sampled_from(ACTIVATIONS)), draw(st.booleans())
        parts.append(
            dense(draw(st.integers(2, 4)), activation, use_bias, bias_initializer="random_normal")
        )
        parts += draw(st.sampled_from([[], [layers.Activation("tanh")], [layers.LeakyReLU()]]))
    model = keras.Sequential(parts)
    if draw(st.booleans()):
        model = keras.Model(model.inputs[0], model.outputs[0])
    return model, normal(draw(st.sampled_from([1, 12])), model.input_shape[1], seed=seed)


@ignoring("Model .* has several outputs")
@ignoring("Do not use the `random` module")
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*piecewise linear", "ignore:.*integrated gradients miss")
@settings(max_examples=6)
@given(chain=chains())
def test_values_and_weight_gradients_equal_the_general_path(chain):
    model, x = chain
    assert DenseChain.of(model, ops.convert_to_tensor(x), None) and LeadingAffine.of(
        model, ops.convert_to_tensor(x)
    )
    results = []
    for subject in (model, Subclassed(model)):
        layer = kgrad.Derivatives(
            subject, ("value", "jacobian", "gradient", "laplacian"), columns=[-1, 0]
        )
        penalties = [kgrad.CrossLipschitz(1.0), kgrad.GradientPenalty(1.0)]
        layer.build(x.shape)

        def values(subject=subject, layer=layer, penalties=penalties):
            return [
                kgrad.ops.laplacian(subject, x),
                *layer(x).values(),
                *(p(subject, x) for p in penalties),
            ]

        gradients = native_weight_gradients(
            model, lambda: sum(ops.sum(ops.sin(v)) for v in values())
        )
        attribution = kgrad.integrated_gradients(subject, x, baseline=0.3, steps=4).values
        results.append([compiled_on_jax(values)(), gradients, attribution])
    close(*results, atol=1e-4)


class OwnRule(kgrad.Linear):
    def call(self, inputs):
        return super().call(kgrad.custom_gradient(lambda x: (x, lambda u: -u))(inputs))


def changed(change):
    model = mlp(4, hidden=3)
    change(model.layers[0])
    return model


def hidden_dropout():
    inputs = keras.Input((4,))
    return keras.Model(inputs, layers.Dropout(0.5)(layers.Dense(3)(inputs), training=True))


def skip_connection():
    inputs = keras.Input((4,))
    return keras.Model(inputs, layers.Dense(4, "tanh")(inputs) + inputs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: mlp(4, dense=OwnRule),
        lambda: mlp(4, dense=type("Copy", (keras.layers.Dense, Affine), {})),
        lambda: changed(lambda layer: layer.enable_lora(2)),
        lambda: changed(lambda layer: layer.quantize("int8")),
        lambda: changed(lambda layer: setattr(layer, "call", lambda inputs: inputs[:, :3])),
        lambda: changed(
            lambda layer: setattr(layer, "activity_regularizer", keras.regularizers.L2())
        ),
        lambda: changed(lambda layer: setattr(layer, "dtype_policy", "mixed_float16")),
        lambda: type("Own", (keras.Sequential,), {})([keras.Input((4,)), layers.Dense(3)]),
        skip_connection,
    ],
)
def test_what_is_not_plain_takes_the_general_path(make):
    model, x = make(), ops.ones((2, 4))
    assert DenseChain.of(model, x, False) is None and LeadingAffine.of(model, x) is None


def branching_cnn():
    inputs, shared = keras.Input((6, 5, 2)), layers.Conv2D(2, 3, padding="same", activation="tanh")
    x = shared(layers.ZeroPadding2D(1)(layers.Rescaling(0.5, 0.2)(inputs)))
    body = keras.Model(inputs, layers.Flatten()(shared(x) * x))
    return keras.Sequential([keras.Input((6, 5, 2)), body, layers.Dense(3, "softmax")])


def branching_mlp():
    inputs = keras.Input((6,))
    x = layers.Dense(3, "tanh")(inputs)
    return keras.Model(inputs, layers.Dense(3, "sigmoid")(x) * x)


@pytest.mark.filterwarnings("ignore:.*integrated gradients miss", "ignore:.*sum")
@pytest.mark.parametrize("make", [branching_cnn, branching_mlp])
def test_the_first_affine_map_of_a_branching_network_is_skipped(make):
    model = make()
    x, penalty = normal(3, *model.input_shape[1:]), kgrad.JacobianNorm(1.0)
    assert LeadingAffine.of(model, ops.convert_to_tensor(x))
    results = [
        [
            kgrad.integrated_gradients(subject, x, baseline=0.3, steps=5, batch_size=size).values,
            compiled_on_jax(lambda subject=subject: penalty(subject, x))(),
        ]
        for subject, size in ((model, 2), (Subclassed(model), None))
    ]
    close(*results)


def test_the_layers_before_wrt_run_once():
    calls = queue.SimpleQueue()  # kgrad would see a list change, and start afresh.
    counted = layers.Lambda(lambda x: calls.put(1) or x, output_shape=(4, 2))
    parts = [counted, layers.Conv1D(2, 1, name="maps"), layers.Flatten(), layers.Dense(1)]
    model, x = keras.Sequential([keras.Input((4, 2)), *parts]), normal(3, 4, 2)
    kgrad.jacobian(model, x, wrt="maps")
    before = calls.qsize()
    close(kgrad.gradient(model, x, wrt="maps")[0].ravel(), parts[-1].kernel.numpy()[:, 0])
    assert calls.qsize() == before + 1


@pytest.mark.parametrize("inputs", [3, 7])
def test_the_laplacian_of_few_inputs_and_of_many(inputs):
    model, x = mlp(inputs), normal(5, inputs)
    names, columns = ("jacobian", "laplacian"), [2, 0]
    found, expected = (
        compiled_on_jax(kgrad.Derivatives(subject, names, columns=columns))(x)
        for subject in (model, Subclassed(model))
    )
    close(found, expected)


def test_dropout_and_softmax_end_a_dense_chain():
    model, x = (
        keras.Sequential([keras.Input((4,)), layers.Dense(3, "tanh"), layers.Dropout(0.5)]),
        ops.ones((2, 4)),
    )
    assert [DenseChain.of(model, x, mode) is None for mode in (True, None, False)] == [
        True,
        True,
        False,
    ]
    assert DenseChain.of(mlp(4, head="softmax"), x, False) is None
    assert DenseChain.of(hidden_dropout(), x, False) is None


@pytest.mark.parametrize("jit_compile", [True, False])
def test_the_compiler_can_be_chosen(jit_compile):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1, kernel_initializer="ones")])
    close(kgrad.gradient(model, normal(3, 2), jit_compile=jit_compile), np.ones((3, 2)))
