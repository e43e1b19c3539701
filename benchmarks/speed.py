"""The timed cases, on the active back end. Peers run beside TensorFlow, the default."""

import functools
import sys

import keras
import numpy as np

import kgrad
from benchmarks import contenders as entrants
from benchmarks import networks, timing
from benchmarks.contenders import BACKEND, keras_steps, native, native_steps

WITH_PEERS = BACKEND == "tensorflow"
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def drawer(net, rows, targets=None):
    def draw(random):
        weights = networks.random_weights([tuple(w.shape) for w in net.weights], random)
        x = random.random((rows, *net.input_shape[1:]), "float32")
        return weights, x if targets is None else (x, targets(random, rows))

    return draw


def classes(count):
    return lambda random, rows: random.integers(count, size=rows, dtype="int32")


def both_compilers(name, make):
    """As `compile` chooses; on TensorFlow, where that is the plain graph, with XLA as well."""
    return [make(name, "auto"), *([make(f"{name} (XLA)", True)] if WITH_PEERS else [])]


def linear_step():
    nets = {"Linear": networks.mlp(dense=kgrad.Linear), "Dense": networks.mlp()}
    field = [keras_steps(name, net, net, CROSS_ENTROPY) for name, net in nets.items()]
    return field, drawer(nets["Dense"], 128, classes(10))


def input_gradient(network):
    net = getattr(networks, network)()
    sizes = (512, 4096) if network == "mlp" else (64, 256, 1024)
    field = [entrants.query("kgrad", net, functools.partial(kgrad.gradient, target=0, verbose=0))]
    field += entrants.handwritten("gradient", sizes)
    return field + (entrants.captum("gradient", sizes) if WITH_PEERS else []), drawer(net, 4096)


def integrated(network, xplique):
    net, steps = getattr(networks, network)(), networks.IG_STEPS
    rows, sizes = (512, (32, 128)) if network == "mlp" else (128, (2, 8, 32))
    nodes, shares = (array.astype("float32") for array in np.polynomial.legendre.leggauss(steps))

    def attribute(model, x):
        return kgrad.integrated_gradients(model, x, steps=steps, target=0, verbose=0).values

    field = [entrants.query("kgrad", net, attribute)]
    field += entrants.handwritten("integrated", sizes, (nodes + 1) / 2, shares / 2)
    if WITH_PEERS:
        field += entrants.captum("integrated", sizes)
        field += entrants.xplique(xplique, network, [size * steps for size in sizes[-2:]])
    return field, drawer(net, rows)


def penalised(count, penalty, name, jit):
    net = networks.mlp(count)
    return keras_steps(name, kgrad.Regularized(net, [penalty()]), net, CROSS_ENTROPY, jit=jit)


def cross_lipschitz(count):
    field = both_compilers(
        "kgrad", functools.partial(penalised, count, lambda: kgrad.CrossLipschitz(networks.FACTOR))
    )
    name = "loop over pairs" if WITH_PEERS else "hand-written"
    field += native_steps(name, native(), native().cross_lipschitz_step)
    return field, drawer(networks.mlp(count), 128, classes(count))


def one_probe(count):
    net = networks.mlp(count)
    field = [
        penalised(count, lambda: kgrad.JacobianNorm(networks.FACTOR, num_probes=1), "kgrad", "auto")
    ]
    field += [keras_steps("no penalty", net, net, CROSS_ENTROPY, tolerance=None)]
    if not WITH_PEERS:
        field += native_steps("hand-written", native(), native().probe_step, tolerance=None)
    return field, drawer(net, 128, classes(count))


def laplacian(inputs):
    def ours(name, jit):
        net, x = networks.field(inputs), keras.Input((inputs,))
        model = keras.Model(x, kgrad.Derivatives(net, "laplacian")(x)["laplacian"])
        return keras_steps(name, model, net, "mse", jit=jit)

    field = both_compilers("kgrad", ours)
    if WITH_PEERS:
        field += entrants.folx() + entrants.deepxde()
    else:
        field += native_steps("hand-written", native(), native().laplacian_step)
    return field, drawer(
        networks.field(inputs), 1024, lambda random, rows: random.random((rows, 1), "float32")
    )


def main(only, rounds, xplique):
    cases = {
        "`fit` step, MLP": linear_step,
        **{f"dy/dx, {n.upper()}": functools.partial(input_gradient, n) for n in ("mlp", "cnn")},
        **{
            f"integrated gradients, {n.upper()}": functools.partial(integrated, n, xplique)
            for n in ("mlp", "cnn")
        },
        **{
            f"cross-Lipschitz step, K = {k}": functools.partial(cross_lipschitz, k)
            for k in (10, 30)
        },
        **{f"one-probe step, K = {k}": functools.partial(one_probe, k) for k in (10, 100, 1000)},
        **{f"Laplacian step, {d} inputs": functools.partial(laplacian, d) for d in (50, 2)},
    }
    print(timing.settings(), timing.HEADER, sep="\n\n")
    for title, case in cases.items():
        if only in title:
            # A training step takes milliseconds, so it needs, and can afford, more rounds.
            timing.race(title, *case(), int(rounds) * (4 if "step" in title else 1))


if __name__ == "__main__":
    main(*sys.argv[1:])
