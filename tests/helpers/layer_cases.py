"""Every kgrad layer, with its forward pass and its gradients in NumPy."""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
from keras import layers, ops

import kgrad
from tests.helpers.data import normal

WIDTH = 3


@keras.saving.register_keras_serializable(package="tests")
class Affine(keras.Layer):
    """z -> z A + x, whose fixed point is x (I - A)^-1."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def build(self, z_shape, x_shape):
        self.matrix = self.add_weight(
            shape=(z_shape[-1],) * 2, initializer=keras.initializers.RandomUniform(-0.3, 0.3)
        )

    def call(self, z, x):
        return ops.matmul(z, self.matrix) + x


@keras.saving.register_keras_serializable(package="tests")
def steep_softmax(x):
    return ops.softmax(2 * x)


@dataclasses.dataclass
class Case:
    make: Callable
    #: (x, weights) -> y
    forward: Callable
    #: (x, weights, upstream) -> [dx, *weight gradients]
    backward: Callable
    #: (layer, x) -> what `check_gradients` should compare with, where that is not the layer.
    reference: Callable | None = None
    prepare: Callable = lambda layer: None


def rows(array):
    return array.reshape(-1, array.shape[-1])


def identity(make, backward, reference=None):
    return Case(make, lambda x, w: x, lambda x, w, u: [backward(u)], reference)


def straight_through(function, forward, surrogate, slope, smooth):
    return Case(
        lambda: kgrad.StraightThrough(function, surrogate=surrogate),
        lambda x, w: forward(x).astype("float32"),
        lambda x, w, u: [slope(x) * u],
        lambda layer, x: smooth(x),
    )


def clip_norm(u):
    norms = np.sqrt((u**2).sum(tuple(range(1, u.ndim)), keepdims=True))
    return u * np.minimum(1, 0.25 / norms)


def one_hot_backward(x, w, u):
    p = np.exp(2 * x) / np.exp(2 * x).sum(-1, keepdims=True)
    return [2 * p * (u - (u * p).sum(-1, keepdims=True))]


def quantizer(axis, step):
    step = np.asarray(step, "float32")

    def backward(x, w, u):
        scaled = x / step
        inside, levels = (scaled > -4) & (scaled < 3), np.round(np.clip(scaled, -4, 3))
        per_entry = rows(u * (levels - inside * scaled))
        count = x[0].size / step.size
        return [u * inside, per_entry.sum(0 if axis else None) / np.sqrt(count * 3)]

    def reference(layer, x):
        # The paper's own formulation, with its gradient scale on the step.
        scale = (np.prod(x.shape[1:]) / step.size * 3) ** -0.5
        size = layer.step * scale + ops.stop_gradient(layer.step * (1 - scale))
        clipped = ops.clip(x / size, -4, 3)
        return (clipped + ops.stop_gradient(ops.round(clipped) - clipped)) * size

    return Case(
        lambda: kgrad.LearnedStepQuantizer(3, axis=axis),
        lambda x, w: np.round(np.clip(x / step, -4, 3)) * step,
        backward,
        reference,
        lambda layer: setattr(layer, "step", step),
    )


def fixed_point_backward(x, w, u):
    inverse = np.linalg.inv(np.eye(WIDTH) - w[0])
    return [u @ inverse.T, rows(x @ inverse).T @ rows(u @ inverse.T)]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@keras.saving.register_keras_serializable(package="tests")
def flipped(upstream, inputs, outputs):
    return -upstream


CASES = {
    "Overridden": identity(
        lambda: kgrad.Overridden(
            keras.Sequential([layers.Identity()]), by_layer={layers.Identity: flipped}
        ),
        lambda u: -u,
        lambda layer, x: -x,
    ),
    "Linear": Case(
        lambda: kgrad.Linear(2, bias_initializer="ones"),
        lambda x, w: x @ w[0] + w[1],
        lambda x, w, u: [u @ w[0].T, rows(x).T @ rows(u), rows(u).sum(0)],
    ),
    "GradientReversal": identity(
        lambda: kgrad.GradientReversal(0.5), lambda u: -0.5 * u, lambda layer, x: -0.5 * x
    ),
    "GradientScale": identity(
        lambda: kgrad.GradientScale(3.0), lambda u: 3 * u, lambda layer, x: 3 * x
    ),
    "GradientClip value": identity(
        lambda: kgrad.GradientClip(value=0.05), lambda u: np.clip(u, -0.05, 0.05)
    ),
    "GradientClip norm": identity(lambda: kgrad.GradientClip(norm=0.25), clip_norm),
    "StraightThrough round": straight_through("round", np.round, None, np.ones_like, lambda x: x),
    "StraightThrough floor": straight_through(
        "floor", np.floor, "sigmoid", lambda x: sigmoid(x) * sigmoid(-x), ops.sigmoid
    ),
    "StraightThrough sign": straight_through(
        "sign", np.sign, "hard_tanh", lambda x: np.abs(x) <= 1, ops.hard_tanh
    ),
    "StraightThrough heaviside": straight_through(
        "heaviside", lambda x: x > 0, "fast_sigmoid", lambda x: (1 + np.abs(x)) ** -2, ops.softsign
    ),
    "StraightThrough one_hot": Case(
        lambda: kgrad.StraightThrough("one_hot", surrogate=steep_softmax),
        lambda x, w: np.eye(WIDTH)[x.argmax(-1)],
        one_hot_backward,
        lambda layer, x: steep_softmax(x),
    ),
    "LearnedStepQuantizer": quantizer(None, 0.25),
    "LearnedStepQuantizer per channel": quantizer(-1, [0.25, 0.5, 0.125]),
    "FixedPoint": Case(
        lambda: kgrad.FixedPoint(Affine(), max_steps=40, tolerance=1e-6),
        lambda x, w: x @ np.linalg.inv(np.eye(WIDTH) - w[0]),
        fixed_point_backward,
    ),
    "Derivatives": Case(
        lambda: kgrad.Derivatives(
            keras.Sequential(
                [keras.Input((None, WIDTH)), layers.Dense(1, "exponential", use_bias=False)]
            ),
            "gradient",
        ),
        lambda x, w: np.exp(x @ w[0]) * w[0].T,
        lambda x, w, u: [
            np.exp(x @ w[0]) * (u @ w[0]) * w[0].T,
            rows(x * (u @ w[0]) + u).T @ rows(np.exp(x @ w[0])),
        ],
    ),
}
# Multiples of 1/64 plus 1/128: exact in float16, and on no threshold of any layer.
X = ((np.round(normal(2, 4, WIDTH) * 48) + 0.5) / 64).astype("float32")


def only(outputs):
    return keras.tree.flatten(outputs)[0]


def built(case):
    """The layer, behind an identity kernel whose update shows the input gradient."""
    inputs, layer = keras.Input((None, WIDTH)), case.make()
    front = layers.Dense(WIDTH, use_bias=False, kernel_initializer="identity")
    model = keras.Model(inputs, only(layer(front(inputs))))
    case.prepare(layer)
    return model, layer
