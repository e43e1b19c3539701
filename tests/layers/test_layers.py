"""One harness that takes every kgrad layer through every mode."""

import json

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from tests.helpers.assertions import close, to_numpy
from tests.helpers.autodiff import (
    compiled_on_jax,
    native_gradient,
    native_weight_gradients,
    sgd_step,
)
from tests.helpers.data import normal
from tests.helpers.layer_cases import CASES, WIDTH, X, built, only
from tests.helpers.noise import mask_not_passed_on
from tests.helpers.runtime import BACKEND, MODES


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def expectations(case, layer):
    """The output, targets, and the weight gradients of the model under mean squared error."""
    weights = [weight.numpy() for weight in layer.trainable_weights]
    y = case.forward(X, weights)
    targets = normal(*y.shape)
    dx, *of_weights = case.backward(X, weights, 2 * (y - targets) / y.size)
    return y, targets, [np.einsum("nti,ntj->ij", X, dx), *of_weights]


def test_every_layer_has_a_case():
    assert {name.split()[0] for name in CASES} == set(kgrad.layers.__all__)


def test_values_and_gradients_match_closed_forms(case):
    model, layer = built(case)
    weights = [weight.numpy() for weight in layer.trainable_weights]
    y = case.forward(X, weights)
    upstream = normal(*y.shape, seed=1)
    dx, *of_weights = case.backward(X, weights, upstream)
    close(
        compiled_on_jax(lambda x: (only(layer(x)), native_gradient(model, x, upstream)))(X), (y, dx)
    )
    close(kgrad.gradient(model, X, upstream=upstream), dx)
    close(
        native_weight_gradients(model, lambda: ops.sum(ops.multiply(model(X), upstream)))[1:],
        of_weights,
    )
    assert model.output_shape == (None, None, y.shape[-1])


@pytest.mark.slow
def test_the_checker_passes(case):
    _, layer = built(case)
    reference = case.reference and (lambda x: case.reference(layer, x))
    assert kgrad.check_gradients(layer, X, reference=reference).passed


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*loss scaling")
@pytest.mark.parametrize(
    ("mode", "policy"), [*((mode, "float32") for mode in MODES), (list(MODES)[-1], "mixed_float16")]
)
def test_fit_evaluate_and_predict(case, mode, policy):
    keras.config.set_dtype_policy(policy)
    tolerance = {} if policy == "float32" else {"rtol": 1e-2, "atol": 1e-2}
    model, layer = built(case)
    y, targets, gradients = expectations(case, layer)
    model.compile("sgd", "mse", **MODES[mode])
    close(model.predict(X, verbose=0), y, **tolerance)
    close(model.evaluate(X, targets, verbose=0), np.mean((y - targets) ** 2), **tolerance)
    close(
        sgd_step(model, X, targets, auto_scale_loss=False, **MODES[mode])[0], gradients, **tolerance
    )


@mask_not_passed_on
def test_masks_pass_through(case):
    layer, inputs = case.make(), keras.Input((4, WIDTH))
    hidden = layer(layers.Masking(7.0)(inputs))
    case.prepare(layer)
    model = keras.Model(inputs, layers.GlobalAveragePooling1D()(only(hidden)))
    padded = np.concatenate([X[:, :2], np.full_like(X[:, 2:], 7)], axis=1)
    weights = [weight.numpy() for weight in layer.trainable_weights]
    close(model.predict(padded, verbose=0), case.forward(X[:, :2], weights).mean(1))


@pytest.mark.slow
def test_configs_and_keras_files_round_trip(case, tmp_path):
    model, layer = built(case)
    config = json.loads(json.dumps(layer.get_config()))
    assert type(layer).from_config(config).get_config().keys() == config.keys()
    model.save(tmp_path / "model.keras")
    _, targets, gradients = expectations(case, layer)
    close(sgd_step(keras.saving.load_model(tmp_path / "model.keras"), X, targets)[0], gradients)


@pytest.mark.slow
@pytest.mark.skipif(BACKEND == "torch", reason="Keras exports no SavedModel from torch")
def test_the_rule_survives_export_and_fine_tuning(case, tmp_path):
    import tensorflow as tf

    model, layer = built(case)
    y, targets, gradients = expectations(case, layer)
    model.export(tmp_path / "saved", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "saved")
    with tf.GradientTape() as tape:
        served = loaded.serve(X)
        loss = tf.reduce_mean((served - targets) ** 2)
    close(served.numpy(), y)
    close([g.numpy() for g in tape.gradient(loss, list(loaded.trainable_variables))], gradients)
    if BACKEND == "tensorflow":  # `TFSMLayer` exists only there; `tests/export` covers JAX's.
        tuned = keras.Sequential([keras.layers.TFSMLayer(str(tmp_path / "saved"))])
        close(sgd_step(tuned, X, targets)[0], gradients)


