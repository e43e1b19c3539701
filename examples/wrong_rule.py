"""A widely copied rule that runs and is wrong, caught by the checker and then mended."""

import keras
import numpy as np
from keras import ops

import kgrad


class Slope(keras.Layer):
    def build(self, input_shape):
        self.w = self.add_weight(name="w", shape=(), initializer=keras.initializers.Constant(0.5))


class Wrong(Slope):
    @kgrad.custom_gradient
    def call(self, inputs):
        def grad(upstream, variables):
            return upstream * self.w, variables  # The weights, in place of their gradients.

        return inputs * self.w, grad


class Mended(Slope):
    @kgrad.custom_gradient
    def call(self, inputs):
        def grad(upstream):
            return upstream * self.w, {"w": ops.sum(upstream * inputs)}

        return inputs * self.w, grad


x = np.arange(-1, 5, dtype="float32")[:, None]
for layer in (Wrong(), Mended()):
    print(kgrad.check_gradients(layer, x, raise_on_failure=False))
    model = keras.Sequential([layer])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(x, 2 * x - 1, epochs=60, verbose=0)
    print(f"{layer.name}: trained to w = {layer.w.numpy():.3f}; the best fit is {53 / 31:.3f}\n")
