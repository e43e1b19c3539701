"""One image or sentence through a full-size network, against Captum on the same random weights.

Run it as `python -m benchmarks.large [ROUNDS]`, with `KERAS_BACKEND` set.
"""

import functools
import itertools
import sys
import warnings

import keras
import numpy as np
import torch
from captum import attr
from keras import layers

import kgrad
from benchmarks import timing
from benchmarks.torch_networks import torch_distilbert, torch_resnet

STEPS, TOKENS, WIDTH = 16, 32, 768


def resnet():
    """The Keras model, with its layers named as torch's weights are."""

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
    x = layers.ReLU()(convolve(images, 64, 7, 2, "conv1", "bn1"))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stack, block in itertools.product(range(1, 5), range(2)):
        at, filters, stride = (
            f"layer{stack}.{block}",
            32 * 2**stack,
            2 if stack > 1 and not block else 1,
        )
        y = layers.ReLU()(convolve(x, filters, 3, stride, f"{at}.conv1", f"{at}.bn1"))
        y = convolve(y, filters, 3, 1, f"{at}.conv2", f"{at}.bn2")
        if stride > 1:
            x = convolve(x, filters, 1, 2, f"{at}.downsample.0", f"{at}.downsample.1")
        x = layers.ReLU()(layers.Add()([x, y]))
    return keras.Model(images, layers.Dense(1000, name="fc")(layers.GlobalAveragePooling2D()(x)))


def encoder():
    def norm(x, name):
        return layers.LayerNormalization(epsilon=1e-12, name=name)(x)

    ids = keras.Input((TOKENS,), dtype="int32")
    x = norm(layers.Embedding(1000, WIDTH, name="embed")(ids), "distilbert.embeddings.LayerNorm")
    for at in (f"distilbert.transformer.layer.{block}" for block in range(6)):
        x = norm(
            x + layers.MultiHeadAttention(12, 64, name=f"{at}.attention")(x, x),
            f"{at}.sa_layer_norm",
        )
        y = layers.Dense(4 * WIDTH, "gelu", name=f"{at}.ffn.lin1")(x)
        x = norm(x + layers.Dense(WIDTH, name=f"{at}.ffn.lin2")(y), f"{at}.output_layer_norm")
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
    return {name: torch.tensor(np.ascontiguousarray(weight)) for name, weight in found.items()}


def entrant(name, function):
    def prepare(_, x):
        def run():
            result = function(x)
            return lambda: np.asarray(result.detach() if torch.is_tensor(result) else result)

        return run

    # Rounding flips a few of the millions of ReLUs.
    return timing.Contender(name, prepare, tolerance=timing.TIE_ALLOWANCE)


def image_cases():
    model, features = resnet(), torch.nn.Identity()
    forward, options = torch_resnet(torch_weights(model), features), {"target": 0, "verbose": 0}

    def first(x):
        return torch.from_numpy(x).permute(0, 3, 1, 2).requires_grad_()

    def saliency(x):
        return attr.Saliency(forward).attribute(first(x), 0, abs=False).permute(0, 2, 3, 1)

    def grad_cam(x):
        coarse = attr.LayerGradCam(forward, features).attribute(first(x), 0, relu_attributions=True)
        return attr.LayerAttribution.interpolate(coarse, (224, 224), "bilinear")[:, 0]

    def integrated(size, x):
        method = attr.IntegratedGradients(forward)
        return method.attribute(
            first(x), target=0, n_steps=STEPS, internal_batch_size=size
        ).permute(0, 2, 3, 1)

    def images(rows):
        return lambda random: (None, random.standard_normal((rows, 224, 224, 3), "float32"))

    dydx = [
        entrant("kgrad", lambda x: kgrad.gradient(model, x, **options)),
        entrant("Captum", saliency),
    ]
    yield "ResNet-18, dy/dx, one image", dydx, images(1)
    yield "ResNet-18, dy/dx, eight images", dydx, images(8)
    # Of a class whose weights are positive, so that the map is not all zero.
    model.get_layer("fc").kernel.assign(np.abs(model.get_layer("fc").kernel.numpy()))
    forward = torch_resnet(torch_weights(model), features)
    ours = entrant("kgrad", lambda x: kgrad.grad_cam(model, x, **options).values)
    yield "ResNet-18, Grad-CAM, one image", [ours, entrant("Captum", grad_cam)], images(1)
    ours = entrant(
        "kgrad", lambda x: kgrad.integrated_gradients(model, x, steps=STEPS, **options).values
    )
    peers = [
        entrant(f"Captum, {size} points", functools.partial(integrated, size)) for size in (4, 16)
    ]
    yield "ResNet-18, integrated gradients, one image", [ours, *peers], images(1)


def text_cases():
    model, options = encoder(), {"target": 0, "wrt": "embed", "verbose": 0}
    forward, table = (
        torch_distilbert(torch_weights(model)),
        torch.tensor(model.layers[1].get_weights()[0]),
    )

    def embedded(ids):
        return table[torch.from_numpy(ids).long()].requires_grad_()

    def sentence(random):
        return None, random.integers(1000, size=(1, TOKENS), dtype="int32")

    ours = entrant("kgrad", lambda x: kgrad.gradient(model, x, **options))
    theirs = entrant(
        "Captum", lambda x: attr.Saliency(forward).attribute(embedded(x), 0, abs=False)
    )
    yield "encoder, dy/dx, one row", [ours, theirs], sentence
    ours = entrant(
        "kgrad", lambda x: kgrad.integrated_gradients(model, x, steps=STEPS, **options).values
    )
    theirs = entrant(
        "Captum",
        lambda x: attr.IntegratedGradients(forward).attribute(embedded(x), target=0, n_steps=STEPS),
    )
    yield "encoder, integrated gradients, one row", [ours, theirs], sentence


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*integrated gradients miss")
    print(timing.settings(), timing.HEADER, sep="\n\n")
    for title, field, draw in itertools.chain(image_cases(), text_cases()):
        timing.race(title, field, draw, int(sys.argv[1]) if len(sys.argv) > 1 else 7)
