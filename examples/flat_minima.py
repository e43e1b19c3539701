"""Sharpness-aware training on the digits, with a fifth of the training labels flipped.

Its step costs two plain ones, so plain training gets twice the epochs.
"""

import keras
import numpy as np
from common import accuracy, arguments, digits, summary
from keras import layers
from scipy.sparse.linalg import eigsh

import kgrad

options = arguments(__doc__)
SEEDS, EPOCHS = (1, 1) if options.quick else (3, 100)
(x, y), (x_test, y_test) = digits()
# Name: (wrapper, epochs). The distances are round numbers, not tuned.
METHODS = {
    "plain": (lambda net: net, 2 * EPOCHS),
    "SAM, rho 0.05": (kgrad.SharpnessAware, EPOCHS),
    "SAM, rho 0.2": (lambda net: kgrad.SharpnessAware(net, rho=0.2), EPOCHS),
    "adaptive, rho 2": (lambda net: kgrad.SharpnessAware(net, rho=2, adaptive=True), EPOCHS),
}


def flipped(labels, seed):
    random = np.random.default_rng(seed)
    is_wrong = random.permutation(len(labels)) < len(labels) // 5
    return (labels + is_wrong * random.integers(1, 10, len(labels))) % 10


def train(wrap, epochs, seed):
    """The test accuracy, and the largest eigenvalue of the training loss's Hessian."""
    keras.utils.set_random_seed(seed)
    labels = flipped(y, seed)
    hidden = [layers.Dense(128, "relu") for _ in range(2)]
    model = wrap(keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10, "softmax")]))
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "sparse_categorical_crossentropy")
    model.fit(x, labels, batch_size=64, epochs=epochs, verbose=0)
    (top,), _ = eigsh(kgrad.curvature(model, x, labels), 1, which="LA", tol=1e-3)
    return accuracy(model, x_test, y_test), top


print(f"{'':16} {'epochs':>6} {'accuracy, %':>12} {'top eigenvalue':>15}")
for name, (wrap, epochs) in METHODS.items():
    scores, tops = zip(*(train(wrap, epochs, seed) for seed in range(SEEDS)))
    sharpness = f"{np.mean(tops):.1f} ± {np.std(tops):.1f}"
    print(f"{name:16} {epochs:6} {summary(scores):>12} {sharpness:>15}", flush=True)
