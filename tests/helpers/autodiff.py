"""References that owe nothing to kgrad: the frameworks' own gradients, and stock training."""

import contextlib
from unittest import mock

import keras
import numpy as np
from keras import ops, tree

from tests.helpers.assertions import to_numpy
from tests.helpers.runtime import BACKEND


def compiled(function, xla=False):
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=xla)
    if BACKEND == "jax":
        import jax

        return jax.jit(function)
    return function


def native_gradient(f, x, upstream=None):
    """The back end's own gradient of `sum(upstream * f(x))`. It nests."""
    x = tree.map_structure(ops.convert_to_tensor, x)

    def total(x):
        y = f(x)
        return ops.sum(
            y if upstream is None else y * ops.cast(ops.convert_to_tensor(upstream), y.dtype)
        )

    if BACKEND == "jax":
        import jax

        return jax.grad(total)(x)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            y = total(x)
        return tree.map_structure(
            tf.convert_to_tensor, tape.gradient(y, x, unconnected_gradients="zero")
        )
    import torch

    leaves = [v if v.requires_grad else v.detach().requires_grad_() for v in tree.flatten(x)]
    y = total(tree.pack_sequence_as(x, leaves))
    grads = torch.autograd.grad(y, leaves, create_graph=True, materialize_grads=True)
    return tree.pack_sequence_as(x, list(grads))


def native_jacobian(f, x, outputs):
    return ops.stack([native_gradient(lambda v, k=k: f(v)[:, k], x) for k in range(outputs)], 1)


def compiled_on_jax(function):
    """Only for speed: eager JAX compiles every op on its own."""
    return compiled(function) if BACKEND == "jax" else function


def native_weight_gradients(layer, loss, wrap=compiled_on_jax):
    """The gradient of `loss()` for each trainable weight, changing no state."""
    weights = layer.trainable_weights

    def total(values):
        with keras.StatelessScope(list(zip(weights, values)), collect_losses=True):
            return loss()

    values = [ops.convert_to_tensor(weight.numpy()) for weight in weights]
    return to_numpy(wrap(lambda values: native_gradient(total, values))(values))


def sgd_step(model, x, y, *, rate=0.1, loss="mse", fit=None, **compile_options):
    """Take one full-batch step; return the gradients that it implies, and the logs."""
    before = [weight.numpy() for weight in model.trainable_weights]
    model.compile(keras.optimizers.SGD(rate), loss, **compile_options)
    rows = len(tree.flatten(x)[0])
    history = model.fit(x, y, batch_size=rows, shuffle=False, verbose=0, **(fit or {})).history
    implied = [(old - new.numpy()) / rate for old, new in zip(before, model.trainable_weights)]
    return implied, {name: values[0] for name, values in history.items()}


def on_host(function, x, stop=True):
    """Each back end's own call of NumPy. JAX's runs under autodiff only behind `stop`."""

    def float32(array):
        return np.asarray(function(np.asarray(array)), "float32")

    if BACKEND == "jax":
        import jax

        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(
            float32, like, ops.stop_gradient(x) if stop else x, vmap_method="sequential"
        )
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.ensure_shape(tf.numpy_function(float32, [x], "float32"), x.shape)
    return x * 1 if x.is_meta else ops.convert_to_tensor(float32(ops.convert_to_numpy(x)))


def plain_attention():
    """torch's own attention has no second derivative, and a wrong first one at a masked query."""
    if BACKEND != "torch":
        return contextlib.nullcontext()
    import torch

    def attention(query, key, value, attn_mask=None, is_causal=False, scale=None):
        scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
        if is_causal:
            scores = scores.masked_fill(torch.ones_like(scores).tril() == 0, -torch.inf)
        if attn_mask is not None:
            scores = torch.where(attn_mask < -1e30, attn_mask, scores + attn_mask)
        return scores.softmax(-1) @ value

    return mock.patch("torch.nn.functional.scaled_dot_product_attention", attention)


def native_integrated_gradients(f, begins, ends, upstream, steps=128):
    """For each of the list of arrays `ends`, its shares in `sum(upstream * f(ends))`."""
    nodes, weights = np.polynomial.legendre.leggauss(steps)
    moves = [end - begin for begin, end in zip(begins, ends)]
    path = [
        np.concatenate([begin + (node + 1) / 2 * move for node in nodes]).astype("float32")
        for begin, move in zip(begins, moves)
    ]
    gradients = native_gradient(f, path, np.tile(upstream, (steps, 1)).astype("float32"))
    return [
        move * np.tensordot(weights / 2, ops.convert_to_numpy(g).reshape(steps, *move.shape), 1)
        for move, g in zip(moves, gradients)
    ]
