"""Wrong rules and right layers, for the checker's tests and for `benchmarks/checker.py`."""

import itertools

import keras
import numpy as np
from keras import layers, ops

import kgrad

FAULTS = {
    "sign": lambda gradient, _: -gradient,
    "transpose": lambda gradient, _: ops.transpose(gradient),
    "mean for sum": lambda gradient, _: gradient / 4,
    "1% off": lambda gradient, _: gradient * 1.01,
    "upstream ignored": lambda _, alternatives: alternatives["ones"],
    "swapped": lambda _, alternatives: alternatives["other"],
    "one entry": lambda gradient, _: gradient + 0.05 * ops.max(ops.abs(gradient)) * _one_entry(),
    "second order": lambda _, alternatives: alternatives["detached"],
}
TENSORS = ("inputs", "left", "right")


def _one_entry():
    return ops.reshape(ops.one_hot(6, 16), (4, 4))


class Bilinear(keras.Layer):
    """tanh(x L) R with 4x4 everything, so that no fault gives itself away by its shape.

    With `opaque`, autodiff cannot see the forward pass, which leaves only finite differences.
    """

    def __init__(self, fault=None, tensor=None, opaque=False):
        super().__init__(name="bilinear")
        self.fault, self.tensor, self.opaque = fault, tensor, opaque

    def build(self, input_shape):
        self.left = self.add_weight(name="left", shape=(4, 4))
        self.right = self.add_weight(name="right", shape=(4, 4))

    @kgrad.custom_gradient
    def call(self, inputs):
        def backward(upstream, hidden):
            inner = ops.matmul(upstream, ops.transpose(self.right)) * (1 - hidden**2)
            return {
                "inputs": ops.matmul(inner, ops.transpose(self.left)),
                "left": ops.matmul(ops.transpose(inputs), inner),
                "right": ops.matmul(ops.transpose(hidden), upstream),
            }

        def grad(upstream):
            gradients = backward(upstream, hidden)
            if self.fault:
                alternatives = {
                    "ones": backward(ops.ones_like(upstream), hidden)[self.tensor],
                    "other": gradients["right" if self.tensor == "left" else "left"],
                    "detached": backward(upstream, ops.stop_gradient(hidden))[self.tensor],
                }
                gradients[self.tensor] = FAULTS[self.fault](gradients[self.tensor], alternatives)
            return gradients.pop("inputs"), gradients

        hidden = ops.tanh(ops.matmul(inputs, self.left))
        outputs = ops.matmul(hidden, self.right)
        return ops.stop_gradient(outputs) if self.opaque else outputs, grad


WRONG_RULES = list(itertools.product(FAULTS, TENSORS, (False, True)))


def is_caught(fault, tensor, opaque, seed=0):
    """Whether the checker fails the rule and names the tensors at fault, and only those."""
    keras.utils.set_random_seed(seed)
    x = np.random.default_rng(seed).standard_normal((4, 4))
    order = 2 if fault == "second order" else 1
    report = kgrad.check_gradients(
        Bilinear(fault, tensor, opaque), x, order=order, seed=seed, raise_on_failure=False
    )
    if order == 2:  # What the detached value depends on.
        return report.failures == ["inputs", "bilinear/left"]
    return report.failures == [tensor if tensor == "inputs" else f"bilinear/{tensor}"]


def _relu_network():
    return keras.Sequential([layers.Dense(32, "relu"), layers.Dense(32, "relu"), layers.Dense(3)])


def _convolutional_network():
    return keras.Sequential(
        [
            layers.Conv2D(4, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(3, "softmax"),
        ]
    )


_ROWS, _STEPS, _IMAGES = [(3, 5)], [(2, 4, 3)], [(2, 6, 5, 2)]
STOCK_LAYERS = {
    "Dense": (lambda: layers.Dense(4, "tanh"), _ROWS),
    "EinsumDense": (lambda: layers.EinsumDense("abc,cd->abd", (4, 2), bias_axes="d"), _STEPS),
    "Conv1D": (lambda: layers.Conv1D(2, 2, activation="relu"), _STEPS),
    "Conv2D": (lambda: layers.Conv2D(3, 3, padding="same"), _IMAGES),
    "Conv2DTranspose": (lambda: layers.Conv2DTranspose(2, 2, strides=2), _IMAGES),
    "DepthwiseConv2D": (lambda: layers.DepthwiseConv2D(2), _IMAGES),
    "SeparableConv2D": (lambda: layers.SeparableConv2D(3, 2), _IMAGES),
    "MaxPooling2D": (layers.MaxPooling2D, _IMAGES),
    "AveragePooling1D": (lambda: layers.AveragePooling1D(2), _STEPS),
    "GlobalMaxPooling1D": (layers.GlobalMaxPooling1D, _STEPS),
    "UpSampling2D": (lambda: layers.UpSampling2D(interpolation="bilinear"), _IMAGES),
    "BatchNormalization": (layers.BatchNormalization, _ROWS),
    "LayerNormalization": (layers.LayerNormalization, _ROWS),
    "GroupNormalization": (lambda: layers.GroupNormalization(2), _IMAGES),
    "RMSNormalization": (layers.RMSNormalization, _ROWS),
    "UnitNormalization": (layers.UnitNormalization, _ROWS),
    "ReLU": (lambda: layers.ReLU(max_value=1.0), _ROWS),
    "PReLU": (layers.PReLU, _ROWS),
    "ELU": (layers.ELU, _ROWS),
    "gelu": (lambda: layers.Activation("gelu"), _ROWS),
    "hard_sigmoid": (lambda: layers.Activation("hard_sigmoid"), _ROWS),
    "Softmax": (layers.Softmax, _ROWS),
    "Dropout": (lambda: layers.Dropout(0.5), _ROWS),
    "SimpleRNN": (lambda: layers.SimpleRNN(3), _STEPS),
    "GRU": (lambda: layers.GRU(2, return_sequences=True), _STEPS),
    "LSTM": (lambda: layers.LSTM(2, return_state=True), _STEPS),
    "MultiHeadAttention": (lambda: layers.MultiHeadAttention(2, 2), _STEPS * 2),
    "Attention": (layers.Attention, _STEPS * 2),
    "Multiply": (layers.Multiply, _ROWS * 2),
    "Maximum": (layers.Maximum, _ROWS * 2),
    "Dot": (lambda: layers.Dot(1, normalize=True), _ROWS * 2),
    "ReLU network": (_relu_network, [(16, 5)]),
    "convolutional network": (_convolutional_network, _IMAGES),
}
SCALES = (1e-3, 1.0, 1e3)


def check_stock_layer(name, seed, scale):
    keras.utils.set_random_seed(seed)
    make, shapes = STOCK_LAYERS[name]
    random = np.random.default_rng(seed)
    x = [scale * random.standard_normal(shape) for shape in shapes]
    return kgrad.check_gradients(
        make(),
        x if len(x) > 1 else x[0],
        seed=seed,
        training=bool(seed % 2),
        raise_on_failure=False,
    )
