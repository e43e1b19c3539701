"""The first answer in a process, beside the first `predict` of the same model in another.

Run it as `python -m benchmarks.first_call`, with `KERAS_BACKEND` set. With `ViT` after that, it
downloads that model and times it instead. Each figure is the median of three fresh processes.
"""

import gc
import statistics
import sys
import time

import keras
import numpy as np

import kgrad
from benchmarks import timing
from benchmarks.contenders import BACKEND, native
from benchmarks.large_networks import TOKENS, encoder, resnet
from benchmarks.timing import on_host


def vit():
    import keras_hub

    task = keras_hub.models.ImageClassifier.from_preset("hf://google/vit-base-patch16-224")
    converter = keras_hub.layers.ViTImageConverter((224, 224), scale=1 / 127.5, offset=-1.0)
    task.preprocessor.image_converter = converter
    return task


RANDOM = np.random.default_rng(0)
NETWORKS = {
    "ResNet-18": (resnet, RANDOM.standard_normal((1, 224, 224, 3), "float32"), None),
    "encoder": (encoder, RANDOM.integers(1000, size=(1, TOKENS), dtype="int32"), "embed"),
    "ViT": (vit, RANDOM.integers(256, size=(2, 300, 400, 3), dtype="uint8"), None),
}
CALLS = {
    "ResNet-18": ["gradient", "by hand", "grad_cam"],
    "encoder": ["gradient", "by hand"],
    "ViT": ["grad_cam"],
}


def by_hand(model, x, wrt):
    """The back end's own gradient of the Keras model. Only JAX needs it compiled."""
    if wrt is not None:
        layer = model.get_layer(wrt)
        model, x = keras.Model(layer.output, model.output), keras.ops.convert_to_numpy(layer(x))
    module = native()
    slope = module.of_keras(model, module.COMPILERS["jit"] if BACKEND == "jax" else lambda f: f)[1]
    return lambda: on_host(slope(module.tensor(x)))


def seconds(network, call):
    make, x, wrt = NETWORKS[network]
    model = make()
    runs = {
        "predict": lambda: model.predict(x, verbose=0),
        "gradient": lambda: kgrad.gradient(model, x, target=0, wrt=wrt, verbose=0),
        "grad_cam": lambda: kgrad.grad_cam(model, x, target=0, verbose=0),
    }
    run = by_hand(model, x, wrt) if call == "by hand" else runs[call]
    gc.collect()  # A full collection takes a quarter of a second, wherever it happens to fall.
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def median(*case):
    return statistics.median(
        timing.in_fresh_process("benchmarks.first_call", *case, for_memory=False) for _ in range(3)
    )


def main(*networks):
    print(timing.settings())
    timing.header("model", "call", "first call, s", "first `predict`, s", "ratio")
    for network in networks or ("ResNet-18", "encoder"):
        yardstick = median(network, "predict")
        for call in CALLS[network]:
            ours = median(network, call)
            times = (f"{each:.2f}" for each in (ours, yardstick, ours / yardstick))
            timing.row(network, call, *times)


if __name__ == "__main__":
    print(seconds(*sys.argv[1:])) if len(sys.argv) == 3 else main(*sys.argv[1:])
