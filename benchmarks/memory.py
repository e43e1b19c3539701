"""Peak memory against rows, steps and layers. Each figure has a fresh process."""

import functools
import json
import sys
import time
import warnings

import keras
import numpy as np
from keras import layers, ops

import kgrad
from benchmarks.timing import PeakMemory, in_fresh_process, settings

OF_WEIGHTS = ("weight_gradient_norms", "fisher_diagonal")


def _with_targets(function, model, x, **options):
    return function(model, x, x[:, :1], loss="mse", **options)


def query(name, rows):
    """Working memory beside the input and the result, once the program is compiled."""
    model = keras.Sequential(
        [keras.Input((8,)), layers.Dense(64, "tanh"), layers.Dense(64, "tanh"), layers.Dense(1)]
    )
    x, function = np.random.default_rng(0).random((rows, 8), "float32"), getattr(kgrad, name)
    if name in OF_WEIGHTS:
        function = functools.partial(_with_targets, function)
    # Left to itself, XLA would set in during the larger call, and its own memory would count.
    function = functools.partial(function, jit_compile=True)
    function(model, x[:8192], verbose=0)
    with PeakMemory() as peak:
        started = time.perf_counter()
        result = function(model, x, verbose=0)
        seconds = time.perf_counter() - started
    return peak.megabytes - sum(each.nbytes for each in keras.tree.flatten(result)) / 2**20, seconds


def embedding(name, steps):
    """Working memory for 128 texts of that many steps, and a table of 3,000 words."""
    parts = [layers.Embedding(3000, 2), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((steps,), dtype="int32"), *parts])
    x = np.random.default_rng(0).integers(0, 3000, (128, steps))
    function = functools.partial(
        getattr(kgrad, name), model, x, np.ones(128), loss="mse", verbose=0
    )
    function()
    with PeakMemory() as peak:
        started = time.perf_counter()
        function()
        seconds = time.perf_counter() - started
    return peak.megabytes, seconds


def overridden(_, depth):
    """The first query of a network with that many overridden activations, after one of another."""
    for count in (2, depth):
        parts = [layers.Dense(4, "tanh") for _ in range(count)]
        net = keras.Sequential([keras.Input((4,)), *parts])
        with PeakMemory() as peak:
            started = time.perf_counter()
            model = kgrad.Overridden(net, by_activation={"tanh": lambda upstream, x, y: upstream})
            kgrad.gradient(model, np.ones((2, 4)))
            seconds = time.perf_counter() - started
    return peak.megabytes, seconds


class Cell(keras.Layer):
    def build(self, z_shape, x_shape):
        self.kernel = self.add_weight(
            shape=(z_shape[-1],) * 2, initializer=keras.initializers.Orthogonal(3.0)
        )

    def call(self, z, x):
        return ops.tanh(ops.matmul(z, self.kernel) + x)


def solver(kind, steps):
    """One training step, compilation included. The cell never settles, so all steps are taken."""
    inputs, cell = keras.Input((256,)), Cell()
    z = x = layers.Dense(256)(inputs)
    if kind == "FixedPoint":
        z = kgrad.FixedPoint(cell, max_steps=steps, tolerance=0)(x)
    else:
        for _ in range(steps):
            z = cell(z, x)
    model = keras.Model(inputs, z)
    model.compile("sgd", "mse")
    batch = np.random.default_rng(0).random((2048, 256), "float32")
    warnings.simplefilter("ignore")
    with PeakMemory() as peak:
        started = time.perf_counter()
        model.train_on_batch(batch, batch)
        seconds = time.perf_counter() - started
    return peak.megabytes, seconds


def main():
    print(settings())
    print("\n| work | sizes | peak, MB | time ratio |\n|---|---|--:|--:|")
    for function, name, sizes in [
        *(("query", name, (100_000, 1_000_000)) for name in ("gradient", "hessian", *OF_WEIGHTS)),
        *(("embedding", name, (200, 2000)) for name in OF_WEIGHTS),
        ("overridden", "Overridden", (15, 150)),
        *(("solver", name, (20, 200)) for name in ("FixedPoint", "unrolled")),
    ]:
        (small, quick), (large, slow) = (
            in_fresh_process("benchmarks.memory", json.dumps([function, name, size]))
            for size in sizes
        )
        # A solver's time includes compiling, so its ratio would say nothing.
        ratio = "" if function == "solver" else f"{slow / quick:.1f}"
        unit = {"query": "rows", "overridden": "layers"}.get(function, "steps")
        print(
            f"| {name} | {sizes[0]:,} and {sizes[1]:,} {unit} "
            f"| {small:.0f} and {large:.0f} | {ratio} |",
            flush=True,
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        function, *arguments = json.loads(sys.argv[1])
        print(json.dumps(globals()[function](*arguments)))
    else:
        main()
