"""The timed cases, on the active back end. Peers run beside TensorFlow, the default.

Run it as `python -m benchmarks.speed [PART_OF_A_TITLE [ROUNDS [PYTHON_WITH_XPLIQUE]]]`.
"""

import functools
import sys
import warnings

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


def linear_step():
    nets = {"Linear": networks.mlp(dense=kgrad.Linear), "Dense": networks.mlp()}
    field = [keras_steps(name, net, net, CROSS_ENTROPY) for name, net in nets.items()]
    return field, drawer(nets["Dense"], 128, classes(10))


def input_gradient(network, rows):
    net = getattr(networks, network)()
    sizes = [1] if rows == 1 else (512, 4096) if network == "mlp" else (64, 256, 1024)
    field = [entrants.query("kgrad", net, functools.partial(kgrad.gradient, target=0, verbose=0))]
    field += entrants.handwritten("gradient", sizes)
    return field + (entrants.captum("gradient", sizes) if WITH_PEERS else []), drawer(net, rows)


def integrated(network, xplique):
    net, steps = getattr(networks, network)(), networks.IG_STEPS
    rows, sizes = (512, (32, 128)) if network == "mlp" else (32, (2, 8, 32))
    nodes, shares = (array.astype("float32") for array in np.polynomial.legendre.leggauss(steps))

    def attribute(model, x):
        return kgrad.integrated_gradients(model, x, steps=steps, target=0, verbose=0).values

    field = [entrants.query("kgrad", net, attribute)]
    field += entrants.handwritten("integrated", sizes, (nodes + 1) / 2, shares / 2)
    if WITH_PEERS:
        field += entrants.captum("integrated", sizes)
        field += entrants.xplique(xplique, network, [size * steps for size in sizes[-2:]])
    return field, drawer(net, rows)


def penalised(count, penalty):
    net = networks.mlp(count)
    return keras_steps("kgrad", kgrad.Regularized(net, [penalty()]), net, CROSS_ENTROPY)


def cross_lipschitz(count):
    field = [penalised(count, lambda: kgrad.CrossLipschitz(networks.FACTOR))]
    name = "loop over pairs" if WITH_PEERS else "by hand"
    field += native_steps(name, native(), native().cross_lipschitz_step)
    return field, drawer(networks.mlp(count), 128, classes(count))


def one_probe(count):
    net = networks.mlp(count)
    field = [penalised(count, lambda: kgrad.JacobianNorm(networks.FACTOR, num_probes=1))]
    field += [keras_steps("no penalty", net, net, CROSS_ENTROPY, tolerance=None)]
    if not WITH_PEERS:
        field += native_steps("by hand", native(), native().probe_step, tolerance=None)
    if BACKEND == "torch":
        twin = networks.mlp(count)
        name, model = "by hand in a `train_step`", native().Probed(twin)
        field += [keras_steps(name, model, twin, CROSS_ENTROPY, tolerance=None)]
    return field, drawer(net, 128, classes(count))


def laplacian(inputs, *shape):
    def ours(name, jit):
        net, x = networks.field(inputs, *shape), keras.Input((inputs,))
        model = keras.Model(x, kgrad.Derivatives(net, "laplacian")(x)["laplacian"])
        return keras_steps(name, model, net, "mse", jit=jit)

    field = [ours("kgrad", "auto")]
    if WITH_PEERS:
        field += [ours("with XLA", True)]
        field += entrants.folx() + entrants.deepxde()
    else:
        field += native_steps("by hand", native(), native().laplacian_step)
    return field, drawer(
        networks.field(inputs, *shape),
        1024,
        lambda random, rows: random.random((rows, 1), "float32"),
    )


CASES = {
    "MLP, dy/dx, one row": (input_gradient, "mlp", 1),
    "MLP, dy/dx, 4,096 rows": (input_gradient, "mlp", 4096),
    "MLP, integrated gradients, 512 rows": (integrated, "mlp"),
    "CNN, dy/dx, one row": (input_gradient, "cnn", 1),
    "CNN, dy/dx, 1,024 rows": (input_gradient, "cnn", 1024),
    "CNN, integrated gradients, 32 rows": (integrated, "cnn"),
    "MLP, step with `Linear`": (linear_step,),
    "MLP, cross-Lipschitz step, 10 classes": (cross_lipschitz, 10),
    "MLP, cross-Lipschitz step, 30 classes": (cross_lipschitz, 30),
    "MLP, one-probe step": (one_probe, 10),
    "Laplacian step, 2 inputs, 4×64": (laplacian, 2),
    "Laplacian step, 50 inputs, 4×64": (laplacian, 50),
    "Laplacian step, 50 inputs, 2×128": (laplacian, 50, 2, 128),
}


def main(only="", rounds=7, xplique=""):
    timing.start_races()
    for title, (case, *arguments) in CASES.items():
        if only in title:
            # What takes milliseconds needs, and can afford, more rounds.
            quick = "one row" in title or ("step" in title and "50" not in title)
            field = case(*arguments, *[xplique] * (case is integrated))
            timing.race(title, *field, int(rounds) * (8 if quick else 1))


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    main(*sys.argv[1:])
