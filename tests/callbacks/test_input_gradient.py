import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import kgrad
from tests.helpers.assertions import assert_state, close, state_of
from tests.helpers.data import Rows, dataset, normal
from tests.helpers.fitting import fit
from tests.helpers.models import mlp, mlp_derivatives, text_model, two_inputs
from tests.helpers.noise import ignoring
from tests.helpers.runtime import BACKEND, MODES

X, Y = normal(11, 3), normal(11, 2)


@ignoring("The model does not have any trainable weights")
def test_the_square_at_three():
    model = keras.Sequential([layers.Lambda(lambda x: x * x)])
    callback = kgrad.InputGradient([[3.0]])
    fit(model, callback, data=(X[:, :1], Y[:, :1]))
    assert isinstance(callback.gradients, np.ndarray) and callback.gradients.tolist() == [[6.0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options", "steps_per_execution"),
    [
        (lambda: (X, Y), {"batch_size": 4}, 1),
        (lambda: (X, Y), {"batch_size": 2}, 4),
        (lambda: (pd.DataFrame(X), Y), {"batch_size": 4}, 1),
        (lambda: (dataset(X, Y),), {"shuffle": False}, 2),
        (lambda: (dataset(X, Y).filter(lambda x, y: True),), {"shuffle": False}, 1),
        (lambda: (Rows(X, Y, workers=2),), {"shuffle": False}, 1),
        (
            lambda: ((Rows(X, Y)[i] for i in range(99)),),
            {"steps_per_epoch": 3, "shuffle": False},
            1,
        ),
    ],
)
def test_it_finds_the_training_rows_and_leaves_training_alone(make, options, steps_per_execution):
    callback, runs = kgrad.InputGradient(), []
    for callbacks in ([], [callback]):
        keras.utils.set_random_seed(1)
        model = mlp()
        model.compile("adam", "mse", steps_per_execution=steps_per_execution)
        runs.append((fit(model, *callbacks, data=make(), epochs=2, **options), model.get_weights()))
    close(*runs, rtol=1e-6, atol=0)
    close(np.sort(callback.inputs, axis=0), np.sort(X, axis=0))
    close(callback.gradients, mlp_derivatives(model, callback.inputs)[0].sum(1))
    assert "watch_once" not in repr(model.train_function)


@pytest.mark.parametrize("mode", MODES)
def test_the_main_job_with_an_unbuilt_model(mode):
    model, callback = keras.Sequential(), kgrad.InputGradient()
    model.add(kgrad.Linear(1))
    model.compile("sgd", "mse", **MODES[mode])
    fit(model, callback, data=(X, Y[:, 0]), epochs=2)
    close(callback.gradients, np.tile(model.get_weights()[0].T, (11, 1)))


def test_history_and_logs():
    model, callback, expected = mlp(), kgrad.InputGradient(iter([X]), target=1, every=2), {}

    class Record(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            expected[epoch] = mlp_derivatives(self.model, X)[0][:, 1]

    norms = fit(model, callback, Record(), epochs=4)["input_gradient_norm"]
    close(callback.history, {1: expected[1], 3: expected[3]})
    assert np.isnan(norms[0]) and norms[3] == pytest.approx(
        np.linalg.norm(expected[3], axis=1).mean(), rel=1e-4
    )
    fit(model, callback)
    assert not callback.history
    close(callback.gradients, mlp_derivatives(model, X)[0][:, 1])


def test_dicts_and_inner_layers():
    callback = kgrad.InputGradient()
    model = keras.Sequential([two_inputs(), layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    fit(model, callback, data=({"z": X[:, :1], "a": X[:, 1:2]}, Y[:, :1]))
    close(callback.gradients, {"z": np.full((11, 1), 3), "a": np.ones((11, 1))})

    callback = kgrad.InputGradient(wrt="embed")
    model, ids = text_model(), np.array([[1, 2, 0]])
    fit(model, callback, data=(ids, Y[:1, :1]))
    slope = 1 - model.predict(ids, verbose=0).item() ** 2
    token = slope * model.layers[-1].kernel.numpy()[:, 0] / 2
    close(callback.gradients, np.array([[token, token, 0 * token]]))


def test_it_warns_once_when_it_cuts():
    callback = kgrad.InputGradient(max_samples=4)
    with pytest.warns(UserWarning, match="`max_samples` is 4") as caught:
        fit(mlp(), callback, batch_size=4, epochs=2, shuffle=False)
    assert sum("max_samples" in str(warning.message) for warning in caught) == 1
    close(callback.inputs, X[:4])


@pytest.mark.parametrize("order", [1, -1])
def test_restored_weights_are_the_ones_that_count(order):
    model, callback = mlp(), kgrad.InputGradient(X)
    stop = keras.callbacks.EarlyStopping("loss", mode="max", patience=2, restore_best_weights=True)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    assert len(fit(model, *[callback, stop][::order], epochs=9)["loss"]) == 3
    close(callback.gradients, mlp_derivatives(model, X)[0].sum(1))


def test_other_changes_of_the_weights_are_not_silent():
    model, callback = mlp(), kgrad.InputGradient(X)
    fit(model, callback)
    expected = mlp_derivatives(model, X)[0].sum(1)
    model.set_weights([2 * weight for weight in model.get_weights()])
    with pytest.warns(UserWarning, match="weights have changed"):
        close(callback.gradients, expected)


@pytest.mark.parametrize(
    "keywords", [{"target": 5}, {"wrt": "nowhere"}, {"x": X[:, :2]}, {"x": X, "logits": True}]
)
def test_a_bad_argument_fails_before_the_first_update(keywords):
    model = mlp()
    before = state_of(model)
    with pytest.raises(ValueError, match="target|wrt|shape|logits"):
        fit(model, kgrad.InputGradient(**keywords))
    assert_state(model, before)
    fit(model)


def test_reading_too_early_and_rows_that_cannot_be_known():
    with pytest.raises(RuntimeError, match="until `fit` has finished"):
        _ = kgrad.InputGradient().gradients
    with pytest.raises(ValueError, match="`target` must be"):
        kgrad.InputGradient(target=[0, 1])


def test_an_interrupted_fit_leaves_nothing_behind():
    def interrupt(batch, logs):
        raise KeyboardInterrupt

    model, callback = mlp(), kgrad.InputGradient()
    with pytest.raises(KeyboardInterrupt):
        fit(model, callback, keras.callbacks.LambdaCallback(on_train_batch_begin=interrupt))
    fit(model, callback, batch_size=4, shuffle=False)
    close(callback.inputs, X)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_strings_come_back_as_predict_takes_them_or_are_refused(shape):
    words = np.array(["a", "é", "b"], object).reshape(3, *shape)
    ids = layers.StringLookup(vocabulary=["a", "é"])(x := keras.Input(shape, dtype="string"))
    model = keras.Model(x, layers.Flatten()(layers.Embedding(3, 1, name="table")(ids)))
    if BACKEND != "tensorflow":
        with pytest.raises(ValueError, match="no tensors of strings"):
            kgrad.gradient(model, words, wrt="table")
        return
    model.compile("sgd", "mse")
    callback, data = kgrad.InputGradient(wrt="table"), keras.ops.array(words.tolist(), "string")
    model.fit(data, np.ones(3), callbacks=[callback], shuffle=False, verbose=0)
    close(model.predict(callback.inputs, verbose=0), model.get_weights()[0][[1, 2, 0]])
    assert shape or callback.inputs.tolist() == words.tolist()
