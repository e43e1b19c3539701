"""ResNet-18 and an encoder in Keras, with random weights that torch can take."""

import functools
import itertools

import keras
import numpy as np
from keras import layers

from benchmarks import native_torch

TOKENS, WIDTH = 32, 768


def resnet(smooth=False):
    """The Keras model, with its layers named as torch's weights are, but with dashes.

    If `smooth`, it has softplus and average pooling, and so no ties.
    """
    activation = functools.partial(layers.Activation, "softplus") if smooth else layers.ReLU
    pooling = layers.AveragePooling2D if smooth else layers.MaxPooling2D

    def convolve(x, filters, size, stride, name, norm):
        x = layers.ZeroPadding2D(size // 2)(x) if stride > 1 and size > 1 else x
        padding = "valid" if stride > 1 else "same"
        x = layers.Conv2D(
            filters,
            size,
            stride,
            padding,
            use_bias=False,
            kernel_initializer="he_normal",
            name=name,
        )(x)
        return layers.BatchNormalization(epsilon=1e-5, name=norm)(x)

    images = keras.Input((224, 224, 3))
    x = activation()(convolve(images, 64, 7, 2, "conv1", "bn1"))
    x = pooling(3, 2)(layers.ZeroPadding2D(1)(x))
    for stack, block in itertools.product(range(1, 5), range(2)):
        at, filters, stride = (
            f"layer{stack}-{block}",
            32 * 2**stack,
            2 if stack > 1 and not block else 1,
        )
        y = activation()(convolve(x, filters, 3, stride, f"{at}-conv1", f"{at}-bn1"))
        y = convolve(y, filters, 3, 1, f"{at}-conv2", f"{at}-bn2")
        if stride > 1:
            x = convolve(x, filters, 1, 2, f"{at}-downsample-0", f"{at}-downsample-1")
        x = activation()(layers.Add()([x, y]))
    return keras.Model(images, layers.Dense(1000, name="fc")(layers.GlobalAveragePooling2D()(x)))


def encoder():
    def norm(x, name):
        return layers.LayerNormalization(epsilon=1e-12, name=name)(x)

    ids = keras.Input((TOKENS,), dtype="int32")
    x = norm(layers.Embedding(1000, WIDTH, name="embed")(ids), "distilbert-embeddings-LayerNorm")
    for at in (f"distilbert-transformer-layer-{block}" for block in range(6)):
        x = norm(
            x + layers.MultiHeadAttention(12, 64, name=f"{at}-attention")(x, x),
            f"{at}-sa_layer_norm",
        )
        y = layers.Dense(4 * WIDTH, "gelu", name=f"{at}-ffn-lin1")(x)
        x = norm(x + layers.Dense(WIDTH, name=f"{at}-ffn-lin2")(y), f"{at}-output_layer_norm")
    x = layers.Dense(WIDTH, "relu", name="pre_classifier")(x[:, 0])
    return keras.Model(ids, layers.Dense(2, name="classifier")(x))


def torch_weights(model):

    found = {
        "distilbert.embeddings.position_embeddings.weight": np.zeros((TOKENS, WIDTH), "float32")
    }
    for layer in model.layers:
        weights = layer.get_weights()
        if isinstance(layer, layers.MultiHeadAttention):
            for name, kernel, bias in zip(("q", "k", "v", "out"), weights[::2], weights[1::2]):
                found[f"{layer.name}.{name}_lin.weight"] = kernel.reshape(WIDTH, WIDTH).T
                found[f"{layer.name}.{name}_lin.bias"] = bias.ravel()
            continue
        for name, weight in zip(("weight", "bias", "running_mean", "running_var"), weights):
            found[f"{layer.name}.{name}"] = (
                weight.transpose(3, 2, 0, 1) if weight.ndim == 4 else weight.T
            )
    return {
        name.replace("-", "."): native_torch.tensor(np.array(weight, order="C"))
        for name, weight in found.items()
    }
