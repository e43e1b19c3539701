"""Revive a dead ReLU with a surrogate gradient, without editing the network."""

import common
import keras
import numpy as np
from keras import ops

import kgrad

common.arguments(__doc__)
x = np.linspace(0.1, 1, 32)[:, None]
y = 2 * x + 1


def leaky(upstream, inputs, outputs):
    return ops.where(inputs > 0, upstream, 0.3 * upstream)


for name in ("plain", "surrogate"):
    net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "relu")])
    net.set_weights([np.array([[-1.0]]), np.array([-1.0])])  # Zero for every x.
    model = net if name == "plain" else kgrad.Overridden(net, by_activation={"relu": leaky})
    model.compile(keras.optimizers.SGD(0.5, momentum=0.6), "mse")
    model.fit(np.tile(x, (60, 1)), np.tile(y, (60, 1)), shuffle=False, epochs=2, verbose=0)
    slope, intercept = (weight.item() for weight in net.get_weights())
    print(f"{name}: slope {slope:.2f}, intercept {intercept:.2f}")
print("least squares: slope {:.2f}, intercept {:.2f}".format(*np.polyfit(x[:, 0], y[:, 0], 1)))
