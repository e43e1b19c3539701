"""Results that grow by rows."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from kgrad._core.structures import leaves_of, map_present, replace_leaves
from kgrad._core.types import Structure
from kgrad._data.rows import padded_to
from kgrad._engine import memory
from kgrad._engine.query import Query


def collect(query: Query, what: str, results: Iterator[Any], numbers_per_row: int) -> Structure:
    """The `results` of all batches as whole arrays. `what` names them in messages."""
    memory.require_room(what, query.source.expected_rows, numbers_per_row)
    collector = _Collector(query.source.rows)
    for result in results:
        collector.add(result)
        query.source.check_growth(collector.nbytes)
    return collector.result(what)


class _Collector:
    """Gathers batches of results into whole arrays, without ever holding a second copy."""

    def __init__(self, rows: int | None) -> None:
        self._rows, self._filled = rows, 0
        self._arrays: list[np.ndarray | None] = []
        self._layout: Any = None
        self._bad_rows = 0

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays if array is not None)

    def add(self, batch: Structure) -> None:
        leaves = leaves_of(batch)
        if not self._arrays:
            self._layout = map_present(lambda _: None, batch)
            self._arrays = [None if leaf is None else self._allocate(leaf) for leaf in leaves]
        stop = self._filled + next(len(leaf) for leaf in leaves if leaf is not None)
        for position, (array, leaf) in enumerate(zip(self._arrays, leaves)):
            if array is not None:
                if array.shape[1:] != leaf.shape[1:]:  # Rows that differ in length end in zeros.
                    longest = np.maximum(array.shape[1:], leaf.shape[1:])
                    array, leaf = padded_to(array, longest), padded_to(leaf, longest)
                    self._arrays[position] = array
                if self._rows is None:
                    array.resize((stop, *array.shape[1:]), refcheck=False)
                array[self._filled : stop] = leaf
        self._filled = stop
        self._bad_rows += count_non_finite_rows(leaves)

    def result(self, what: str) -> Structure:
        warn_non_finite(what, self._bad_rows, self._filled)
        return replace_leaves(self._layout, range(len(self._arrays)), self._arrays)

    def _allocate(self, leaf: np.ndarray) -> np.ndarray:
        dtype = np.float64 if leaf.dtype == np.float64 else np.float32
        return np.empty((self._rows or 0, *leaf.shape[1:]), dtype)


def count_non_finite_rows(leaves: list[Any]) -> int:
    # This test is much faster than a look at every entry, so it goes first.
    if all(leaf is None or np.isfinite(leaf).all() for leaf in leaves):
        return 0
    flags = [
        ~np.isfinite(leaf.reshape(len(leaf), -1)).all(axis=1) for leaf in leaves if leaf is not None
    ]
    return int(np.any(flags, axis=0).sum())


def warn_non_finite(what: str, bad_rows: int, rows: int) -> None:
    if bad_rows:
        warnings.warn(
            f"The {what} is not finite in {bad_rows} of {rows} rows. Look for NaN in those rows or "
            "in the weights, and for a square root, logarithm or division at zero.",
            RuntimeWarning,
            stacklevel=4,
        )
