"""A case as one scalar function of one vector, which holds all of its float arguments."""

import numpy as np
from keras import ops, tree

import kgrad
from tests.helpers import runtime

#: Eager JAX compiles each op on its own, which is too slow for a table of this size.
MODES = ("xla",) if runtime.BACKEND == "jax" else tuple(runtime.MODES)


class Subject:
    def __init__(self, case, dtype="float32"):
        self._function, self.specs = case.build(dtype)
        self._dtype = dtype
        ends = np.cumsum([0, *(np.prod(spec.shape, dtype=int) for spec in self.specs)]).tolist()
        self.parts, self.size = list(map(slice, ends, ends[1:])), ends[-1]
        self.points = {
            name: np.concatenate([each.ravel() for each in point])
            for name, point in case.points(self.specs).items()
        }

    def outputs(self, x):
        arguments = [ops.reshape(x[at], spec.shape) for at, spec in zip(self.parts, self.specs)]
        leaves = [y for y in tree.flatten(self._function(arguments)) if y is not None]
        floats = [y for y in map(ops.convert_to_tensor, leaves) if "float" in ops.dtype(y)]
        return ops.concatenate([ops.cast(ops.reshape(y, (-1,)), self._dtype) for y in floats])

    def scalar(self, x):
        y = self.outputs(x)
        weights = ops.cos(2.4 * ops.cast(ops.arange(ops.shape(y)[0]), self._dtype))
        # It curves near zero, so the upstream of a linear op has derivatives of its own.
        curved = y + 2 / (2 + (y - 0.3) * (y - 0.3))
        # The last term gives every argument a path, so a lost one shows as a wrong number.
        return ops.sum(weights * curved) + 0.01 * ops.sum(ops.sin(x))


def derivatives(scalar, order, x, directions, gradient=kgrad.ops.gradient):
    """The gradients of the orders from 1 to `order`."""

    def along(inner, direction):
        return lambda point: ops.sum(gradient(inner, point) * direction)

    chain = [scalar]
    for at in range(order - 1):
        chain.append(along(chain[-1], directions[at]))
    return [gradient(function, x) for function in chain]


def compiled(function, mode):
    if mode == "eager":
        return lambda *arrays: function(*(ops.convert_to_tensor(a, a.dtype.name) for a in arrays))
    if runtime.BACKEND == "jax":
        import jax

        return jax.jit(function)
    import tensorflow as tf

    return tf.function(function, autograph=False, jit_compile=mode == "xla")


def describe(error):
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    shown = lines[:2] if len(lines) < 9 else lines[:1] + lines[-3:]
    return f"{type(error).__name__}: {' '.join(shown)[:400]}"
