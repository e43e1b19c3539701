"""The weights and rows on which the user's own code is probed.

They are random, so that neither a gate that starts at zero nor a saturated row can hide anything.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.verdicts import Until
from kgrad._backend import Tensor, native
from kgrad._backend.keras_scopes import stored_value
from kgrad._core.structures import map_present
from kgrad._core.tensors import dtype_of, is_float, kind_of
from kgrad._core.types import Structure
from kgrad._data.rows import count_rows

PROBE_ROWS = 4
_SEARCHED_ROWS = 16
_UNKNOWN_SIZE = 8
# A larger weight repeats its random numbers. The period is a prime, so that its rows still differ.
_PERIOD = 65_537
Values: TypeAlias = list[tuple[keras.Variable, Tensor]]


class Draw(NamedTuple):
    """The weights and rows of one experiment."""

    weights: Values
    x: Structure
    #: The same batch, with other values in all the rows that are not `watched`.
    changed: Structure
    watched: np.ndarray
    #: Whether it is needed only if the draws before it showed nothing.
    is_fallback: bool
    until: Until


def draws(
    variables: Sequence[keras.Variable], x: Structure, *, keep_frozen: bool = False
) -> Iterator[Draw]:
    """The experiments to run near the arrays `x`, in order.

    Later draws are there for code that fails or gives no finite result on the earlier ones.
    """
    styles: list[Any] = [_far_apart, _zeros_and_ones, _near_the_data, _large, _the_data]
    for number, style in enumerate(styles):
        random = np.random.default_rng([number, keep_frozen])
        watched, is_last = _watched(count_rows(x), number), style is _the_data
        pairs = [
            (leaf, leaf) if leaf is None else _pair(style, leaf, watched, random)
            for leaf in tree.flatten(x)
        ]
        drawn = [
            variable
            for variable in variables
            if not _has_value(variable)
            or (is_float(variable) and not is_last and (variable.trainable or not keep_frozen))
        ]
        yield Draw(
            [(variable, _random_value(variable, number, random)) for variable in drawn],
            tree.pack_sequence_as(x, [first for first, _ in pairs]),
            tree.pack_sequence_as(x, [second for _, second in pairs]),
            watched,
            is_fallback=number > 2,
            until=Until.NEXT_CALL if is_last else Until.CHANGED,
        )


def at_every_scale(x: Structure) -> Iterator[Structure]:
    """Arrays like `x`, whose floats go from 0.01 to 10,000 in either sign, four steps a decade."""
    random = np.random.default_rng(0)

    def scaled(sign: int, step: int, leaf: np.ndarray) -> np.ndarray:
        sizes = 10 ** ((step + random.random(leaf.shape)) / 4)
        return (sign * sizes).astype(leaf.dtype) if is_float(leaf) else leaf

    for sign, step in itertools.product((1, -1), range(-8, 16)):
        yield map_present(functools.partial(scaled, sign, step), x)


def array_of(leaf: Tensor) -> np.ndarray | None:
    """The values of an array or a tensor, or `None` if it is traced or symbolic."""
    if isinstance(leaf, keras.KerasTensor):
        return None
    return native.values_of(leaf) if ops.is_tensor(leaf) else leaf


def sample_rows(x: Structure, count: int, unknown: int = _UNKNOWN_SIZE) -> Structure:
    """Finite rows from all over `x`, as arrays. For a traced tensor they are invented."""

    def candidates(leaf: Tensor) -> list[np.ndarray]:
        array = array_of(leaf)
        if array is None or not len(array):
            return list(rows_like(leaf, count, unknown))
        # The rows are taken one by one, since sparse data is made dense only a slice at a time.
        chosen = np.linspace(0, len(array) - 1, count * _SEARCHED_ROWS).round().astype(int)
        found = []
        for group in chosen.reshape(count, -1):
            rows = (array[row : row + 1][0] for row in group)
            finite = (row for row in rows if not is_float(row) or np.isfinite(row).all())
            found.append(next(finite, np.zeros(array.shape[1:], array.dtype)))
        return found

    return map_present(lambda leaf: np.stack(candidates(leaf)), x)


def rows_like(x: Structure, rows: int = PROBE_ROWS, unknown: int = _UNKNOWN_SIZE) -> Structure:
    """Invented arrays with the dtypes and row shapes of `x`. `unknown` fills its open sizes."""
    random = np.random.default_rng(0)

    def invent(leaf: Tensor) -> np.ndarray:
        shape = (rows, *(size if isinstance(size, int) else unknown for size in leaf.shape[1:]))
        if is_float(leaf):
            dtype = "float64" if dtype_of(leaf) == "float64" else "float32"
            return random.uniform(0.05, 0.95, shape).astype(dtype)
        if dtype_of(leaf) == "string":
            return np.full(shape, "a", object)
        return (random.random(shape) < 0.7).astype(dtype_of(leaf))

    return map_present(invent, x)


def stand_in_values(variables: Sequence[keras.Variable]) -> Values:
    """Values for the variables that have none at hand, as while JAX's `fit` holds them."""
    random = np.random.default_rng(0)
    return [(each, _random_value(each, 0, random)) for each in variables if not _has_value(each)]


