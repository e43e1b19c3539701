"""Models that can be solved by hand."""

import queue

import keras
import numpy as np
from keras import layers, ops

import kgrad


def mlp(inputs=3, outputs=2, *, hidden=5, head=None, activation="tanh", dense=layers.Dense):
    options = {"bias_initializer": "random_normal"}
    return keras.Sequential(
        [
            keras.Input((inputs,), name="features"),
            dense(hidden, activation, name="hidden", **options),
            dense(outputs, head, name="head", **options),
        ]
    )


def mlp_derivatives(model, x):
    """The Jacobian and Hessian of a tanh `mlp`, before its head, in closed form."""
    w1, b1, w2, _ = (w.astype("float64") for w in model.get_weights())
    h = np.tanh(x @ w1 + b1)
    slope, bend = 1 - h**2, -2 * h * (1 - h**2)
    return np.einsum("ih,nh,hk->nki", w1, slope, w2), np.einsum(
        "ih,jh,nh,hk->nkij", w1, w1, bend, w2
    )


class Counter(keras.Layer):
    """The identity; counts how often Python runs it, which in compiled code means tracing."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self._calls = queue.SimpleQueue()  # kgrad would follow or refuse a count that it can see.

    @property
    def calls(self):
        return self._calls.qsize()

    def call(self, inputs):
        self._calls.put(None)
        return inputs


def square(width=1):
    return keras.Sequential([keras.Input((width,)), layers.Lambda(lambda x: x * x)])


class Subclassed(keras.Model):
    def __init__(self, inner, after=None):
        super().__init__()
        self.inner, self.after = inner, after or (lambda y: y)

    def call(self, inputs):
        return self.after(self.inner(inputs))


def ending(net, last):
    inputs = keras.Input((3,))
    return keras.Model(inputs, last(net(inputs)))


def text_model(dtype="int32"):
    return keras.Sequential(
        [
            keras.Input((None,), dtype=dtype, name="tokens"),
            layers.Embedding(9, 3, mask_zero=True, name="embed"),
            layers.GlobalAveragePooling1D(),
            layers.Dense(1, "tanh"),
        ]
    )


def two_inputs(as_dict=True):
    z, a = keras.Input((1,), name="z"), keras.Input((1,), name="a")
    return keras.Model({"z": z, "a": a} if as_dict else [z, a], 3 * z + a)


def line_layer(rule, base=keras.Layer):
    """y = w x with w = 0.5, whose rule is `rule(inputs, upstream, variables)`."""

    class Line(base):
        def build(self, input_shape):
            self.w = self.add_weight(shape=(1, 1), initializer=keras.initializers.Constant(0.5))

        @kgrad.custom_gradient
        def call(self, inputs):
            def grad(upstream, variables=None):
                return rule(inputs, upstream, variables)

            return ops.matmul(inputs, self.w), grad

    return Line(name="line")


@kgrad.custom_gradient
def cube(x):
    square = x * x
    return square * x, lambda upstream: 3 * square * upstream


def line_model(dense=kgrad.Linear):
    net = keras.Sequential(
        [dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(0.5))]
    )
    return kgrad.Regularized(net, [kgrad.GradientPenalty(10, target_norm=0)])


class Applied(keras.Layer):
    """A function as a layer, with no shape inference of its own."""

    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, inputs):
        return self.function(inputs)


class Gated(keras.Layer):
    """`x + gate * function(x)`, with a gate that starts at zero."""

    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function
        self.gate = self.add_weight(name="gate", shape=(), initializer="zeros")

    def call(self, x):
        return x + self.gate * self.function(x)

    def compute_output_shape(self, input_shape):
        return input_shape


class Tied(keras.Layer):
    """A dense layer whose kernel is used again, behind a gate that starts at zero."""

    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.gate = self.add_weight(name="gate", shape=(), initializer="zeros")
        self.dense = layers.Dense(width, use_bias=False)

    def build(self, input_shape):
        self.dense.build(input_shape)

    def call(self, x):
        return self.dense(x) + self.gate * ops.tanh(ops.matmul(x, ops.transpose(self.dense.kernel)))

    def compute_output_shape(self, input_shape):
        return input_shape
