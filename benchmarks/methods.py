"""`SharpnessAware`, `MultiTask` and `Adversarial`, beside plain steps, a native SAM and TorchJD.

Run it as `python -m benchmarks.methods`, with `KERAS_BACKEND` set. Weight updates must agree to
1e-4.
"""

import functools

import keras
import numpy as np
import torch
from keras import layers
from torchjd import aggregation, autojac

import kgrad
from benchmarks import timing
from benchmarks.speed import classes, drawer
from benchmarks.training import BATCH, classifier, fitting

RATE, RHO, TOLERANCE = 0.01, 0.05, 1e-4
# With fewer, the time that `fit` takes to start would count.
STEPS = {"MLP": 60, "CNN": 30}
AXES = {4: (3, 2, 0, 1), 2: (1, 0), 1: (0,)}


class ChannelsLast(torch.nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)


def trunks(kind):
    """The same shared layers in Keras and in torch. Without kinks, the two agree closely."""
    nn = torch.nn
    if kind == "MLP":
        ours = [keras.Input((784,)), layers.Dense(256, "tanh"), layers.Dense(256, "tanh")]
        return ours, nn.Sequential(nn.Linear(784, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh())
    ours = [
        keras.Input((28, 28, 1)),
        *(layers.Conv2D(n, 3, 2, activation="tanh") for n in (16, 32)),
    ]
    theirs = [nn.Conv2d(1, 16, 3, 2), nn.Tanh(), nn.Conv2d(16, 32, 3, 2), nn.Tanh(), ChannelsLast()]
    return [*ours, layers.Flatten()], nn.Sequential(*theirs)


def twins(kind, tasks):
    stack, trunk = trunks(kind)
    shared = functools.reduce(lambda x, layer: layer(x), stack)
    net = keras.Model(stack[0], [layers.Dense(10)(shared) for _ in range(tasks)])
    return net, trunk, [torch.nn.Linear(shared.shape[1], 10) for _ in range(tasks)]


def in_torch(name, modules, fill_gradients, tolerance):
    """A contender whose `fill_gradients(x, labels)` leaves each parameter's `grad`."""
    parameters = [parameter for module in modules for parameter in module.parameters()]
    optimizer = torch.optim.SGD(parameters, RATE)

    def prepare(weights, data):
        for parameter, value in zip(parameters, weights):
            parameter.data = torch.tensor(value.transpose(AXES[value.ndim]).copy())
        x, labels = torch.tensor(data[0]), torch.tensor(np.array(data[1], "int64"))
        x = x.permute(0, 3, 1, 2) if x.ndim == 4 else x

        def run():
            for rows, targets in zip(x.split(BATCH), labels.split(BATCH, -1)):
                optimizer.zero_grad()
                fill_gradients(rows, targets)
                optimizer.step()
            after = [p.detach().numpy().transpose(np.argsort(AXES[p.ndim])) for p in parameters]
            return lambda: np.concatenate([np.ravel(a - b) for a, b in zip(after, weights)])

        return run

    return timing.Contender(name, prepare, tolerance)


def torchjd(trunk, heads, method, tolerance):
    """The tasks go in turn. On a CPU that is faster than all at once, or than its Gram engine."""
    aggregator = aggregation.PCGrad() if method == "pcgrad" else aggregation.ConFIG()

    def fill_gradients(x, labels):
        features = trunk(x)
        pairs = zip(heads, labels)
        losses = [torch.nn.functional.cross_entropy(head(features), y) for head, y in pairs]
        autojac.mtl_backward(losses, features, parallel_chunk_size=1)
        autojac.jac_to_grad(list(trunk.parameters()), aggregator)

    return in_torch("TorchJD", [trunk, *heads], fill_gradients, tolerance)


def race_tasks(kind, tasks, method):
    net, trunk, heads = twins(kind, tasks)
    model = kgrad.MultiTask(net, method=method)
    losses = [keras.losses.SparseCategoricalCrossentropy(from_logits=True) for _ in range(tasks)]
    model.compile(keras.optimizers.SGD(RATE), losses)
    # With more than two tasks, PCGrad depends on a random order.
    tolerance = TOLERANCE if tasks == 2 or method == "config" else None
    field = [fitting("kgrad", model, net), torchjd(trunk, heads, method, tolerance)]

    def labels(random, rows):
        return [classes(10)(random, rows) for _ in range(tasks)]

    title = f"{STEPS[kind]} steps of {method}, {tasks} tasks, {kind}"
    timing.race(title, field, drawer(net, STEPS[kind] * BATCH, labels), 3)


def native_sam(trunk, head):
    parameters = [*trunk.parameters(), *head.parameters()]

    def fill_gradients(x, labels):
        def loss():
            return torch.nn.functional.cross_entropy(head(trunk(x)), labels)

        gradients = torch.autograd.grad(loss(), parameters)
        scale = RHO / torch.nn.utils.get_total_norm(gradients)
        start = [parameter.data for parameter in parameters]
        for parameter, gradient in zip(parameters, gradients):
            parameter.data = parameter.data + scale * gradient
        loss().backward()
        for parameter, value in zip(parameters, start):
            parameter.data = value

    return in_torch("native SAM in torch", [trunk, head], fill_gradients, TOLERANCE)


def race_single(kind):
    def make():
        return keras.Sequential([*trunks(kind)[0], layers.Dense(10)])

    def adversarial(steps):
        penalty = kgrad.Adversarial(1.0, epsilon=0.1, steps=steps)
        return classifier(
            f"{steps} adversarial",
            make,
            lambda net: kgrad.Regularized(net, penalty),
            tolerance=None,
        )

    _, trunk, (head,) = twins(kind, 1)
    draw = drawer(make(), STEPS[kind] * BATCH, classes(10))
    sam = functools.partial(classifier, "SAM", make, kgrad.SharpnessAware)
    timing.race(f"{STEPS[kind]} steps of SAM, {kind}", [sam(), native_sam(trunk, head)], draw, 3)
    field = [classifier("plain", make), sam(tolerance=None), adversarial(1), adversarial(5)]
    timing.race(f"{STEPS[kind]} plain steps, {kind}", field, draw, 5)


if __name__ == "__main__":
    timing.start_races()
    for kind in ("MLP", "CNN"):
        race_single(kind)
        for tasks in (2, 8):
            for method in ("pcgrad", "config"):
                race_tasks(kind, tasks, method)
