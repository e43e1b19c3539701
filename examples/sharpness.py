"""Follow the largest eigenvalues of the loss's Hessian along training, and check them."""

import common
import keras
import numpy as np
from scipy.sparse.linalg import eigsh

import kgrad

options = common.arguments(__doc__)
keras.utils.set_random_seed(0)
x, y, _ = common.diabetes()
model = keras.Sequential([keras.Input((10,)), keras.layers.Dense(3, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.1), "mse")


def gradient(flat):
    """Of the same loss, by hand in NumPy."""
    w1, b1, w2, b2 = flat[:30].reshape(10, 3), flat[30:33], flat[33:36], flat[36]
    hidden = np.tanh(x @ w1 + b1)
    errors = 2 * (hidden @ w2 + b2 - y) / len(x)
    inner = np.outer(errors, w2) * (1 - hidden**2)
    return np.concatenate([(x.T @ inner).ravel(), inner.sum(0), errors @ hidden, [errors.sum()]])


for stage in range(2 if options.quick else 6):
    top = eigsh(kgrad.curvature(model, x, y), 2, which="LA")[0][::-1]
    flat = np.concatenate([weight.ravel() for weight in model.get_weights()]).astype("float64")
    dense = [(gradient(flat + step) - gradient(flat - step)) / 2e-5 for step in 1e-5 * np.eye(37)]
    gap = np.abs(top - np.linalg.eigvalsh(dense)[:-3:-1]).max()
    print(f"epoch {5 * stage}: {top[0]:.3f} and {top[1]:.3f}; off a dense Hessian's by {gap:.0e}")
    model.fit(x, y, epochs=5, verbose=0)
