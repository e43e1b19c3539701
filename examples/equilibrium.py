"""A deep equilibrium classifier (Bai, Kolter and Koltun) on the digits."""

import keras
from common import accuracy, arguments, digits
from keras import layers, ops

import kgrad

options = arguments(__doc__)
keras.utils.set_random_seed(0)
(x, y), (x_test, y_test) = digits()


class Cell(keras.Layer):
    """z -> tanh(z W + x). W is scaled to a norm below 1, so that a fixed point exists."""

    def build(self, z_shape, x_shape):
        self.kernel = self.add_weight(shape=(z_shape[-1], z_shape[-1]))

    def call(self, z, x):
        # The fourth root of |W'W|^2 bounds the spectral norm from above.
        bound = ops.sum(ops.matmul(ops.transpose(self.kernel), self.kernel) ** 2) ** 0.25
        return ops.tanh(ops.matmul(z, self.kernel) * (0.9 / bound) + x)


equilibrium = kgrad.FixedPoint(Cell(), max_steps=30, tolerance=1e-4)
model = keras.Sequential(
    [keras.Input((64,)), layers.Dense(32), equilibrium, layers.Dense(10, "softmax")]
)
model.compile(keras.optimizers.Adam(1e-2), "sparse_categorical_crossentropy")
model.fit(x, y, batch_size=449, epochs=4 if options.quick else 150, verbose=0)
print(f"test accuracy: {accuracy(model, x_test, y_test):.1%}")
print(f"worst residual in the last batch: {equilibrium.residual.numpy():.1e}")
