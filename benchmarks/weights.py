"""Per-example norms and Hessian products, against a plain batch gradient and against torch's tools.

Run it as `python -m benchmarks.weights [ROUNDS]`, on TensorFlow.
"""

import functools
import sys
import warnings

import keras
import numpy as np
import tensorflow as tf
import torch
from keras import layers
from torch import nn

import kgrad
from benchmarks import native_tensorflow, networks, timing
from benchmarks.contenders import query
from benchmarks.speed import CROSS_ENTROPY, classes, drawer

TOKENS, WORDS, WIDTH, HEADS = 32, 1000, 64, 4


def transformer():
    ids = keras.Input((TOKENS,), dtype="int32")
    x = layers.Embedding(WORDS, WIDTH)(ids)
    for _ in range(2):
        mixed = layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(x, x)
        x = layers.LayerNormalization(epsilon=1e-5)(x + mixed)
        bent = layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "relu")(x))
        x = layers.LayerNormalization(epsilon=1e-5)(x + bent)
    return keras.Model(ids, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


class Block(nn.Module):
    """Of plain linear layers, which all three peers support, in the order of Keras's weights."""

    def __init__(self):
        super().__init__()
        self.attention = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.first_norm = nn.LayerNorm(WIDTH)
        self.bend = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.second_norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for f in self.attention[:3])
        mixed = (q @ k.mT / (WIDTH // HEADS) ** 0.5).softmax(-1) @ v
        x = self.first_norm(x + self.attention[3](mixed.transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.bend(x))


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


def in_torch(name):
    if name == "mlp":
        parts = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)]
    elif name == "cnn":
        parts = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU()]
        parts += [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(800, 10)]
    else:
        parts = [nn.Embedding(WORDS, WIDTH), Block(), Block(), Mean(), nn.Linear(WIDTH, 10)]
    return nn.Sequential(*parts)


def load(net, weights):
    for parameter, weight in zip(net.parameters(), weights, strict=True):
        if weight.ndim == 4:
            weight = weight.transpose(3, 2, 0, 1)
        elif weight.shape == (800, 10):  # Keras flattens the channels last.
            weight = weight.reshape(25, 32, 10).transpose(2, 1, 0)
        elif parameter.ndim == 2 and len(weight) != WORDS:
            weight = weight.reshape(parameter.shape[::-1]).T
        parameter.data = torch.tensor(weight.reshape(parameter.shape).copy())


def summed_loss(logits, y):
    return nn.functional.cross_entropy(logits, y, reduction="sum")


def with_opacus(net):
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

    wrapped = GradSampleModuleFastGradientClipping(
        net, loss_reduction="sum", use_ghost_clipping=True
    )

    def norms(x, y):
        wrapped.zero_grad()
        summed_loss(wrapped(x), y).backward()
        return wrapped.get_norm_sample()

    return norms


def with_backpack(net):
    from backpack import backpack, extend, extensions

    net, loss = extend(net), extend(nn.CrossEntropyLoss(reduction="sum"))

    def norms(x, y):
        net.zero_grad()
        with backpack(extensions.BatchL2Grad()):
            loss(net(x), y).backward()
        return sum(parameter.batch_l2 for parameter in net.parameters()).sqrt()

    return norms


def with_func(net):
    def loss(parameters, x, y):
        return summed_loss(torch.func.functional_call(net, parameters, x[None]), y[None])

    def norms(x, y):
        parameters = {name: value.detach() for name, value in net.named_parameters()}
        found = torch.vmap(torch.func.grad(loss), (None, 0, 0))(parameters, x, y).values()
        return torch.stack([each.flatten(1).norm(dim=1) for each in found]).norm(dim=0)

    return norms


def peer(label, make, name, rows):
    net = in_torch(name)
    norms = make(net)

    def prepare(weights, data):
        load(net, weights)
        x, y = (
            torch.from_numpy(a).long() if a.dtype.kind == "i" else torch.from_numpy(a) for a in data
        )
        x = x.reshape(-1, 1, 28, 28) if x.ndim == 4 else x

        def run():
            result = torch.cat(
                [norms(*batch).detach() for batch in zip(x.split(rows), y.split(rows))]
            )
            return result.numpy

        return run

    return timing.Contender(f"{label}, {rows} rows", prepare)


def batch_gradients(model, sizes):
    def gradient(x, y):
        with tf.GradientTape() as tape:
            loss = CROSS_ENTROPY(y, model(x))
        return list(map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights)))

    def entrant(label, compiled, rows):
        def over_rows(_, data):
            starts = range(0, len(data[0]), rows)
            return [compiled(*(a[at : at + rows] for a in data)) for at in starts]

        return query(f"batch gradient, {label}, {rows} rows", model, over_rows, tolerance=None)

    compilers = native_tensorflow.COMPILERS.items()
    return [
        entrant(label, compiler(gradient), rows) for label, compiler in compilers for rows in sizes
    ]


def draws(model, rows):
    def draw(random):
        weights, (x, y) = drawer(model, rows, classes(10))(random)
        return weights, ((x * WORDS).astype("int32") if model.inputs[0].dtype == "int32" else x, y)

    return draw


def hessian_product(model):
    def prepare(weights, data):
        model.set_weights(weights)
        operator = kgrad.curvature(model, *data, loss=CROSS_ENTROPY, verbose=0)
        vector = np.concatenate([weight.ravel() for weight in weights])
        return lambda: (operator @ vector).copy

    return timing.Contender("kgrad", prepare, None)


def norms_of(model, data):
    return kgrad.weight_gradient_norms(model, *data, loss=CROSS_ENTROPY, verbose=0)


CASES = {
    "mlp": ("MLP", networks.mlp, 4096, (512, 4096)),
    "cnn": ("CNN", networks.cnn, 1024, (128, 512)),
    "transformer": ("transformer", transformer, 256, (64, 256)),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 7
    timing.start_races()
    for name, (title, network, rows, sizes) in CASES.items():
        model = network()
        peers = [("Opacus", with_opacus, size) for size in sizes]
        peers += [("torch.func", with_func, 32 if name == "mlp" else sizes[0])]
        # BackPACK has no norms for LayerNorm.
        peers += [("BackPACK", with_backpack, size) for size in sizes if name != "transformer"]
        plain = batch_gradients(model, sizes)
        field = [query("kgrad", model, norms_of), *plain]
        field += [peer(label, make, name, size) for label, make, size in peers]
        race = functools.partial(timing.race, draw=draws(model, rows), rounds=rounds)
        product = hessian_product(model)
        field[0].warm_up = product.warm_up = 32  # By then XLA has taken over, if it will.
        race(f"{title}, norms of {rows:,} rows", field)
        race(f"{title}, Hessian product", [product, *plain])
