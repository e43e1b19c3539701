"""Fit the frequency of a drum's mode, J0(k r), with SciPy's Bessel functions inside `fit`."""

import common
import keras
import numpy as np
import scipy.optimize
import scipy.special

import kgrad
from kgrad.ops import numpy_function

common.arguments(__doc__)


@kgrad.custom_gradient
def j0(x):
    def grad(upstream):
        return -upstream * numpy_function(scipy.special.j1, x)

    return numpy_function(scipy.special.j0, x), grad


random = np.random.default_rng(0)
radii = random.uniform(0, 1, (200, 1))
heights = scipy.special.j0(2.405 * radii) + 0.05 * random.standard_normal(radii.shape)

frequency = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
model = keras.Sequential([keras.Input((1,)), frequency, keras.layers.Lambda(j0)])
model.compile(keras.optimizers.SGD(3.0), "mse")
model.fit(radii, heights, batch_size=200, epochs=25, verbose=0)

(expected,), _ = scipy.optimize.curve_fit(
    lambda r, k: scipy.special.j0(k * r), radii[:, 0], heights[:, 0]
)
print(f"k from fit: {frequency.kernel.numpy().item():.3f}; from SciPy's curve_fit: {expected:.3f}")
