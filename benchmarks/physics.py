"""Poisson's equation against DeepXDE, and partial derivatives together against apart.

Run it as `python -m benchmarks.physics`, on TensorFlow. It takes ten minutes, nearly all in
DeepXDE. `examples/burgers.py` and `kdv.py` print their own figures for each `--seed`.
"""

import contextlib
import io
import os
import time

import keras
import numpy as np
from keras import layers

import kgrad
from benchmarks import networks, timing
from benchmarks.contenders import keras_steps
from benchmarks.speed import drawer

GRID = np.stack(np.meshgrid(*[np.linspace(0, 1, 101)] * 2), axis=-1).reshape(-1, 2)


def exact(points):
    return np.sin(np.pi * points).prod(axis=1, keepdims=True)


def error_of(values):
    return np.linalg.norm(values - exact(GRID)) / np.linalg.norm(exact(GRID))


def ours(interior, boundary):
    """Seconds and error, with building and compiling."""
    started = time.perf_counter()
    net = keras.Sequential([keras.Input((2,)), layers.Dense(32, "tanh"), layers.Dense(1)])
    inside, edge = keras.Input((2,)), keras.Input((2,))
    laplacian = kgrad.Derivatives(net, "laplacian")(inside)["laplacian"]
    model = keras.Model([inside, edge], [laplacian, net(edge)])
    model.compile(loss=["mse", "mse"], loss_weights=[1.0, 100.0])
    targets = [-2 * np.pi**2 * exact(interior), exact(boundary)]
    options = {"method": "levenberg_marquardt", "max_iterations": 60, "verbose": 0}
    kgrad.minimize(model, [interior, boundary], targets, **options)
    return time.perf_counter() - started, error_of(net(GRID).numpy())


def theirs(interior, boundary, seed):
    """The same network, points and loss, by Adam and then L-BFGS in float64. Its best, and when."""
    os.environ["DDE_BACKEND"] = "pytorch"
    import deepxde as dde
    import torch

    def equation(x, u):
        laplacian = sum(dde.grad.hessian(u, x, i=i, j=i) for i in range(2))
        return laplacian + 2 * np.pi**2 * torch.sin(np.pi * x).prod(1, keepdim=True)

    class Note(dde.callbacks.Callback):
        def on_epoch_end(self):
            if self.model.opt_name != "adam":  # Once in a thousand iterations.
                seen.append((error_of(self.model.predict(GRID)), time.perf_counter() - started))

    dde.config.set_default_float("float64")
    dde.config.set_random_seed(seed)
    seen, started = [], time.perf_counter()
    walls = dde.icbc.PointSetBC(boundary, exact(boundary))
    data = dde.data.PDE(dde.geometry.Rectangle([0, 0], [1, 1]), equation, walls, anchors=interior)
    model = dde.Model(data, dde.nn.FNN([2, 32, 1], "tanh", "Glorot uniform"))
    model.compile("adam", lr=1e-3, loss_weights=[1, 100])
    model.train(iterations=2000, display_every=2000)
    model.compile("L-BFGS", loss_weights=[1, 100])
    model.train(callbacks=[Note()])
    return min(seen)[::-1]


def partials(name, groups):
    net, x = networks.field(2), keras.Input((2,))
    found = {}
    for group in groups:
        found |= kgrad.Derivatives(net, (), partials={str(along): along for along in group})(x)
    model = keras.Model(x, keras.ops.hstack([found[key] for key in sorted(found)]))
    return keras_steps(name, model, net, "mse")


if __name__ == "__main__":
    timing.start_races()
    alongs = [(0,), (1,), (1, 1), (1, 1, 1)]
    field = [partials("together", [alongs]), partials("apart", [[along] for along in alongs])]
    draw = drawer(networks.field(2), 1024, lambda random, rows: random.random((rows, 4), "float32"))
    timing.race("step on u_t, u_x, u_xx and u_xxx", field, draw, 20)

    print("\n| seed | kgrad: s, error | DeepXDE: s, error | time over kgrad's |\n|--:|--:|--:|--:|")
    for seed in range(3):
        keras.utils.set_random_seed(seed)
        random = np.random.default_rng(seed)
        interior, boundary = random.random((1000, 2)), random.random((400, 2))
        boundary[range(400), random.integers(2, size=400)] = random.integers(2, size=400)
        first = ours(interior, boundary)
        with contextlib.redirect_stdout(io.StringIO()):
            second = theirs(interior, boundary, seed)
        cells = " | ".join(f"{seconds:.1f}, {error:.1e}" for seconds, error in (first, second))
        print(f"| {seed} | {cells} | {second[0] / first[0]:.1f} |", flush=True)
