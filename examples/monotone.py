"""Make diabetes progression rise with BMI, blood pressure and triglycerides, and fall with HDL."""

import keras
import matplotlib.pyplot as plt
import numpy as np
from common import arguments, diabetes, split
from keras import layers

import kgrad

options = arguments(__doc__)
features, progression, names = diabetes()
(x, y), (x_test, y_test) = split(features, progression)
increasing, decreasing = [names.index(name) for name in ("bmi", "bp", "s5")], [names.index("s3")]

figure, axes = plt.subplots(1, 2, figsize=(8, 3), sharey=True, layout="constrained")
for ax, factor in zip(axes, (0.0, 100.0)):
    keras.utils.set_random_seed(0)
    net = keras.Sequential(
        [keras.Input((10,)), layers.Dense(64, "tanh"), layers.Dense(64, "tanh"), layers.Dense(1)]
    )
    model = kgrad.Regularized(
        net, [kgrad.Monotonic(factor, increasing=increasing, decreasing=decreasing)]
    )
    model.compile(keras.optimizers.Adam(3e-3), "mse")
    model.fit(x, y, epochs=5 if options.quick else 100, verbose=0)

    slopes = kgrad.gradient(model, x_test)
    violations = np.c_[slopes[:, increasing] < 0, slopes[:, decreasing] > 0].mean()
    error = np.mean((model.predict(x_test, verbose=0)[:, 0] - y_test) ** 2)
    print(f"factor {factor:g}: test error {error:.3f}, violations {violations:.1%}")

    grid, patients = np.linspace(-2, 2, 40), np.repeat(x_test[:15, None], 40, axis=1)
    patients[:, :, names.index("bp")] = grid
    ax.plot(grid, model.predict(patients.reshape(-1, 10), verbose=0).reshape(15, 40).T, lw=1)
    ax.set(title=f"factor {factor:g}", xlabel="blood pressure, standardised")
axes[0].set_ylabel("predicted progression")
figure.savefig(options.output / "monotone.png", dpi=100)
