"""Hand-written JAX. Functions take a list of weights first."""

import jax
import jax.numpy as jnp

from benchmarks.networks import FACTOR, RATE

COMPILERS = {"jit": jax.jit}
tensor = jnp.asarray


def dense(weights, x, activation):
    for kernel, bias in zip(weights[:-2:2], weights[1::2]):
        x = activation(x @ kernel + bias)
    return x @ weights[-2] + weights[-1]


def forward(weights, x):
    if x.ndim < 3:
        return dense(weights, x, jax.nn.relu)
    layout, window = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
    for kernel, bias in (weights[:2], weights[2:4]):
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=layout)
        x = jax.lax.reduce_window(
            jax.nn.relu(x + bias), -jnp.inf, jax.lax.max, window, window, "VALID"
        )
    return dense(weights[4:], x.reshape(len(x), -1), None)


def gradient(weights, x):
    return jax.grad(lambda x: forward(weights, x)[:, 0].sum())(x)


def integrated(weights, x, alphas, shares):
    path = jnp.tensordot(alphas, x, 0).reshape(-1, *x.shape[1:])
    return x * jnp.tensordot(shares, gradient(weights, path).reshape(-1, *x.shape), 1)


def descend(weights, loss):
    return [weight - RATE * g for weight, g in zip(weights, jax.grad(loss)(weights))]


def cross_entropy(logits, y):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean()


def cross_lipschitz_step(weights, x, y):
    def loss(weights):
        logits, pullback = jax.vjp(lambda x: forward(weights, x), x)
        classes = logits.shape[1]
        (rows,) = jax.vmap(lambda v: pullback(v + jnp.zeros_like(logits)))(
            jnp.eye(classes) - 1 / classes
        )
        return cross_entropy(logits, y) + FACTOR * 2 * (rows**2).sum() / (classes * len(x))

    return descend(weights, loss)


def probe_step(weights, x, y):
    def loss(weights):
        logits, pullback = jax.vjp(lambda x: forward(weights, x), x)
        probes = jax.random.rademacher(jax.random.key(y.sum()), logits.shape, logits.dtype)
        return cross_entropy(logits, y) + FACTOR * (pullback(probes)[0] ** 2).sum() / (2 * len(x))

    return descend(weights, loss)


def hessian_trace(f):
    return lambda point: jnp.trace(jax.hessian(f)(point))


def laplacian_step(weights, x, y, operator=hessian_trace):
    def loss(weights):
        laplacian = operator(lambda point: dense(weights, point, jnp.tanh)[0])
        return jnp.mean((jax.vmap(laplacian)(x) - y[:, 0]) ** 2)

    return descend(weights, loss)


def of_keras(model, compiler):
    """The model, and the gradient of its first output, as compiled functions."""

    def value(state, x):
        return model.stateless_call(*state, x)[0]

    def with_state(function):
        groups = model.trainable_variables, model.non_trainable_variables
        return lambda x: function([[v.value for v in group] for group in groups], x)

    slope = jax.grad(lambda state, x: value(state, x)[:, 0].sum(), 1)
    return with_state(compiler(value)), with_state(compiler(slope))
