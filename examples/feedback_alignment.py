"""A rule that is deliberately not the true gradient: feedback alignment (Lillicrap and others).

Errors go backward through a fixed random matrix in place of the kernel's transpose.
"""

import keras
from common import accuracy, arguments, digits
from keras import layers, ops

import kgrad

options = arguments(__doc__)
(x, y), (x_test, y_test) = digits()


class AlignedDense(keras.Layer):
    def __init__(self, units):
        super().__init__()
        self.units = units

    def build(self, input_shape):
        shape = (input_shape[-1], self.units)
        self.kernel = self.add_weight(name="kernel", shape=shape)
        self.feedback = self.add_weight(name="feedback", shape=shape, trainable=False)

    @kgrad.custom_gradient
    def call(self, inputs):
        def grad(upstream):
            input_grad = ops.matmul(upstream, ops.transpose(self.feedback))
            return input_grad, {"kernel": ops.matmul(ops.transpose(inputs), upstream)}

        return ops.matmul(inputs, self.kernel), grad


# The checker rightly objects, until `reference` states the gradient that is meant.
layer = AlignedDense(3)
print(
    "as a true gradient, wrong:",
    kgrad.check_gradients(layer, x[:4], raise_on_failure=False).failures,
)


def intended(inputs):
    return ops.matmul(inputs, layer.feedback) + ops.matmul(ops.stop_gradient(inputs), layer.kernel)


print(
    "against the reference, passed:", kgrad.check_gradients(layer, x[:4], reference=intended).passed
)

for name, dense in {
    "backpropagation": lambda units: layers.Dense(units, use_bias=False),
    "feedback alignment": AlignedDense,
}.items():
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((64,)), dense(64), layers.ReLU(), dense(64), layers.ReLU(), dense(10)]
    )
    model.compile(
        keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )
    model.fit(x, y, epochs=2 if options.quick else 60, verbose=0)
    print(f"{name}: {accuracy(model, x_test, y_test):.1%}")
