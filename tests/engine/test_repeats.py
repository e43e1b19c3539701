"""A gradient that is asked for again skips the preparation, but none of the checks."""

import gc
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

import kgrad
from kgrad._backend import native
from kgrad._queries import derivatives
from tests.helpers.assertions import close
from tests.helpers.autodiff import native_gradient
from tests.helpers.data import normal
from tests.helpers.runtime import BACKEND

pytestmark = pytest.mark.usefixtures("compiled_at_once")
on_torch = pytest.mark.skipif(BACKEND != "torch", reason="Only its passes are recorded")


@pytest.fixture
def prepared(monkeypatch):
    """One entry for each call that took the general path."""
    calls, prepare = [], derivatives.prepare
    monkeypatch.setattr(derivatives, "prepare", lambda *given: calls.append(1) or prepare(*given))
    return calls


def network(last=None):
    stack = [layers.Dense(4, "tanh", name="hidden"), layers.BatchNormalization()]
    return keras.Sequential([keras.Input((5,)), *stack, kgrad.Linear(3, last)])


def expected(model, x, index):
    return native_gradient(lambda x: model(x)[:, index], np.asarray(x, "float32"))


@pytest.mark.parametrize("rows, dtype", [(1, "float32"), (3, "float64"), (2, "int64")])
def test_other_rows_targets_and_trained_weights(prepared, rows, dtype):
    model, data = network(), (3 * normal(4, rows, 5)).astype(dtype)
    model.compile(keras.optimizers.SGD(0.3), "mse")
    results = []
    for x, index in zip(data, (0, 2, -2, 0)):
        results.append(
            (
                kgrad.gradient(model, x[:, ::-1], target=index),
                expected(model, x[:, ::-1].copy(), index),
            )
        )
        model.train_on_batch(normal(6, 5), normal(6, 3))
    assert len(prepared) == 1
    for result, wanted in results:
        close(result, wanted)
        assert result.dtype == "float32" and result.flags.writeable


def test_the_predicted_class_is_that_of_each_call(prepared):
    model, data = network("softmax"), 3 * normal(8, 1, 5)
    classes = model.predict(data[:, 0], verbose=0).argmax(1)
    assert len(set(classes)) > 1
    for x, index in zip(data, classes):
        close(kgrad.gradient(model, x), expected(model, x, int(index)))
    assert len(prepared) == 1


def test_each_keyword_has_a_program_of_its_own():
    model, x = network("softmax"), normal(1, 5)
    keywords = [{}, {"logits": True}, {"wrt": "hidden"}, {"upstream": normal(1, 3)}]
    keywords = [each if "upstream" in each else {"target": 1, **each} for each in keywords]
    # A list takes the general path.
    general = [kgrad.gradient(model, x.tolist(), **each) for each in keywords]
    for _ in range(2):
        close([kgrad.gradient(model, x, **each) for each in keywords], general)
    close(general[0], expected(model, x, 1))


def test_a_changed_model_is_seen():
    model, x = network(), normal(1, 5)
    for activation in (keras.activations.tanh, keras.activations.sigmoid):
        model.get_layer("hidden").activation = activation
        for _ in range(2):
            close(kgrad.gradient(model, x, target=1), expected(model, x, 1))


def test_a_changed_loss_is_seen():
    model, x = network(), normal(1, 5)
    model.compile(loss=keras.losses.CategoricalCrossentropy(from_logits=True))
    for _ in range(2):
        close(kgrad.gradient(model, x, target=1, logits=True), expected(model, x, 1))
    model.compile(loss="mse")
    with pytest.raises(ValueError, match="straight from a softmax"):
        kgrad.gradient(model, x, target=1, logits=True)


def test_errors_and_warnings_still_come(prepared):
    model, x = network(), normal(1, 5)
    for _ in range(2):
        kgrad.gradient(model, x, target=1)
    assert len(prepared) == 1
    for index in (3, -4):
        with pytest.raises(ValueError, match="must index the last axis"):
            kgrad.gradient(model, x, target=index)
    with pytest.raises(ValueError, match="must be an integer index"):
        kgrad.gradient(model, x, target=1.0)
    with pytest.raises(ValueError, match="must have shape"):
        kgrad.gradient(model, x[:, :4], target=1)
    with pytest.warns(RuntimeWarning, match="not finite in 1 of 1 rows"):
        kgrad.gradient(model, x * np.nan, target=1)


def test_a_column_of_ids_is_named_in_every_call():
    x = keras.Input((2,))
    looked_up = layers.Embedding(4, 1)(x[:, 0])
    model = keras.Model(x, layers.Dense(1)(looked_up * x[:, 1:]))
    for _ in range(3):
        with pytest.warns(UserWarning, match="hold whole numbers"):
            kgrad.gradient(model, np.array([[2.0, 0.5]]))


def test_the_data_is_not_kept():
    model, data = network(), normal(100, 5)
    for row in range(3):
        kgrad.gradient(model, data[row : row + 1], target=0)
    kept = weakref.ref(data)
    del data
    gc.collect()
    assert kept() is None


@on_torch
def test_a_recorded_pass_calls_no_layer(monkeypatch):
    x = keras.Input((6, 5, 2))
    maps = layers.MaxPooling2D()(layers.Conv2D(4, 2, activation="relu")(x))
    tokens = layers.Reshape((-1, 4))(maps)
    mixed = layers.LayerNormalization()(layers.MultiHeadAttention(2, 3)(tokens, tokens))
    model = keras.Model(x, layers.Dense(2)(layers.Flatten()(mixed)))
    first, second = normal(2, 3, 6, 5, 2)
    kgrad.gradient(model, first, target=1)
    model.set_weights([normal(*weight.shape) for weight in model.weights])
    wanted = expected(model, second, 1)
    monkeypatch.setattr(keras.Layer, "__call__", None)
    close(kgrad.gradient(model, np.asfortranarray(second), target=1), wanted, atol=1e-4)


@on_torch
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.sum() > 0 else x * 3,
        lambda x: x * float(x.numpy().sum()),
        lambda x: x * x.int().tolist()[0],
        lambda x: x * len(x[x > 0]),
    ],
    ids=["branch", "numpy", "integers", "shape"],
)
def test_values_are_never_frozen_into_a_recording(function):
    program = native.recorded(native.program(False))
    for x in np.array([[1, 2], [-3, 1], [2, 2]], "float32"):
        result = program(lambda tensors: function(tensors[0]), [], [x])
        close(result, function(ops.convert_to_tensor(x)))
