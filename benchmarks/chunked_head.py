"""A whole `train_on_batch` with a vocabulary head: `ChunkedHead` beside the bare model.

Run it as `python -m benchmarks.chunked_head`, with `KERAS_BACKEND` set. Memory and time each have a
fresh process, and the memory includes the first step. On an accelerator, Gemma 2 2B's head follows.
"""

import json
import sys
import time

import keras
import numpy as np
from keras import layers

import kgrad
from benchmarks import timing
from benchmarks.hardware import ACCELERATOR, BACKEND

LENGTH, RUNS = 256, 3
#: By name, the tokens, the width, the vocabulary and the dtype policy.
SIZES = {
    "16,384 tokens": (16_384, 128, 32_000, "float32"),
    "163,840 tokens": (163_840, 128, 32_000, "float32"),
    "Gemma 2 2B": (8_192, 2_304, 256_000, "mixed_bfloat16"),
}


def torch_step(model, x, y, chunked):
    """The same step by torch's own fused loss."""
    import torch

    table, kernel = (weight.value for weight in model.weights)
    parameters = [table, torch.nn.Parameter(kernel.detach().T.contiguous())]
    optimizer = torch.optim.SGD(parameters, 0.01)
    options = torch.nn.LinearCrossEntropyOptions() if chunked else None
    ids, labels = (torch.as_tensor(each, device=table.device).long().ravel() for each in (x, y))

    def step():
        optimizer.zero_grad()
        hidden = torch.nn.functional.embedding(ids, table)
        loss = torch.nn.functional.linear_cross_entropy(
            hidden, parameters[1], labels, options=options
        )
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def work(who, tokens, width, classes, policy):
    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(policy)
    stack = [layers.Embedding(classes, width, "normal"), layers.Dense(classes, use_bias=False)]
    model = keras.Sequential([keras.Input((LENGTH,), dtype="int32"), *stack])
    x, y = np.random.default_rng(0).integers(0, classes, (2, tokens // LENGTH, LENGTH), "int32")
    if who.startswith("F."):
        return torch_step(model, x, y, who.endswith("chunked"))
    trained = kgrad.ChunkedHead(model) if who == "ChunkedHead" else model
    trained.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return lambda: trained.train_on_batch(x, y)


def measure(who, size, runs):
    work(who, LENGTH, 8, 16, "float32")()  # This loads the framework's own parts.
    step, seconds = work(who, *SIZES[size]), []
    with timing.PeakMemory() as peak:
        loss = float(step())
    for _ in range(int(runs)):
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    return peak.megabytes, float(np.median(seconds)) if seconds else 0.0, loss


def figures(who, size, runs=RUNS):
    module = "benchmarks.chunked_head"
    megabytes, _, loss = timing.in_fresh_process(module, who, size, 0)
    seconds = timing.in_fresh_process(module, who, size, runs, for_memory=False)[1] if runs else 0
    return megabytes, seconds, loss


def main():
    print(timing.settings())
    timing.header("size", "step", "MB", "seconds", "memory over stock", "time over stock")
    rivals = ["F.linear_cross_entropy, chunked"] * (BACKEND == "torch")
    for size in ["16,384 tokens", *["Gemma 2 2B"] * bool(ACCELERATOR)]:
        found = {who: figures(who, size) for who in ("stock", "ChunkedHead", *rivals)}
        memory, seconds, loss = found["stock"]
        for who, (own_memory, own_seconds, own_loss) in found.items():
            np.testing.assert_allclose(own_loss, loss, 1e-2 if "Gemma" in size else 1e-4)
            ratios = (f"{ratio:.3f}" for ratio in (own_memory / memory, own_seconds / seconds))
            timing.row(size, who, round(own_memory), f"{own_seconds:.2f}", *ratios)
    large = "163,840 tokens"
    timing.row(large, "ChunkedHead", round(figures("ChunkedHead", large, 0)[0]), "", "", "")


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:]))) if sys.argv[1:] else main()
