"""The first answer in a process, beside the first `predict` of the same model in another.

Run it as `python -m benchmarks.first_call`, with `KERAS_BACKEND` set. Each figure is the median
of three fresh processes.
"""

import gc
import statistics
import sys
import time

import numpy as np

import kgrad
from benchmarks import timing
from benchmarks.large_networks import TOKENS, encoder, resnet

RANDOM = np.random.default_rng(0)
NETWORKS = {
    "ResNet-18": (resnet, RANDOM.standard_normal((1, 224, 224, 3), "float32"), None),
    "encoder": (encoder, RANDOM.integers(1000, size=(1, TOKENS), dtype="int32"), "embed"),
}
CASES = {"ResNet-18": ["gradient", "grad_cam"], "encoder": ["gradient"]}


def seconds(network, call):
    make, x, wrt = NETWORKS[network]
    model = make()
    gc.collect()  # A full collection takes a quarter of a second, wherever it happens to fall.
    started = time.perf_counter()
    if call == "predict":
        model.predict(x, verbose=0)
    else:
        getattr(kgrad, call)(model, x, target=0, wrt=wrt)
    return time.perf_counter() - started


def median(*case):
    runs = (timing.in_fresh_process("benchmarks.first_call", *case) for _ in range(3))
    return statistics.median(runs)


def main():
    print(timing.settings())
    timing.header("model", "call", "first call, s", "first `predict`, s", "ratio")
    for network, calls in CASES.items():
        yardstick = median(network, "predict")
        for call in calls:
            ours = median(network, call)
            times = (f"{each:.2f}" for each in (ours, yardstick, ours / yardstick))
            timing.row(network, f"`{call}`", *times)


if __name__ == "__main__":
    print(seconds(*sys.argv[1:])) if sys.argv[1:] else main()
