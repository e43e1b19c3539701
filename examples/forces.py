"""Learn a potential energy from forces alone. The forces are minus the model's gradient."""

import keras
import numpy as np
from common import arguments
from keras import layers

import kgrad

options = arguments(__doc__)
keras.utils.set_random_seed(0)

# A double well in two dimensions: E = (x^2 - 1)^2 + (y - x / 2)^2.
positions = np.random.default_rng(0).uniform(-1.5, 1.5, (2500, 2)).astype("float32")
x, y = positions.T
energies = (x**2 - 1) ** 2 + (y - x / 2) ** 2
forces = -np.stack([4 * x * (x**2 - 1) - (y - x / 2), 2 * (y - x / 2)], axis=1)
train, test = slice(0, 2000), slice(2000, None)

energy = keras.Sequential(
    [keras.Input((2,)), layers.Dense(64, "silu"), layers.Dense(64, "silu"), layers.Dense(1)]
)
inputs = keras.Input((2,))
model = keras.Model(inputs, -kgrad.Derivatives(energy, "gradient")(inputs)["gradient"])
epochs = 5 if options.quick else 100
model.compile(
    keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-2, 32 * epochs)), "mse"
)
model.fit(positions[train], forces[train], batch_size=64, epochs=epochs, verbose=0)

force_error = model.predict(positions[test], verbose=0) - forces[test]
energy_error = energy.predict(positions[test], verbose=0)[:, 0] - energies[test]
print(f"force error, relative: {force_error.std() / forces[test].std():.4f}")
# Forces fix the energy only up to a constant, which the standard deviation ignores.
print(f"energy error, relative: {energy_error.std() / energies[test].std():.4f}")
