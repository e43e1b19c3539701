import importlib.util

import keras
import numpy as np
import pytest
from keras import layers, ops
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import kgrad
from tests.helpers.assertions import assert_state, close, state_of
from tests.helpers.autodiff import sgd_step
from tests.helpers.data import dataset, normal
from tests.helpers.fitting import fit
from tests.helpers.models import mlp
from tests.helpers.noise import ignoring
from tests.helpers.runtime import MODES

X, Y = normal(8, 3), normal(8, 2)


def eventful(seed=1):
    keras.utils.set_random_seed(0)
    first = layers.Dense(6, "relu", kernel_regularizer="l2", activity_regularizer="l2")
    return keras.Sequential(
        [first, layers.BatchNormalization(), layers.Dropout(0.3, seed=seed), kgrad.Linear(2)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("penalised", [False, True])
def test_the_numbers_are_the_next_update_of_plain_sgd(mode, penalised):
    model = kgrad.Regularized(eventful(), [kgrad.JacobianNorm(0.5)]) if penalised else eventful()
    monitor, weights = kgrad.GradientMonitor(), {"sample_weight": np.linspace(0, 2, 8)}
    _, logs = sgd_step(model, X, Y, fit={"callbacks": [monitor], **weights}, **MODES[mode])
    sizes = [np.linalg.norm(weight.numpy()) for weight in model.trainable_weights]
    implied, _ = sgd_step(model, X, Y, fit=weights, **MODES[mode])
    norms = [np.linalg.norm(gradient) for gradient in implied]
    rows = [monitor.history[0][weight.path] for weight in model.trainable_weights]
    close([row["norm"] for row in rows], norms)
    close([row["ratio"] for row in rows], np.divide(norms, sizes), rtol=1e-3)
    close(logs["gradient_norm"], np.linalg.norm(norms))


@pytest.mark.slow
def test_training_is_unchanged():
    runs = []
    for callbacks in ([], [kgrad.GradientMonitor()], [kgrad.GradientMonitor(X, Y)]):
        model = eventful(seed=None)  # On torch, this dropout draws from the global generator.
        history = fit(model, *callbacks, data=(X, Y), epochs=2, batch_size=3, shuffle=False)
        runs.append((history["loss"], state_of(model)))
    close(runs[1:], runs[:1] * 2, rtol=1e-6, atol=0)


@pytest.mark.parametrize("data", [lambda: (X, Y), lambda: (dataset(X, Y).repeat(),)])
def test_given_data_in_batches(data):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2, use_bias=False, name="only")])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    monitor = kgrad.GradientMonitor(*data(), batch_size=3, max_samples=8)
    fit(model, monitor, data=(2 * X, Y))
    gradient = X.T @ (2 * (X @ model.get_weights()[0] - Y)) / Y.size
    close(monitor.history[0][model.weights[0].path]["norm"], np.linalg.norm(gradient))


def test_logs_tensorboard_and_the_picture(tmp_path):
    model, monitor = mlp(), kgrad.GradientMonitor(every=2, log_dir=tmp_path)
    history = fit(
        model,
        monitor,
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        data=(X * [1, 1, 0], Y),
        epochs=4,
    )
    close(
        np.genfromtxt(tmp_path / "log.csv", names=True, delimiter=",")["gradient_norm"][1::2],
        np.array(history["gradient_norm"][1::2]),
    )
    path = model.weights[0].path
    assert monitor.history[3][path]["zeros"] == pytest.approx(1 / 3)
    reader = EventAccumulator(str(tmp_path)).Reload()
    logged = {
        event.step: make_ndarray(event.tensor_proto)
        for event in reader.Tensors(f"gradient_norm/{path}")
    }
    close(logged, {epoch: monitor.history[epoch][path]["norm"] for epoch in (1, 3)})
    assert make_ndarray(reader.Tensors(f"gradient/{path}")[0].tensor_proto)[:, 2].sum() == 15
    ax = monitor.plot()
    assert ax.images[0].get_array().shape == (2, 2) and ax.get_xlabel() == "epoch"


@ignoring("Gradients do not exist")
@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (lambda: kgrad.GradientScale(1e-6), "vanish at layer '.*second'"),
        (lambda: layers.Lambda(lambda x: ops.sqrt(0 * x)), "non-finite at layer '.*second'"),
        (
            lambda: layers.Lambda(ops.stop_gradient),
            r"\['.*first/kernel', .*second/bias'\] get no gradient",
        ),
    ],
)
def test_it_names_where_things_go_wrong(middle, message):
    class Shuffled(keras.Model):
        def __init__(self):
            super().__init__()
            self.third, self.first = layers.Dense(2, name="third"), layers.Dense(4, name="first")
            self.second, self.middle = layers.Dense(4, name="second"), middle()

        def call(self, x):
            return self.third(self.middle(self.second(self.first(x))))

    model, monitor = Shuffled(), kgrad.GradientMonitor()
    # Training ignores the gradients, so that the weights stay finite.
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model(X)
    start = model.get_weights()
    reset = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.set_weights(start))
    with pytest.warns(RuntimeWarning, match=message):
        fit(model, reset, monitor, data=(X, Y))
    assert len(monitor.findings[0]) == 1


def test_weights_of_one_name_are_told_apart():
    def block(name):
        inputs = keras.Input((3,))
        return keras.Model(inputs, layers.Dense(3, use_bias=False, name="dense")(inputs), name=name)

    monitor = kgrad.GradientMonitor()
    fit(keras.Sequential([keras.Input((3,)), block("a"), block("b")]), monitor, data=(X, X))
    assert (
        list(monitor.history[0]) == ["a/dense/kernel", "b/dense/kernel"] and not monitor.findings[0]
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"log_dir": "logs"}, "pip install tensorboard"),
        ({"x": X}, "needs its targets"),
        ({"x": X[:, :2], "y": Y}, "must have shape"),
        ({"x": X, "y": Y[:3]}, "same number of rows"),
    ],
)
def test_bad_input_fails_before_training(keywords, message, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *a: None if name == "tensorboard" else find(name, *a),
    )
    model = mlp()
    before = state_of(model)
    with pytest.raises((ImportError, ValueError), match=message):
        fit(model, kgrad.GradientMonitor(**keywords), data=(X, Y))
    assert_state(model, before)


def test_inputs_that_differ_in_their_number_of_rows():
    dense, a, b = layers.Dense(1, None, False, "ones"), keras.Input((1,)), keras.Input((1,))
    model = keras.Model([a, b], [layers.Identity()(dense(a)), dense(b)])
    model.compile(keras.optimizers.SGD(0.0), ["mse", "mse"])
    x = np.ones((2, 1), "float32"), np.array([[0], [0], [3], [3]], "float32")
    batches = ((x, (0 * x[0], 0 * x[1])) for _ in range(9))
    logs = model.fit(
        batches, steps_per_epoch=1, callbacks=[kgrad.GradientMonitor()], shuffle=False, verbose=0
    )
    close(logs.history["gradient_norm"], [11])
