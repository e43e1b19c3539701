"""The weights and rows of each experiment on the user's own code.

The weights are random and some numbers are extreme, so that neither a gate that starts at zero nor
a saturated row can hide anything. Labels and ids only change places between the rows, since a
kernel may reject any other value.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.samples import PROBE_ROWS
from kgrad._analysis.verdicts import Until
from kgrad._backend import Tensor, devices, native
from kgrad._backend.keras_scopes import stored_value
from kgrad._core.structures import map_present, present_leaves
from kgrad._core.tensors import is_float, kind_of
from kgrad._core.types import Structure
from kgrad._data.rows import count_rows

# A larger weight repeats its random numbers. The period is a prime, so that its rows still differ.
_PERIOD = 65_537
# A frozen weight of more entries is not copied, unless it is too small to pass a signal on.
_LARGE_WEIGHT, _FAINT = 2**16, 1e-4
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


def whole_columns(x: Structure) -> Structure:
    """For each entry of a row, whether it may be an id or a label, and not a measured number."""
    return map_present(lambda a: (a == np.round(a)).all(axis=0) if is_float(a) else np.True_, x)


def draws(
    variables: Sequence[keras.Variable],
    x: Structure,
    kept: Structure = None,
    *,
    keep_frozen: bool = False,
) -> Iterator[Draw]:
    """The experiments to run near the arrays `x`, in order.

    `kept` flags the entries of a row that take only values of the data: by default the
    `whole_columns`. Later draws are for code that fails or gives no finite result on earlier ones.
    """
    flags = tree.flatten(whole_columns(x) if kept is None else kept)
    own = {id(each) for each in variables if _is_large_and_frozen(each)}
    styles: list[Any] = [_far_apart, _zeros_and_ones, _near_the_data, _large, _the_data]
    for number, style in enumerate(styles):
        random = np.random.default_rng([number, keep_frozen])
        watched, is_last = _watched(count_rows(x), number), style is _the_data
        pairs = [
            (leaf, leaf) if leaf is None else _pair(style, leaf, is_kept, watched, random)
            for leaf, is_kept in zip(tree.flatten(x), flags)
        ]
        drawn = [
            variable
            for variable in variables
            if id(variable) not in own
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


def with_numbers(x: Structure, kept: Structure, make: Callable[[np.ndarray], Any]) -> Structure:
    """`x` with `make(leaf)` in each entry that is not `kept`."""
    flags = iter(present_leaves(kept))

    def changed(leaf: np.ndarray) -> np.ndarray:
        is_kept = next(flags)
        return leaf if is_kept.all() else np.where(is_kept, leaf, make(leaf)).astype(leaf.dtype)

    return tree.pack_sequence_as(x, [a if a is None else changed(a) for a in tree.flatten(x)])


def _is_large_and_frozen(variable: keras.Variable) -> bool:
    if variable.trainable or math.prod(variable.shape) <= _LARGE_WEIGHT or not is_float(variable):
        return False
    with native.outside_traces():
        value = stored_value(variable) if _has_value(variable) else None
        return value is not None and float(ops.max(value)) - float(ops.min(value)) > _FAINT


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
    return devices.placed_like(np.resize(values, shape), variable)


def _watched(rows: int, number: int) -> np.ndarray:
    """Flags for the rows whose results are compared. They have other rows before and after."""
    if rows > PROBE_ROWS:
        return np.random.default_rng(number).permutation(rows) < rows // 2
    return np.isin(np.arange(rows), [1, 2] if rows == PROBE_ROWS else (number + 1) % rows)


def _pair(
    style: Callable[..., Any],
    leaf: np.ndarray,
    is_kept: np.ndarray,
    watched: np.ndarray,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """One input's arrays for `Draw.x` and `Draw.changed`."""
    column = (-1, *[1] * (leaf.ndim - 1))
    first = leaf if style is _the_data else _varied(leaf, random)
    # The unwatched rows all become one other row, since a mere exchange would keep their sum.
    others = [row for row in first if not np.array_equal(row, first[np.argmin(watched)])]
    second = others[random.integers(len(others))] if others else first
    if not is_kept.all():
        is_odd, noise = (np.arange(len(leaf)) % 2 == 1).reshape(column), random.random(leaf.shape)
        numbers = style(leaf, 0.05 + 0.9 * noise, is_odd)
        first, second = (np.where(is_kept, *pair) for pair in zip((first, second), numbers))
    second = np.where(watched.reshape(column), first, second)
    return first.astype(leaf.dtype), second.astype(leaf.dtype)


def _varied(leaf: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Rows that are all alike would show nothing, so some of their entries are made smaller.

    An entry takes another value of its row that lies between zero and its own, as a valid id does.
    If the row has only one value, 0 and 1 serve, which every stock kernel accepts.
    """
    if kind_of(leaf.dtype) not in ("float", "int", "bool") or (leaf != leaf[:1]).any():
        return leaf
    if not leaf.size or (leaf == leaf.flat[0]).all():
        others = np.full(leaf.shape, not leaf.any())
    else:
        others = random.choice(leaf[0].ravel(), leaf.shape)
        others = np.where((others >= 0) & (others < leaf), others, leaf)
    is_odd = (np.arange(len(leaf)) % 2 == 1).reshape(-1, *[1] * (leaf.ndim - 1))
    return np.where(is_odd, others, leaf).astype(leaf.dtype)


def _far_apart(leaf: np.ndarray, unit: np.ndarray, is_odd: np.ndarray) -> tuple[Any, Any]:
    """A batch of real and invented rows, and the same batch with extreme unwatched rows."""
    return np.where(is_odd, unit, leaf), np.where(is_odd, 3, -3) * (np.abs(leaf) + unit)


def _zeros_and_ones(_: np.ndarray, unit: np.ndarray, is_odd: np.ndarray) -> tuple[Any, Any]:
    """Values that are valid as probabilities."""
    flags = (unit < 0.5) | is_odd
    return np.where(is_odd, unit, flags), ~flags


def _near_the_data(leaf: np.ndarray, unit: np.ndarray, _: np.ndarray) -> tuple[Any, Any]:
    return leaf, np.roll(leaf, 1, axis=0) + unit / 2


def _large(_: np.ndarray, unit: np.ndarray, __: np.ndarray) -> tuple[Any, Any]:
    return 100 + 100 * unit, 200 - 100 * unit


def _the_data(leaf: np.ndarray, *_: np.ndarray) -> tuple[Any, Any]:
    return leaf, np.roll(leaf, 1, axis=0)
