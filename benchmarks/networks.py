"""The benchmark networks as Keras models, and random weights for them."""

import keras
import numpy as np
from keras import layers

IG_STEPS, FACTOR, RATE = 32, 0.1, 0.01


def mlp(classes=10, dense=layers.Dense):
    return keras.Sequential(
        [keras.Input((784,)), dense(256, "relu"), dense(256, "relu"), dense(classes)]
    )


def cnn():
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(16, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(10),
        ]
    )


def field(inputs, depth=4, width=64):
    hidden = [layers.Dense(width, "tanh") for _ in range(depth)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(1)])


def random_weights(shapes, random):
    scales = [np.prod(shape[:-1]) ** -0.5 if len(shape) > 1 else 0.1 for shape in shapes]
    return [
        (scale * random.standard_normal(shape)).astype("float32")
        for shape, scale in zip(shapes, scales)
    ]
