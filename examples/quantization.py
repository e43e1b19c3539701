"""Quantisation-aware training at 2 and 4 bits, against float and against rounding afterwards."""

import collections

import keras
import tensorflow as tf
from common import accuracy, arguments, digits, summary
from keras import layers, ops

import kgrad

options = arguments(__doc__)
SEEDS, EPOCHS, WIDTHS = (1, 2, (2,)) if options.quick else (3, 40, (4, 2))
(x, y), (x_test, y_test) = digits()


class QuantizedDense(layers.Dense):
    """Quantises its kernel, with a step per unit, and its non-negative input."""

    def __init__(self, units, activation, bits):
        super().__init__(units, activation)
        self.of_kernel = kgrad.LearnedStepQuantizer(bits, axis=-1)
        self.of_input = kgrad.LearnedStepQuantizer(bits, signed=False)

    def build(self, input_shape):
        super().build(input_shape)
        self.of_kernel.build(self.kernel.shape)
        self.of_input.build(input_shape)

    def call(self, inputs):
        product = ops.matmul(self.of_input(inputs), self.of_kernel(self.kernel))
        return self.activation(product + self.bias)


def network(dense):
    return keras.Sequential(
        [keras.Input((64,)), dense(32, "relu"), dense(32, "relu"), dense(10, "softmax")]
    )


def train(model, rate):
    schedule = keras.optimizers.schedules.CosineDecay(rate, 22 * EPOCHS)
    model.compile(keras.optimizers.Adam(schedule), "sparse_categorical_crossentropy")
    model.fit(x, y, batch_size=64, epochs=EPOCHS, verbose=0)
    return accuracy(model, x_test, y_test)


results = collections.defaultdict(list)
for seed in range(SEEDS):
    keras.utils.set_random_seed(seed)
    exact = network(layers.Dense)
    results["float"].append(train(exact, 1e-2))
    for bits in WIDTHS:
        model = network(lambda *arguments, bits=bits: QuantizedDense(*arguments, bits))
        for layer, trained in zip(model.layers, exact.layers):
            layer.kernel.assign(trained.kernel.numpy())
            layer.bias.assign(trained.bias.numpy())
        model(x, training=True)  # Sets the steps from the data, and trains nothing.
        results[f"{bits} bits, rounded afterwards"].append(accuracy(model, x_test, y_test))
        results[f"{bits} bits, trained"].append(train(model, 3e-3))
for name, values in results.items():
    print(f"{name}: {summary(values)} %")

if keras.config.backend() != "torch":
    model.export(options.output / "saved", verbose=False)
    loaded = tf.saved_model.load(options.output / "saved")
    served = loaded.serve(x_test).numpy()
    print(f"the last model, exported: {(served.argmax(1) == y_test).mean():.1%}")
