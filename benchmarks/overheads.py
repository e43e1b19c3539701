"""What `numpy_function` and `Overridden` cost, beside the plain way.

Run it as `python -m benchmarks.overheads`, with `KERAS_BACKEND` set.
"""

import functools

import numpy as np
import scipy.special
from keras import ops

import kgrad
from benchmarks import networks, timing
from benchmarks.contenders import BACKEND, keras_steps, query
from benchmarks.large_networks import resnet
from benchmarks.speed import CROSS_ENTROPY, classes, drawer


def own_host_call(function, x):
    if BACKEND == "jax":
        import jax

        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(
            lambda array: function(np.asarray(array)), like, ops.stop_gradient(x)
        )
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.ensure_shape(tf.numpy_function(function, [x], x.dtype), x.shape)
    return ops.convert_to_tensor(function(x.numpy(force=True)))


def bessel_step(name, call):
    @kgrad.custom_gradient
    def j0(x):
        return call(scipy.special.j0, x), lambda upstream: -upstream * call(scipy.special.j1, x)

    net = networks.mlp()
    net.layers[1].activation = j0
    return keras_steps(name, net, net, CROSS_ENTROPY)


def dydx(net, name, rule):
    model = net if rule is None else kgrad.Overridden(net, by_activation={"relu": rule})
    return query(name, model, functools.partial(kgrad.gradient, target=0, verbose=0), None)


if __name__ == "__main__":
    timing.start_races()
    field = [
        bessel_step("numpy_function", kgrad.ops.numpy_function),
        bessel_step("own host call", own_host_call),
    ]
    timing.race("`fit` step, MLP with J0", field, drawer(networks.mlp(), 128, classes(10)), 60)
    for title, net, rows in (("ResNet-18", resnet(), 1), ("CNN", networks.cnn(), 256)):
        rules = {"plain": None, "guided": "guided", "deconvnet": "deconvnet"}
        field = [dydx(net, *pair) for pair in rules.items()]
        weights = net.get_weights()

        def draw(random, weights=weights, shape=(rows, *net.input_shape[1:])):
            return weights, random.standard_normal(shape, "float32")

        timing.race(f"dy/dx, {title}", field, draw, 15)