def _has_value(variable: keras.Variable) -> bool:
    return stored_value(variable) is not None and not native.is_lent(variable)


def _random_value(variable: keras.Variable, number: int, random: np.random.Generator) -> Tensor:
    """Values that keep a signal's size from layer to layer, and are never near zero.

    Gates, scales and variances are positive, except for trainable ones in the second draw. In the
    third draw kernels are positive too, as a logarithm may need.
    """
    shape = tuple(variable.shape)
    values = random.uniform(0.5, 1, min(math.prod(shape), _PERIOD)).astype("float32")
    is_depthwise = len(shape) > 2 and shape[-1] <= 2
    fan_in = max(1, math.prod(shape[: -2 if is_depthwise else -1]))
    if (fan_in > 1 and number != 2) or (number == 1 and variable.trainable):
        values *= random.choice([-1, 1], len(values)) * (1.8 / fan_in**0.5 if fan_in > 1 else 1)
    else:
        values /= fan_in
    return ops.convert_to_tensor(np.resize(values, shape), variable.dtype)


def _watched(rows: int, number: int) -> np.ndarray:
    """Flags for the rows whose results are compared. They have other rows before and after."""
    if rows > PROBE_ROWS:
        return np.random.default_rng(number).permutation(rows) < rows // 2
    return np.isin(np.arange(rows), [1, 2] if rows == PROBE_ROWS else (number + 1) % rows)


def _pair(
    style: Callable[..., Any], leaf: np.ndarray, watched: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """One input's arrays for `Draw.x` and `Draw.changed`."""
    column = (-1, *[1] * (leaf.ndim - 1))
    is_odd, noise = (np.arange(len(leaf)) % 2 == 1).reshape(column), random.random(leaf.shape)
    style = style if kind_of(leaf.dtype) in ("float", "int", "bool") else _the_data
    first, second = style(leaf, 0.05 + 0.9 * noise, is_odd)
    second = np.where(watched.reshape(column), first, second)
    return first.astype(leaf.dtype), second.astype(leaf.dtype)


def _far_apart(leaf: np.ndarray, unit: np.ndarray, is_odd: np.ndarray) -> tuple[Any, Any]:
    """A batch of real and invented rows, and the same batch with extreme unwatched rows."""
    if not is_float(leaf):  # Ids only shrink, so that they stay valid.
        return np.where(is_odd, np.ceil(leaf * unit), leaf), unit < 0.7
    return np.where(is_odd, unit, leaf), np.where(is_odd, 3, -3) * (np.abs(leaf) + unit)


def _zeros_and_ones(leaf: np.ndarray, unit: np.ndarray, is_odd: np.ndarray) -> tuple[Any, Any]:
    """Values that are valid as labels and ids, whatever their dtype."""
    flags = (unit < 0.5) | is_odd
    return np.where(is_odd & is_float(leaf), unit, flags), ~flags


def _near_the_data(leaf: np.ndarray, unit: np.ndarray, _: np.ndarray) -> tuple[Any, Any]:
    others = np.roll(leaf, 1, axis=0)
    return leaf, others + unit / 2 if is_float(leaf) else others


def _large(leaf: np.ndarray, unit: np.ndarray, _: np.ndarray) -> tuple[Any, Any]:
    return (100 + 100 * unit, 200 - 100 * unit) if is_float(leaf) else _the_data(leaf)


def _the_data(leaf: np.ndarray, *_: np.ndarray) -> tuple[Any, Any]:
    return leaf, np.roll(leaf, 1, axis=0)
