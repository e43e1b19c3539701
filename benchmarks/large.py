"""One image or sentence through a full-size network.

kgrad races hand-written code on the same Keras model and, beside TensorFlow or on a GPU, Captum on
the same random weights. Run it as `python -m benchmarks.large [ROUNDS]`, with `KERAS_BACKEND` set.
"""

import functools
import itertools
import sys
import warnings

import keras
import numpy as np
import torch
from captum import attr

import kgrad
from benchmarks import timing
from benchmarks.contenders import BACKEND, native
from benchmarks.hardware import ACCELERATOR
from benchmarks.large_networks import TOKENS, encoder, resnet, torch_weights
from benchmarks.torch_networks import torch_distilbert, torch_resnet

STEPS = 16
OPTIONS = {"target": 0, "verbose": 0}
NODES, SHARES = (array.astype("float32") for array in np.polynomial.legendre.leggauss(STEPS))


def entrant(name, function, tolerance):
    def prepare(_, x):
        def run():
            result = timing.on_host(function(x))
            return lambda: result

        return run

    return timing.Contender(name, prepare, tolerance)


def field(entrants, tolerance=2e-3):
    return [
        entrant(name, function, tolerance)
        for name, function in entrants.items()
        if BACKEND == "tensorflow" or ACCELERATOR or not name.startswith("Captum")
    ]


def by_hand(model, label=None):
    """The model and its gradient, from NumPy to NumPy, each compiled anew."""
    module = native()
    functions = module.of_keras(model, module.COMPILERS[label or next(iter(module.COMPILERS))])
    return [lambda x, f=f: timing.on_host(f(module.tensor(x))) for f in functions]


def integrate(slope, size, x):
    path = np.tensordot((NODES + 1) / 2, x[0], 0)
    slopes = np.concatenate([slope(path[at : at + size]) for at in range(0, STEPS, size)])
    return x * np.einsum("s,s...", SHARES / 2, slopes)


def image_cases(smooth=False):
    model, features = resnet(smooth), torch.nn.Identity()
    # Of a class whose weights are positive, so that the Grad-CAM map is not all zero.
    model.get_layer("fc").kernel.assign(np.abs(model.get_layer("fc").kernel.numpy()))
    forward = torch_resnet(torch_weights(model), features, smooth)
    maps = model.layers[-3].output
    body = by_hand(keras.Model(model.input, maps))[0]
    head = by_hand(keras.Sequential([keras.Input(maps.shape[1:]), *model.layers[-2:]]))[1]

    def first(x):
        return native("torch").tensor(x).permute(0, 3, 1, 2).requires_grad_()

    def saliency(x):
        return attr.Saliency(forward).attribute(first(x), 0, abs=False).permute(0, 2, 3, 1)

    def grad_cam(x):
        coarse = attr.LayerGradCam(forward, features).attribute(first(x), 0, relu_attributions=True)
        return attr.LayerAttribution.interpolate(coarse, (224, 224), "bilinear")[:, 0]

    def own_grad_cam(x):
        found = body(x)
        coarse = (head(found).mean((1, 2), keepdims=True) * found).sum(-1, keepdims=True)
        return keras.ops.image.resize(np.maximum(coarse, 0), (224, 224))[..., 0]

    def integrated(size, x):
        method = attr.IntegratedGradients(forward)
        values = method.attribute(first(x), target=0, n_steps=STEPS, internal_batch_size=size)
        return values.permute(0, 2, 3, 1)

    def case(title, rows, entrants):
        def draw(random):
            return None, random.standard_normal((rows, 224, 224, 3), "float32")

        # Rounding flips a few of the millions of ReLUs.
        return f"ResNet-18, {title}", field(entrants, timing.TIE_ALLOWANCE), draw

    for rows, title in (
        (1, "one image"),
        (256, "256 images") if ACCELERATOR else (8, "eight images"),
    ):
        entrants = {
            "kgrad": lambda x: kgrad.gradient(model, x, **OPTIONS),
            "by hand": by_hand(model)[1],
            "Captum": saliency,
        }
        yield case(f"dy/dx, {title}", rows, entrants)
    entrants = {
        "kgrad": lambda x: kgrad.grad_cam(model, x, **OPTIONS).values,
        "by hand": own_grad_cam,
        "Captum": grad_cam,
    }
    yield case("Grad-CAM", 1, entrants)
    entrants = {
        "kgrad": lambda x: kgrad.integrated_gradients(model, x, steps=STEPS, **OPTIONS).values,
        "by hand": functools.partial(integrate, by_hand(model)[1], 4),
        **{f"Captum, {size} points": functools.partial(integrated, size) for size in (4, 16)},
    }
    yield case("integrated gradients", 1, entrants)


def text_cases():
    model, options = encoder(), {**OPTIONS, "wrt": "embed"}
    forward, table = torch_distilbert(torch_weights(model)), model.layers[1].get_weights()[0]
    rest = keras.Model(model.layers[1].output, model.output)
    fastest = list(native().COMPILERS)[-1]
    slope, other_slope = (by_hand(rest, fastest)[1] for _ in range(2))

    def embedded(ids):
        return native("torch").tensor(table[ids]).requires_grad_()

    def sentence(random):
        return None, random.integers(1000, size=(1, TOKENS), dtype="int32")

    entrants = {
        "kgrad": lambda x: kgrad.gradient(model, x, **options),
        "by hand": lambda x: slope(table[x]),
        "Captum": lambda x: attr.Saliency(forward).attribute(embedded(x), 0, abs=False),
    }
    yield "encoder, dy/dx", field(entrants), sentence
    method = attr.IntegratedGradients(forward)
    entrants = {
        "kgrad": lambda x: kgrad.integrated_gradients(model, x, steps=STEPS, **options).values,
        "by hand": lambda x: integrate(other_slope, STEPS, table[x]),
        "Captum": lambda x: method.attribute(embedded(x), target=0, n_steps=STEPS),
    }
    yield "encoder, integrated gradients", field(entrants, timing.TIE_ALLOWANCE), sentence


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*integrated gradients miss")
    timing.start_races()
    for case in itertools.chain(image_cases(), text_cases()):
        rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 7
        is_long = "images" in case[0] or "integrated" in case[0]
        case[1][0].warm_up = 8 if is_long else 64  # By then XLA has taken over, if it will.
        timing.race(*case, rounds * (1 if is_long else 3))
