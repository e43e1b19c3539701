"""A trainer with the plain step ends where stock `fit` does, under each option."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from keras import layers, ops, optimizers

import kgrad
from tests.helpers.assertions import close, state_of, to_numpy
from tests.helpers.data import Rows, normal
from tests.helpers.models import Counter, mlp
from tests.helpers.noise import ignoring, mask_not_passed_on
from tests.helpers.runtime import BACKEND, MODES
from tests.helpers.trainers import Plain, X, Y

WEIGHTS, LABELS = np.abs(normal(11)), np.arange(11) % 2


def stateful():
    """Moving statistics, seeds, both kinds of added loss, a constraint and a frozen layer."""
    return keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(5, "tanh", kernel_regularizer="l2", activity_regularizer="l1"),
            layers.BatchNormalization(),
            layers.Dropout(0.3, seed=1),
            layers.Dropout(0.1),
            layers.Dense(4, trainable=False),
            layers.Dense(2, kernel_constraint=keras.constraints.MaxNorm(0.5)),
        ]
    )


def assert_as_stock(run, make=mlp, optimizer=optimizers.Adam, wrap=Plain, close=close, **options):
    ends = []
    for around in (lambda net: net, wrap):
        keras.utils.set_random_seed(0)
        model = around(net := make())
        model.compile(optimizer(), **{"loss": "mse", "metrics": ["mae"], **options})
        keras.utils.set_random_seed(1)
        result = run(model)
        logs = getattr(result, "history", result)
        ends.append([logs, state_of(net), [v.numpy() for v in model.optimizer.variables]])
    close(ends[1], ends[0])
    return ends[1]


def fitting(*data, **options):
    settings = {"batch_size": 4, "epochs": 2, "verbose": 0, **options}
    return lambda model: model.fit(*(data or (X, Y)), **settings)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_state_seeds_shuffling_and_logs(mode):
    run = fitting(sample_weight=WEIGHTS, validation_data=(X[:4], Y[:4], WEIGHTS[:4]))
    assert_as_stock(run, stateful, weighted_metrics=["mse"], **MODES[mode])


def batches():
    return [(X[at : at + 4], Y[at : at + 4]) for at in (0, 4, 8)]


def data_loader():
    import torch

    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return torch.utils.data.DataLoader(rows, batch_size=4)


DATA = {
    "float64": lambda: (X.astype("float64"), Y.astype("float64")),
    "frames": lambda: (pd.DataFrame(X), pd.DataFrame(Y)),
    "sparse": lambda: (scipy.sparse.csr_matrix(X), Y),
    "tf.data": lambda: [tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(11, seed=0).batch(4)],
    "a PyDataset": lambda: [Rows(X, Y, workers=2)],
    "a generator": lambda: [(batch for batch in batches() * 2)],
    **({"a DataLoader": lambda: [data_loader()]} if BACKEND == "torch" else {}),
}


@ignoring("`shuffle=True` was passed")
@pytest.mark.slow
@pytest.mark.parametrize("kind", DATA)
def test_each_kind_of_data(kind):
    options = {"steps_per_epoch": 3} if kind == "a generator" else {}
    assert_as_stock(lambda model: model.fit(*DATA[kind](), epochs=2, verbose=0, **options))


OPTIMIZERS = {
    "a schedule, clipping and decay": lambda: optimizers.AdamW(
        optimizers.schedules.ExponentialDecay(0.1, 2, 0.5), 0.1, global_clipnorm=0.1
    ),
    "EMA": lambda: optimizers.SGD(0.1, use_ema=True, ema_momentum=0.6, ema_overwrite_frequency=4),
    "accumulation": lambda: optimizers.Nadam(0.1, gradient_accumulation_steps=2),
    "a fixed loss scale": lambda: optimizers.SGD(0.1, loss_scale_factor=100.0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_setting_of_an_optimizer(name):
    assert_as_stock(fitting(batch_size=11, epochs=5), optimizer=OPTIMIZERS[name])


def test_several_steps_in_an_execution_with_class_weights_and_a_split():
    run = fitting(X, LABELS, batch_size=2, class_weight={0: 0.5, 1: 2.0}, validation_split=0.15)
    options = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
    assert_as_stock(run, lambda: mlp(head="softmax"), steps_per_execution=3, **options)


@pytest.mark.slow
def test_single_batches_evaluate_and_predict():
    def run(model):
        first = model.train_on_batch(X, Y, WEIGHTS)
        second = model.train_on_batch(X.astype("float64"), Y, return_dict=True)
        tested = model.test_on_batch(X, Y), model.evaluate(X, Y, verbose=0)
        return [first, second, *tested, model.predict(X, verbose=0)]

    assert_as_stock(run, stateful)


def test_mixed_float16_skips_the_steps_that_overflow():
    keras.config.set_dtype_policy("mixed_float16")

    def roughly(actual, expected):
        close(actual, expected, rtol=2e-3, atol=2e-4)  # float16 has eleven bits.

    run = fitting(X, 8 * Y, batch_size=11, epochs=6)
    _, _, variables = assert_as_stock(run, optimizer=optimizers.SGD, close=roughly)
    scale, steps = variables[3], variables[4]
    assert scale < 2**15 and 0 < steps < 6


def test_a_network_that_is_not_built_and_the_default_step():
    class Default(kgrad.Trainer):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def call(self, inputs):
            return self.net(inputs)

    def unbuilt():
        return keras.Sequential([layers.Dense(4, "tanh"), layers.Dense(2)])

    assert_as_stock(fitting(shuffle=False), unbuilt, wrap=Default)


@mask_not_passed_on
def test_ids_with_a_mask():
    def text():
        stack = [layers.Embedding(5, 3, mask_zero=True), layers.SimpleRNN(2, return_sequences=True)]
        return keras.Sequential([keras.Input((3,), dtype="int32"), *stack])

    ids, y = np.array([[1, 2, 0], [3, 0, 0], [1, 1, 4]]), normal(3, 3, 2)
    assert_as_stock(fitting(ids, y), text, optimizers.SGD, metrics=None)


@pytest.mark.slow
def test_named_inputs_and_outputs():
    def heads():
        inputs = {name: keras.Input((3,), name=name) for name in "ba"}
        hidden = layers.Dense(4, "tanh")(inputs["a"] * inputs["b"])
        return keras.Model(inputs, {name: layers.Dense(2, name=name)(hidden) for name in "vu"})

    run = fitting({"a": X, "b": X[::-1]}, {"u": Y, "v": -Y})
    options = {"loss": {"u": "mse", "v": "mae"}, "loss_weights": {"u": 2.0, "v": 0.5}}
    logs, _, _ = assert_as_stock(run, heads, metrics={"u": "mae"}, **options)
    assert {"u_loss", "v_loss", "u_mae"} < set(logs)


def test_a_variable_outside_the_model_follows_a_callback():
    factor = keras.Variable(1.0, trainable=False)
    halving = keras.callbacks.LambdaCallback(on_epoch_begin=lambda at, _: factor.assign(0.5**at))
    net = mlp()
    start, model = net.get_weights(), Plain(net)
    model.compile(optimizers.SGD(0.1), lambda y, p: factor * keras.losses.mean_squared_error(y, p))
    model.fit(X, Y, epochs=3, callbacks=[halving], verbose=0)
    found = net.get_weights()
    net.set_weights(start)
    net.compile(optimizers.SGD(optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)), "mse")
    net.fit(X, Y, epochs=3, verbose=0)
    close(found, net.get_weights())


@pytest.mark.skipif(BACKEND == "torch", reason="torch runs each step in Python")
def test_nothing_is_traced_again():
    model = Plain(keras.Sequential([keras.Input((3,)), counter := Counter(), layers.Dense(2)]))
    model.compile("sgd", "mse")
    model.fit(X[:8], Y[:8], batch_size=4, validation_data=(X, Y), verbose=0)
    calls = counter.calls
    model.fit(X[:8], Y[:8], batch_size=4, validation_data=(X, Y), epochs=3, verbose=0)
    assert counter.calls == calls


def test_logs_are_means_over_the_rows_and_each_phase_has_its_own():
    class Logging(kgrad.Trainer):
        def __init__(self):
            super().__init__()
            self.seen = keras.metrics.Sum(name="seen")

        def training_step(self, x):
            self.seen.update_state(ops.shape(x)[0])
            return {"mean/x": ops.mean(x), "one": 1, "seen": self.seen.result()}

        def evaluation_step(self, x):
            return {"square": ops.mean(x * x), "loss": 2.0}

    model = Logging()
    model.compile()
    logs = model.fit(X, batch_size=4, epochs=2, validation_data=(X[:7],), verbose=0).history
    expected = {"mean/x": X.mean(), "one": 1, "seen": 11, "val_loss": 2}
    expected["val_square"] = np.mean(X[:7] ** 2)
    close(logs, {name: [value] * 2 for name, value in expected.items()})
    close(to_numpy(model.evaluate(X, batch_size=4, verbose=0)), [2, np.mean(X**2)])
