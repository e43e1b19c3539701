"""Two devices, or two processes, give the weights and logs of one."""

import contextlib
import json

import keras
import pytest

import kgrad
from tests.helpers.assertions import close, state_of
from tests.helpers.devices import run_two_workers, two_devices
from tests.helpers.models import mlp
from tests.helpers.runtime import BACKEND, ROOT
from tests.helpers.trainers import QUIET, Plain, X, Y, averaging, chunked

# torch has no way to split one CPU into devices within a process.
in_one_process = pytest.mark.skipif(BACKEND == "torch", reason="needs logical devices")
# TensorFlow's replicas get 3 and 2 rows of a batch, and 1 and 0 of the last. JAX needs equal parts.
ROWS, BATCH = (11, 5) if BACKEND == "tensorflow" else (10, 4)


def on_one_and_two(make, **options):
    for scope in (contextlib.nullcontext, two_devices):
        keras.utils.set_random_seed(0)
        with scope():
            model = make()
            logs = model.fit(X[:ROWS], Y[:ROWS], BATCH, epochs=2, **options, **QUIET).history
        yield logs, state_of(model)


@pytest.mark.slow
@in_one_process
def test_two_devices():
    close(*on_one_and_two(averaging))


@pytest.mark.slow
@in_one_process
def test_loss_scaling_validation_and_a_variable_outside_the_model():
    def make():
        model, factor = Plain(mlp()), keras.Variable(2.0, trainable=False)
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1))
        model.compile(optimizer, lambda y, p: factor * keras.losses.huber(y, p), metrics=["mae"])
        return model

    close(*on_one_and_two(make, validation_data=(X[:4], Y[:4])))


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "torch", reason="torch's own way")
def test_two_processes():
    outputs = run_two_workers(ROOT / "tests" / "trainers" / "torch_worker.py")
    first, second = map(json.loads, outputs)
    assert first == second
    for found, (model, y) in zip(first, [(averaging(), Y), chunked(lambda net: net)], strict=True):
        close(found, [model.fit(X, y, epochs=2, **QUIET).history, state_of(model)])


@pytest.mark.skipif(BACKEND == "torch", reason="Its devices have a process each")
@pytest.mark.parametrize("case", ["summed loss", "MultiOptimizer"])
def test_a_plain_step_on_two_devices_is_that_of_stock_fit_on_one(case):
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("an older Keras")

    def trained(wrap):
        keras.utils.set_random_seed(0)
        model, optimizer = wrap(mlp()), keras.optimizers.SGD(0.01)
        if case == "MultiOptimizer":
            optimizer = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(optimizer))
        reduction = "sum" if case == "summed loss" else "sum_over_batch_size"
        model.compile(optimizer, keras.losses.MeanSquaredError(reduction))
        logs = model.fit(X[:10], Y[:10], batch_size=6, **QUIET).history
        return model.get_weights(), logs

    with two_devices():
        found = trained(kgrad.ModelTrainer)
    close(found, trained(lambda net: net))
