"""First derivatives through attention: kgrad's memory and time beside native code's.

Run it as `python -m benchmarks.attention [TOKENS]`, with `KERAS_BACKEND` set. Each figure has a
fresh process, and its memory includes the first call.
"""

import json
import sys
import time

import keras
import numpy as np
from keras import layers

import kgrad
from benchmarks import timing
from benchmarks.contenders import native

WIDTH, HEADS, RUNS = 64, 4, 5


def transformer(tokens):
    x = inputs = keras.Input((tokens, WIDTH))
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(x, x))
        x = x + layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(x))
    return keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(x)))


def work(kind, who, tokens):
    model, x = transformer(tokens), np.random.default_rng(0).random((1, tokens, WIDTH), "float32")
    if kind == "step":
        trained = kgrad.ModelTrainer(model) if who == "kgrad" else model
        trained.compile("sgd", "mse")
        return lambda: trained.train_on_batch(x, x[:, 0, :1])
    if who == "kgrad":
        return lambda: kgrad.gradient(model, x)
    module = native()
    slope = module.of_keras(model, next(iter(module.COMPILERS.values())))[1]
    return lambda: timing.on_host(slope(module.tensor(x)))


def measure(kind, who, tokens):
    work(kind, who, 8)()  # This loads the framework's own parts.
    run, seconds = work(kind, who, tokens), []
    with timing.PeakMemory() as peak:
        run()
    for _ in range(2 * RUNS):
        started = time.perf_counter()
        run()
        timing.synchronize()
        seconds.append(time.perf_counter() - started)
    return peak.megabytes, np.median(seconds[RUNS:])


def main(tokens=4096):
    print(timing.settings())
    timing.header("work", "kgrad, MB", "native, MB", "ratio", "time over native")
    for kind in ("gradient", "step"):
        (ours, our_time), (theirs, their_time) = (
            timing.in_fresh_process("benchmarks.attention", kind, who, tokens)
            for who in ("kgrad", "native")
        )
        ratios = (f"{ratio:.2f}" for ratio in (ours / theirs, our_time / their_time))
        timing.row(kind, round(ours), round(theirs), *ratios)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        print(json.dumps(measure(*sys.argv[1:3], int(sys.argv[3]))))
    else:
        main(*map(int, sys.argv[1:]))
