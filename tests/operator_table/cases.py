"""What an entry of the table is, and the points at which it is checked."""

import dataclasses
import functools
import operator
import zlib
from collections.abc import Callable

import keras
import numpy as np
from keras import ops, tree

#: By its label, each case of the table.
CASES = {}
#: By the name of a function or class, why there is nothing to differentiate.
NO_DERIVATIVE = {}


@dataclasses.dataclass(frozen=True)
class Floats:
    """Stands for a float argument. With no bounds, it is also tried at the awkward points."""

    shape: tuple
    low: float | None = None
    high: float | None = None
    #: Is added to the random values.
    offset: np.ndarray | float = 0.0

    def sample(self, random):
        # Evenly spread and shuffled, the values are never close to a tie.
        count = int(np.prod(self.shape))
        unit = (random.permutation(count) + random.uniform(0.25, 0.75, count)) / count
        low, high = (-1.5, 1.5) if self.low is None else (self.low, self.high)
        return (low + (high - low) * unit).reshape(self.shape) + self.offset


def real(*shape):
    return Floats(shape)


def positive(*shape):
    return Floats(shape, 0.4, 2.0)


def unit(*shape):
    return Floats(shape, 0.1, 0.9)


def near(values, spread=0.1):
    return Floats(np.shape(values), -spread, spread, np.asarray(values, "float64"))


@dataclasses.dataclass(frozen=True)
class Case:
    #: Of the function or class, below `keras`.
    name: str
    label: str
    #: Takes a dtype. Gives a function of a list of float tensors, and a `Floats` for each.
    build: Callable
    #: Whether it picks among its entries, so that equal ones must share the gradient.
    ties: bool

    def random(self, purpose):
        return np.random.default_rng(zlib.crc32(f"{self.label} {purpose}".encode()))

    def points(self, specs):
        """The arguments in float32, by the name of the point."""
        random = self.random("points")
        ordinary = [spec.sample(random) for spec in specs]
        changes = {"ordinary": lambda x: x}
        if any(spec.low is None for spec in specs):
            changes["saturated"] = lambda x: x + 60 * x * (random.random(x.shape) < 0.6)
            if not self.ties:  # Zeros are ties too, and have only the rule that ties have.
                changes["some zeros"] = lambda x: x * (random.random(x.shape) < 0.6)
                changes["all zeros"] = lambda x: 0 * x
        if self.ties:
            changes["tied"] = lambda x: 0 * x + 0.7
            changes["nearly tied"] = lambda x: 1e-6 * x
        return {
            name: [
                np.asarray(change(x) if spec.low is None else x, "float32")
                for spec, x in zip(specs, ordinary)
            ]
            for name, change in changes.items()
        }


def resolve(name):
    return operator.attrgetter(name)(keras)


def _register(name, settings, note, build, ties):
    shown = [f"{k}={v!r}" for k, v in settings.items() if isinstance(v, str | int | float | tuple)]
    label = f"{name}({', '.join([*shown, note] if note else shown)})".removesuffix("()")
    assert label not in CASES, label
    CASES[label] = Case(name, label, build, ties)


def _split(arguments):
    """The `Floats` among nested arguments, and a function that puts tensors in their places."""
    leaves = tree.flatten(arguments)

    def fill(tensors):
        rest = iter(tensors)

        def tensor(leaf):
            if isinstance(leaf, np.ndarray):
                return ops.convert_to_tensor(leaf.tolist())
            return next(rest) if isinstance(leaf, Floats) else leaf

        return tree.pack_sequence_as(arguments, list(map(tensor, leaves)))

    return [leaf for leaf in leaves if isinstance(leaf, Floats)], fill


def functions(prefix, names, *args, via=None, note="", ties=False, **kwargs):
    """A case for each of the `names`. `via(function, *args)` makes the call, if it is given."""

    def build(name, dtype):
        specs, fill = _split([args, kwargs])

        def call(tensors):
            given, settings = fill(tensors)
            function = functools.partial(resolve(name), **settings)
            return via(function, *given) if via else function(*given)

        return call, specs

    for name in names.split():
        full = f"{prefix}.{name}"
        _register(full, kwargs, note, functools.partial(build, full), ties)


def layers(names, *inputs, make=None, call=None, note="", ties=False, **settings):
    """A case for each of the `names`, in its inputs and weights. `call` holds call arguments."""

    def build(name, dtype):
        keras.utils.set_random_seed(0)
        kind, (specs, fill) = resolve(name), _split(list(inputs))
        layer = make(kind) if make else kind(**settings)
        random = np.random.default_rng(0)
        layer(*fill([ops.convert_to_tensor(spec.sample(random), dtype) for spec in specs]))
        state = [variable.numpy() for variable in layer.non_trainable_variables]
        weights = [Floats(tuple(w.shape), -0.7, 0.9) for w in layer.trainable_variables]

        def run(tensors):
            given, values = fill(tensors[: len(specs)]), tensors[len(specs) :]
            return layer.stateless_call(values, state, *given, **(call or {}))[0]

        return run, specs + weights

    for name in names.split():
        full = f"layers.{name}"
        _register(full, settings | (call or {}), note, functools.partial(build, full), ties)


def no_derivative(prefix, reason, names):
    NO_DERIVATIVE.update({f"{prefix}.{name}": reason for name in names.split()})