@pytest.mark.parametrize(
    ("make", "slopes"),
    [
        (kgrad.GradientReversal, [0, -1, -2]),
        (lambda: kgrad.GradientClip(value=0.25), [0, 0.25, 0.5]),
    ],
)
@pytest.mark.parametrize("mode", MODES)
def test_a_callback_schedules_the_factor(make, slopes, mode):
    layer, seen = make(), []
    model = keras.Sequential([layers.Dense(1, use_bias=False, kernel_initializer="zeros"), layer])

    class Schedule(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            self.model.layers[1].factor = batch

        def on_train_batch_end(self, batch, logs=None):
            seen.append(self.model.get_weights()[0].item())

    model.compile(keras.optimizers.SGD(1.0), lambda _, y: y, **MODES[mode])
    model.fit(np.ones((3, 1)), np.ones(3), batch_size=1, callbacks=[Schedule()], verbose=0)
    close(-np.diff([0, *seen]), np.array(slopes))
    assert layer.get_config()["factor"] == 2


def test_a_change_of_factor_that_fit_would_lose_is_refused():
    layer = kgrad.GradientScale(1.0)
    model = keras.Sequential([layers.Dense(1), layer])
    model.compile("sgd", "mse")
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: layer.factor.assign(batch)
    )
    try:
        model.fit(np.ones((3, 1)), np.ones(3), batch_size=1, callbacks=[callback], verbose=0)
    except RuntimeError as error:
        assert BACKEND == "jax" and "read `self.model` first" in str(error)
    else:
        close(layer.factor.numpy(), 2)


def test_huge_gradients_keep_their_direction():
    upstream = np.array([[3e30, 4e30], [0, 0], [0.3, 0.4]], "float32")
    close(
        native_gradient(kgrad.GradientClip(norm=1.0), 0 * upstream, upstream),
        np.array([[0.6, 0.8], [0, 0], [0.3, 0.4]]),
    )


def test_straight_through_is_exact_where_the_usual_trick_is_not():
    x = np.array([[1e8, -3e7, 0.0, 1e-30]], "float32")
    assert to_numpy(kgrad.StraightThrough("sign")(x)).tolist() == [[1, -1, 1, 1]]


def test_the_quantizer_on_the_worked_example():
    layer, v = (
        kgrad.LearnedStepQuantizer(2, signed=False),
        np.array([[-1, 0.4, 0.6, 2.4, 5]], "float32"),
    )
    close(layer(v), np.array([[0, 0, 1, 2, 3]]))
    close(native_gradient(layer, v), np.array([[0, 1, 1, 1, 0]]))
    of_step = [native_weight_gradients(layer, lambda i=i: layer(v)[0, i])[0] for i in range(5)]
    close(np.array(of_step) * np.sqrt(5 * 3), np.array([0, -0.4, 0.4, -0.4, 3]))


@pytest.mark.parametrize("mode", MODES)
def test_the_first_training_batch_sets_the_step_once(mode):
    layer, x = kgrad.LearnedStepQuantizer(3, axis=-1), normal(8, 2)
    model = keras.Sequential([keras.Input((2,)), layer])
    model.compile(keras.optimizers.SGD(0.0), "mse", **MODES[mode])
    model.predict(x, verbose=0)
    close(layer.step, np.ones(2))
    model.fit(x, x, batch_size=4, shuffle=False, verbose=0)
    close(layer.step, 2 * np.abs(x[:4]).mean(0) / np.sqrt(3))
    layer.step_change.assign(-3 * to_numpy(layer.step))
    assert (to_numpy(layer.step) > 0).all()


@pytest.mark.parametrize("mode", MODES)
def test_a_quantized_kernel_has_no_batch_axis(mode):
    class Quantized(layers.Dense):
        def __init__(self):
            super().__init__(2, use_bias=False)
            self.quantizer = kgrad.LearnedStepQuantizer(3)

        def call(self, inputs):
            return ops.matmul(inputs, self.quantizer(self.kernel))

    model, x, y = keras.Sequential([keras.Input((3,)), Quantized()]), normal(4, 3), normal(4, 2)
    model(x)
    kernel = model.layers[0].kernel.numpy()
    step = 2 * np.abs(kernel).mean() / np.sqrt(3)
    levels = np.round(kernel / step)
    upstream = x.T @ (2 * (x @ levels * step - y) / y.size)
    of_step = np.sum(upstream * (levels - kernel / step)) / np.sqrt(6 * 3)
    close(sgd_step(model, x, y, **MODES[mode])[0], [upstream, of_step])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kgrad.LearnedStepQuantizer(0), "bits=0"),
        (lambda: kgrad.LearnedStepQuantizer(4, axis=3)(X), "axis=3"),
        (lambda: kgrad.LearnedStepQuantizer(4, axis=0)(X), "batch axis"),
        (lambda: kgrad.GradientClip(value=-1), "value=-1"),
        (lambda: kgrad.GradientClip(), "exactly one"),
        (lambda: kgrad.GradientClip(value=1, norm=1), "exactly one"),
        (lambda: kgrad.GradientScale("big"), "factor='big'"),
        (lambda: kgrad.StraightThrough("ceil"), "one of .*'round'"),
        (lambda: kgrad.StraightThrough("round", surrogate="tan"), "surrogate='tan'"),
        (lambda: kgrad.StraightThrough(ops.sum)(X), "keep the shape"),
        (
            lambda: kgrad.FixedPoint(layers.Concatenate()).build((None, 3)),
            r"\(None, 3\).*\(None, 6\)",
        ),
        (lambda: kgrad.FixedPoint(layers.Add(), max_steps=0), "max_steps=0"),
        (lambda: kgrad.FixedPoint(ops.add), "Keras layer"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
