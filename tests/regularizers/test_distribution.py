"""Two devices must give the weights of one."""

import contextlib

import keras
import numpy as np
import pytest

import kgrad
from tests.helpers.assertions import close
from tests.helpers.data import LINE_X, LINE_Y, normal
from tests.helpers.devices import run_two_workers, two_devices
from tests.helpers.models import line_model, mlp, mlp_derivatives
from tests.helpers.runtime import BACKEND, ROOT

# torch has no way to split one CPU into devices within a process.
pytestmark = pytest.mark.skipif(BACKEND == "torch", reason="needs logical devices")


def test_the_penalty_is_not_doubled():
    with two_devices():
        model = line_model()
        model.compile(keras.optimizers.SGD(0.01), "mse")
        history = model.fit(LINE_X, LINE_Y, batch_size=6, verbose=0).history
    close(history, {"loss": [10.625], "gradient_penalty": [2.5]})
    close(model.model.get_weights()[0], 0.525)


@pytest.mark.slow
def test_layers_penalties_and_callbacks():
    x, y, runs = normal(16, 6), normal(16, 3), []
    for scope in (contextlib.nullcontext, two_devices):
        keras.utils.set_random_seed(0)
        callbacks = [kgrad.InputGradient(), kgrad.GradientMonitor()]
        with scope():
            net = mlp(6, 3, dense=kgrad.Linear)
            scaled = keras.Sequential([net, kgrad.GradientScale(0.5)])
            model = kgrad.Regularized(scaled, [kgrad.CrossLipschitz(0.5), kgrad.LossGradient(0.5)])
            model.compile(keras.optimizers.SGD(0.1), "mse")
            history = model.fit(
                x, y, batch_size=8, epochs=2, shuffle=False, callbacks=callbacks, verbose=0
            ).history
        close(callbacks[0].inputs, x)
        close(callbacks[0].gradients, 0.5 * mlp_derivatives(net, x)[0].sum(1))
        runs.append((history, net.get_weights()))
    close(*runs)


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="a TensorFlow engine")
def test_two_worker_processes():
    outputs = run_two_workers(ROOT / "examples" / "multi_worker.py")
    close([float(output.split()[-1]) for output in outputs], np.full(2, 0.525))
