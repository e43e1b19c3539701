"""A Helmholtz problem whose boundary and residual pull apart (Wang, Teng and Perdikaris, 2021).

The equation is laplacian(u) + u = q on [-1, 1]², and its solution is sin(pi x) sin(4 pi y). The
residual's gradient is so much the larger that a plain sum of the losses neglects the boundary.
"""

import keras
import numpy as np
from common import arguments
from keras import layers

import kgrad

options = arguments(__doc__, seeds={"type": int, "nargs": "+", "default": [0, 1, 2]})
BATCH, STEPS = 128, 20 if options.quick else 20_000


def exact(points):
    return np.sin(np.pi * points[:, 0]) * np.sin(4 * np.pi * points[:, 1])


def problem():
    hidden = [layers.Dense(50, "tanh") for _ in range(3)]
    net = keras.Sequential([keras.Input((2,)), *hidden, layers.Dense(1)])
    inside, edge = keras.Input((2,)), keras.Input((2,))
    at = kgrad.Derivatives(net, ["value", "laplacian"])(inside)
    return net, keras.Model([inside, edge], [at["laplacian"] + at["value"], net(edge)])


def relative_error(method, seed):
    keras.utils.set_random_seed(seed)
    random, rows = np.random.default_rng(seed), STEPS * BATCH
    interior, boundary = random.uniform(-1, 1, (2, rows, 2)).astype("float32")
    boundary[range(rows), random.integers(2, size=rows)] = random.choice([-1, 1], rows)
    net, model = problem()
    if method != "fixed weights":
        model = kgrad.MultiTask(model, method=method)
    rate = keras.optimizers.schedules.CosineDecay(3e-3, STEPS)
    steps_at_once = 1 if options.quick else 100
    model.compile(keras.optimizers.Adam(rate), ["mse", "mse"], steps_per_execution=steps_at_once)
    targets = [(1 - 17 * np.pi**2) * exact(interior), np.zeros(rows)]
    model.fit([interior, boundary], targets, batch_size=BATCH, shuffle=False, verbose=0)

    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 101)] * 2), axis=-1).reshape(-1, 2)
    error = net.predict(grid, batch_size=len(grid), verbose=0)[:, 0] - exact(grid)
    return np.linalg.norm(error) / np.linalg.norm(exact(grid))


print(f"relative L2 error after {STEPS:,} steps, for each seed:")
for method in ("fixed weights", "pcgrad", "config", "norm"):
    errors = [
        relative_error(method, seed) for seed in options.seeds[: 1 if options.quick else None]
    ]
    print(f"{method:14}", *(f"{error:.1e}" for error in errors), flush=True)
