"""Clean accuracy, and accuracy under a gradient-based perturbation, for four regularizers."""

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
SIZES = [0, 0.025, 0.05, 0.1]
# Name: (weight decay, penalties). The factors are round numbers, not tuned.
METHODS = {
    "no penalty": lambda: (None, []),
    "weight decay": lambda: (keras.regularizers.L2(1e-3), []),
    "cross-Lipschitz": lambda: (None, [kgrad.CrossLipschitz(0.03, logits=True)]),
    "Jacobian norm": lambda: (None, [kgrad.JacobianNorm(0.01, logits=True)]),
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


def under_attack(net):
    """One signed step (FGSM) along the gradient of the cross-entropy, taken from the logits."""
    upstream = net.predict(x_test, batch_size=1024, verbose=0)
    # p - one_hot, summed so that it survives where p rounds to 1.
    rows = np.arange(len(y_test))
    upstream[rows, y_test] = 0
    upstream[rows, y_test] = -upstream.sum(axis=1)
    step = np.sign(kgrad.gradient(net, x_test, upstream=upstream, logits=True))
    return [accuracy(net, np.clip(x_test + size * step, 0, 1), y_test) for size in SIZES]


figure, ax = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
print(f"{'accuracy, %':16}", *(f"{f'step {size}':>12}" for size in SIZES))
for name, method in METHODS.items():
    runs = []
    for seed in range(SEEDS):
        keras.utils.set_random_seed(seed)
        runs.append(under_attack(train(*method())))
    print(f"{name:16}", *(f"{summary(column):>12}" for column in np.transpose(runs)), flush=True)
    ax.errorbar(SIZES, 100 * np.mean(runs, 0), 100 * np.std(runs, 0), marker="o", label=name)
ax.set(xlabel="perturbation of each pixel", ylabel="test accuracy, %")
ax.legend()
figure.savefig(options.output / "robustness.png", dpi=100)
