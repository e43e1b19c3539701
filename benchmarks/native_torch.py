"""Hand-written torch. Functions take a list of weights first."""

import keras
import torch
from torch.nn import functional

from benchmarks.hardware import ACCELERATOR
from benchmarks.networks import FACTOR, RATE

DEVICE = "cuda" if ACCELERATOR and torch.cuda.is_available() else "cpu"
COMPILERS = {"eager": lambda f: f}


def tensor(array):
    return torch.as_tensor(
        array, dtype=torch.long if array.dtype.kind == "i" else None, device=DEVICE
    )


def dense(weights, x, activation):
    for kernel, bias in zip(weights[:-2:2], weights[1::2]):
        x = activation(torch.addmm(bias, x, kernel))
    return torch.addmm(weights[-1], x, weights[-2])


def forward(weights, x):
    if x.ndim == 2:
        return dense(weights, x, torch.relu)
    x = x.permute(0, 3, 1, 2)
    for kernel, bias in (weights[:2], weights[2:4]):
        x = functional.max_pool2d(functional.conv2d(x, kernel.permute(3, 2, 0, 1), bias).relu(), 2)
    return dense(weights[4:], x.permute(0, 2, 3, 1).flatten(1), None)


def gradient(weights, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(forward(weights, x)[:, 0].sum(), x)[0]


def integrated(weights, x, alphas, shares):
    path = torch.tensordot(alphas, x, 0).flatten(0, 1)
    return x * torch.tensordot(shares, gradient(weights, path).view(-1, *x.shape), 1)


def descend(weights, x, loss):
    weights = [weight.detach().requires_grad_() for weight in weights]
    gradients = torch.autograd.grad(
        loss(weights, x.detach().requires_grad_()), weights, materialize_grads=True
    )
    return [weight.detach().sub(g, alpha=RATE) for weight, g in zip(weights, gradients)]


def pull(y, x, upstreams):
    """One pullback for each of the stacked `upstreams`."""
    upstreams = upstreams[:, None].expand(-1, *y.shape)
    return torch.autograd.grad(y, x, upstreams, create_graph=True, is_grads_batched=True)[0]


def cross_lipschitz_step(weights, x, y):
    def loss(weights, x):
        logits = forward(weights, x)
        classes = logits.shape[1]
        squares = pull(logits, x, torch.eye(classes, device=DEVICE) - 1 / classes).square().sum()
        return functional.cross_entropy(logits, y) + FACTOR * 2 * squares / (classes * len(x))

    return descend(weights, x, loss)


def probe_step(weights, x, y):
    def loss(weights, x):
        logits = forward(weights, x)
        (row,) = torch.autograd.grad(
            logits, x, torch.randint_like(logits, 2) * 2 - 1, create_graph=True
        )
        return functional.cross_entropy(logits, y) + FACTOR * row.square().sum() / (2 * len(x))

    return descend(weights, x, loss)


class Probed(keras.Model):
    """`probe_step` with Keras's layers, loss and optimizer, and no log of the penalty."""

    def __init__(self, net):
        super().__init__()
        self.net, self.built = net, True

    def train_step(self, data):
        x, y = data[0].detach().requires_grad_(), data[1]
        logits = self.net(x, training=True)
        probes = torch.randint_like(logits, 2) * 2 - 1
        (row,) = torch.autograd.grad(logits, x, probes, create_graph=True)
        loss = self.compute_loss(x, y, logits) + FACTOR * row.square().sum() / (2 * len(x))
        weights = self.trainable_weights
        gradients = torch.autograd.grad(loss, [weight.value for weight in weights])
        with torch.no_grad():
            self.optimizer.apply(gradients, weights)
            self.metrics[0].update_state(loss)
        return self.get_metrics_result()


def hessian_trace(u, x):
    (slopes,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    return torch.einsum("ini->n", pull(slopes, x, torch.eye(x.shape[1], device=DEVICE)))


def laplacian_step(weights, x, y, operator=hessian_trace):
    def loss(weights, x):
        return functional.mse_loss(operator(dense(weights, x, torch.tanh), x), y[:, 0])

    return descend(weights, x, loss)


def of_keras(model, _):
    """The model, and the gradient of its first output."""

    def slope(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(model(x)[:, 0].sum(), x)[0]

    return torch.no_grad()(lambda x: model(x)), slope
