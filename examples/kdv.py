"""Find a = 6 and b = 1 in u_t + a u u_x + b u_xxx = 0, from two solitons that pass each other."""

import keras
import numpy as np
from common import arguments
from keras import layers, ops

import kgrad

options = arguments(__doc__, seed={"type": int, "default": 0})
POINTS, ITERATIONS = (40, 2) if options.quick else (2000, 100)
keras.utils.set_random_seed(options.seed)


def solitons(t, x):
    """Hirota's solution 2 (log f)_xx, where f is a sum of exponentials with these rates in x."""
    slow, fast = np.exp(x - t), np.exp(2 * x - 8 * t)
    terms, rates = np.stack([1 + 0 * x, slow, fast, slow * fast / 9]), np.arange(4)
    f, f_x, f_xx = (rates**order @ terms for order in range(3))
    return 2 * (f_xx / f - (f_x / f) ** 2)


points = np.random.default_rng(options.seed).uniform([-1, -6], [1, 6], (POINTS, 2))

tx = keras.Input((2,))
net = keras.Sequential([tx, layers.Dense(20, "tanh"), layers.Dense(20, "tanh"), layers.Dense(1)])
u = kgrad.Derivatives(net, "value", partials={"t": (0,), "x": (1,), "xxx": (1, 1, 1)})(tx)
coefficients = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
residual = u["t"] + coefficients(ops.hstack([u["value"] * u["x"], u["xxx"]]))
model = keras.Model(tx, [u["value"], residual])
model.compile(loss=["mse", "mse"], loss_weights=[1.0, 0.01])
targets = [solitons(*points.T), np.zeros(POINTS)]
kgrad.minimize(model, points, targets, method="levenberg_marquardt", max_iterations=ITERATIONS)

a, b = coefficients.get_weights()[0][:, 0]
print(f"a = {a:.5f}, b = {b:.5f}; off by {abs(a / 6 - 1):.4%} and {abs(b - 1):.4%}")
