"""A few distinct rows on which to try a model."""

import itertools
import math

import keras
import numpy as np
from keras import ops, tree

from kgrad._backend import Tensor, native
from kgrad._backend.keras_internals import stored_value
from kgrad._core.tensors import dtype_of, is_float
from kgrad._core.types import Structure

PROBE_ROWS = 4
_SEARCHED_ROWS, _SEARCHED_NUMBERS = 256, 2**20
_UNKNOWN_SIZE = 8


def finite_rows(x: Structure, count: int) -> Structure:
    """`count` rows of the arrays `x`, repeated if need be, without NaN or infinity."""
    searched = max(
        count, min(rows_to_look_at(leaf) for leaf in tree.flatten(x) if leaf is not None)
    )
    first = tree.map_structure(lambda leaf: leaf if leaf is None else leaf[:searched], x)
    leaves = [leaf for leaf in tree.flatten(first) if leaf is not None]
    order = list(
        itertools.islice(
            (
                row
                for row in range(len(leaves[0]))
                if all(np.isfinite(leaf[row]).all() for leaf in leaves if is_float(leaf))
            ),
            count,
        )
    )
    rows = np.resize(order or [0], count)

    def take(leaf: np.ndarray | None) -> np.ndarray | None:
        if leaf is None:
            return None
        return np.nan_to_num(leaf[rows], posinf=0, neginf=0) if is_float(leaf) else leaf[rows]

    return tree.map_structure(take, first)


def rows_to_look_at(array: np.ndarray) -> int:
    """Enough to get an idea of the data, and few enough to be made dense."""
    return max(2, min(_SEARCHED_ROWS, _SEARCHED_NUMBERS // max(1, math.prod(array.shape[1:]))))


def varied(x: Structure) -> Structure:
    """`x` with every row moved, so that none is special; toward zero, so ids stay valid."""
    random = np.random.default_rng(0)

    def vary(leaf: np.ndarray | None) -> np.ndarray | None:
        if leaf is None or not (is_float(leaf) or leaf.dtype.kind in "iu"):
            return leaf
        shrunk = leaf * random.uniform(0.4, 1, leaf.shape)
        if is_float(leaf):
            return np.where(leaf == 0, random.uniform(0, 0.5, leaf.shape), shrunk).astype(
                leaf.dtype
            )
        return np.ceil(shrunk).astype(leaf.dtype)

    return tree.map_structure(vary, x)


def rows_like(x: Structure, rows: int = PROBE_ROWS, unknown: int = _UNKNOWN_SIZE) -> Structure:
    """Arrays with the dtypes and row shapes of the tensors `x`, whose values cannot be read."""
    random = np.random.default_rng(0)

    def invent(leaf: Tensor) -> np.ndarray | None:
        if leaf is None:
            return None
        shape = (rows, *(size if isinstance(size, int) else unknown for size in leaf.shape[1:]))
        if is_float(leaf):
            return random.uniform(0.05, 0.95, shape).astype(
                "float64" if dtype_of(leaf) == "float64" else "float32"
            )
        if dtype_of(leaf) == "string":
            return np.full(shape, "a", object)
        return (random.random(shape) < 0.7).astype(dtype_of(leaf))

    return tree.map_structure(invent, x)


def stand_in_values(model: keras.Layer) -> list[tuple[keras.Variable, Tensor]]:
    """Values for the variables that have none at hand, as while JAX's `fit` holds them."""
    random = np.random.default_rng(0)

    def invent(variable: keras.Variable) -> Tensor:
        low, high = (-0.5, 0.5) if variable.trainable else (0.5, 1)
        return ops.convert_to_tensor(random.uniform(low, high, variable.shape), variable.dtype)

    return [(v, invent(v)) for v in model.variables if stored_value(v) is None or native.is_lent(v)]


def moved_weights(model: keras.Layer, seed: int) -> list[tuple[keras.Variable, Tensor]]:
    """Other values for the float weights, of the same signs."""
    random = np.random.default_rng(seed)

    def move(weight: keras.Variable) -> Tensor:
        value, shares = native.to_numpy(weight.value), random.uniform(0.5, 1.5, weight.shape)
        return ops.convert_to_tensor(np.where(value == 0, shares / 4, value * shares), weight.dtype)

    return [(weight, move(weight)) for weight in model.weights if is_float(weight)]
