"""Clean accuracy, and accuracy under perturbations that follow the gradient, for five trainings."""

import keras
import matplotlib.pyplot as plt
import numpy as np
from common import FASHION, accuracy, arguments, digits, fashion_mnist, summary
from keras import layers

import kgrad

options = arguments(__doc__, fashion_mnist=FASHION)
(x, y), (x_test, y_test) = (
    fashion_mnist(options.fashion_mnist) if options.fashion_mnist else digits()
)
SEEDS, EPOCHS = (1, 1) if options.quick else (3, 8 if options.fashion_mnist else 60)
SIZES, STEPS = [0.05, 0.1], [1, 2 if options.quick else 20]
# Name: (weight decay, penalties). The factors are round numbers, not tuned.
METHODS = {
    "no penalty": lambda: (None, []),
    "weight decay": lambda: (keras.regularizers.L2(1e-3), []),
    "cross-Lipschitz": lambda: (None, [kgrad.CrossLipschitz(0.03, logits=True)]),
    "Jacobian norm": lambda: (None, [kgrad.JacobianNorm(0.01, logits=True)]),
    "adversarial": lambda: (None, [kgrad.Adversarial(1.0, epsilon=0.1, steps=5, clip=(0, 1))]),
}


def train(decay, penalties):
    sizes = ((128, "relu"), (128, "relu"), (10, "softmax"))
    net = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            *(layers.Dense(*size, kernel_regularizer=decay) for size in sizes),
        ]
    )
    model = kgrad.Regularized(net, penalties)
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x, y, batch_size=128, epochs=EPOCHS, verbose=0)
    return net


def uphill(net, images):
    """The sign of the cross-entropy's gradient, taken from the logits."""
    upstream = net.predict(images, batch_size=1024, verbose=0)
    # This is p - one_hot, summed so that it survives where p rounds to 1.
    rows = np.arange(len(y_test))
    upstream[rows, y_test] = 0
    upstream[rows, y_test] = -upstream.sum(axis=1)
    return np.sign(kgrad.gradient(net, images, upstream=upstream, logits=True))


def perturbed_accuracy(net, size, steps):
    """After signed steps that keep each pixel within `size`: FGSM for one step, PGD for more."""
    images, length = x_test, size * min(1, 2.5 / steps)
    low, high = np.maximum(x_test - size, 0), np.minimum(x_test + size, 1)
    for _ in range(steps):
        images = np.clip(images + length * uphill(net, images), low, high)
    return accuracy(net, images, y_test)


figure, ax = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
columns = [(size, steps) for steps in STEPS for size in SIZES]
print(f"{'accuracy, %':16} {'clean':>12}", *(f"{f'{a} in {n}':>12}" for a, n in columns))
for name, method in METHODS.items():
    runs = []
    for seed in range(SEEDS):
        keras.utils.set_random_seed(seed)
        net = train(*method())
        runs.append(
            [accuracy(net, x_test, y_test), *(perturbed_accuracy(net, *c) for c in columns)]
        )
    print(f"{name:16}", *(f"{summary(column):>12}" for column in np.transpose(runs)), flush=True)
    worst = 100 * np.array(runs)[:, [0, -2, -1]]
    ax.errorbar([0, *SIZES], worst.mean(0), worst.std(0), marker="o", label=name)
ax.set(xlabel=f"perturbation of each pixel, in {STEPS[-1]} steps", ylabel="test accuracy, %")
ax.legend()
figure.savefig(options.output / "robustness.png", dpi=100)
