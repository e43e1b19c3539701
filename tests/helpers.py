"""Data, and references that owe nothing to kgrad."""

import os
import pathlib
import subprocess
import sys

import keras
import numpy as np
from keras import layers, ops, tree

BACKEND = keras.config.backend()
ROOT = pathlib.Path(__file__).parent.parent

LINE_X = np.arange(-1, 5, dtype="float32")[:, None]
LINE_Y = 2 * LINE_X - 1

# torch has no graph mode but `torch.compile`, which has a test of its own.
MODES = {
    "tensorflow": {
        "eager": {"run_eagerly": True},
        "graph": {"jit_compile": False},
        "xla": {"jit_compile": True},
    },
    "jax": {"eager": {"run_eagerly": True}, "xla": {"jit_compile": True}},
    "torch": {"eager": {}},
}[BACKEND]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def to_numpy(structure):
    return tree.map_structure(lambda x: x if x is None else ops.convert_to_numpy(x), structure)


def close(actual, expected, rtol=1e-4, atol=1e-5):
    """Equal in structure, shape and value."""
    if isinstance(actual, dict | list | tuple):
        assert len(actual) == len(expected)
        for key in actual if isinstance(actual, dict) else range(len(actual)):
            close(actual[key], expected[key], rtol, atol)
    elif expected is None or actual is None:
        assert actual is expected
    else:
        actual, expected = (
            np.asarray(ops.convert_to_numpy(v) if ops.is_tensor(v) else v, "float64")
            for v in (actual, expected)
        )
        assert expected.shape in (actual.shape, ())
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)


def mlp(inputs=3, outputs=2, *, hidden=5, head=None, activation="tanh", dense=layers.Dense):
    options = {"bias_initializer": "random_normal"}
    return keras.Sequential(
        [
            keras.Input((inputs,), name="features"),
            dense(hidden, activation, name="hidden", **options),
            dense(outputs, head, name="head", **options),
        ]
    )


def mlp_derivatives(model, x):
    """The Jacobian and Hessian of a tanh `mlp`, before its head, in closed form."""
    w1, b1, w2, _ = (w.astype("float64") for w in model.get_weights())
    h = np.tanh(x @ w1 + b1)
    slope, bend = 1 - h**2, -2 * h * (1 - h**2)
    return np.einsum("ih,nh,hk->nki", w1, slope, w2), np.einsum(
        "ih,jh,nh,hk->nkij", w1, w1, bend, w2
    )


def state_of(model):
    return [variable.numpy() for variable in model.variables]


def assert_state(model, before):
    assert len(model.variables) == len(before)
    for now, then in zip(state_of(model), before):
        np.testing.assert_array_equal(now, then)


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
        with keras.StatelessScope(list(zip(weights, values))):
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


def environment(backend):
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    return {**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": path}


def run_python(code, *arguments, backend=BACKEND, cwd=None):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=environment(backend),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


class Counter(keras.Layer):
    """The identity; counts how often Python runs it, which in compiled code means tracing."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self._calls = np.zeros((), int)

    @property
    def calls(self):
        return int(self._calls)

    def call(self, inputs):
        np.add(self._calls, 1, out=self._calls)
        return inputs
