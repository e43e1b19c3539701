"""This checkout against an earlier commit, side by side in one process.

Run it as `python -m benchmarks.revision COMMIT [PART OF A TITLE]`, with `KERAS_BACKEND` set.
"""

import functools
import importlib
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import keras

import kgrad
from benchmarks import networks, timing, training
from benchmarks.contenders import keras_steps, query
from benchmarks.speed import CROSS_ENTROPY, classes, drawer


def load(commit, folder):
    """The package as it was at `commit`, under another name."""
    archive = subprocess.run(["git", "archive", commit, "kgrad"], capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    package = Path(folder, "kgrad").rename(Path(folder, "kgrad_then"))
    for path in package.rglob("*.py"):
        path.write_text(re.sub(r"\bkgrad\b", package.name, path.read_text()))
    sys.path.insert(0, folder)
    return importlib.import_module(package.name)


def dydx(network, name, package):
    return query(name, network(), functools.partial(package.gradient, target=0, verbose=0))


def integrated(network, name, package):
    def attribute(model, x):
        return package.integrated_gradients(model, x, steps=32, target=0, verbose=0).values

    return query(name, network(), attribute)


def penalised(network, name, package):
    net = network()
    model = package.Regularized(net, [package.CrossLipschitz(networks.FACTOR)])
    return keras_steps(name, model, net, CROSS_ENTROPY)


def plain(network, name, package):
    """A whole `fit` of a trainer whose step is that of stock `fit`."""

    class Plain(package.Trainer):
        def __init__(self, net):
            super().__init__()
            self.net = net

        training_step = training.Plain.training_step

    return training.classifier(name, network, Plain)


def laplacian(network, name, package):
    net = network()
    x = keras.Input(net.input_shape[1:])
    model = keras.Model(x, package.Derivatives(net, "laplacian")(x)["laplacian"])
    return keras_steps(name, model, net, "mse")


def values(random, rows):
    return random.random((rows, 1), "float32")


CASES = {
    "dy/dx, MLP, one row": (dydx, networks.mlp, 1, None, 200),
    "dy/dx, CNN, one row": (dydx, networks.cnn, 1, None, 200),
    "dy/dx, MLP": (dydx, networks.mlp, 4096, None, 20),
    "dy/dx, CNN": (dydx, networks.cnn, 512, None, 10),
    "integrated gradients, MLP": (integrated, networks.mlp, 512, None, 20),
    "100 plain steps, MLP": (plain, networks.mlp, 100 * training.BATCH, classes(10), 25),
    "10 plain steps, CNN": (plain, networks.cnn, 10 * training.BATCH, classes(10), 15),
    "cross-Lipschitz step": (penalised, networks.mlp, 128, classes(10), 60),
    "Laplacian step": (laplacian, lambda: networks.field(2), 1024, values, 60),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    with tempfile.TemporaryDirectory() as folder:
        packages = {"kgrad": kgrad, sys.argv[1]: load(sys.argv[1], folder)}
        timing.start_races()
        for title, (enter, network, rows, targets, rounds) in CASES.items():
            if "".join(sys.argv[2:]) not in title:
                continue
            field = [enter(network, name, package) for name, package in packages.items()]
            timing.race(title, field, drawer(network(), rows, targets), rounds)
