"""Arguments that have a value for each row, and results that grow by rows."""

import dataclasses
import time
import warnings
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.survey import Spec
from kgrad._backend import native
from kgrad._models.tensors import match_leaves

_SECONDS_BEFORE_PROGRESS = 1.0


@dataclasses.dataclass
class PerRow:
    """An argument given as a scalar, as one example's worth, or with a value for every row."""

    name: str
    #: Each has a first axis, of one row if it serves them all.
    arrays: list[np.ndarray]
    shared: list[bool]

    @classmethod
    def of(cls, name: str, value: Any, like: Any, what: str, rows: int | None) -> "PerRow":
        """`like` is a structure of `Spec`s, with `None` where nothing is needed."""
        arrays, shared = [], []
        for part, spec in zip(match_leaves(name, value, like, what), tree.flatten(like)):
            if spec is not None:
                array = _as_array(name, part, spec)
                one = array.shape in ((), spec.shape, (1, *spec.shape))
                if not one and (array.shape[1:] != spec.shape or rows not in (None, len(array))):
                    raise ValueError(
                        f"`{name}` must be a scalar or shaped like {what}: {spec.shape} for one "
                        f"example, or {(rows, *spec.shape)} for every row. "
                        f"Received shape: {array.shape}"
                    )
                arrays.append(np.broadcast_to(array, (1, *spec.shape)) if one else array)
                shared.append(one)
        return cls(name, arrays, shared)

    def take(self, start: int, rows: int, dtype: str) -> list[np.ndarray]:
        parts = []
        for array, shared in zip(self.arrays, self.shared):
            part = array if shared else array[start : start + rows]
            if not shared and len(part) < rows:
                raise self._mismatch(len(array), "more")
            part = part.astype(dtype, copy=False)
            parts.append(np.broadcast_to(part, (rows, *part.shape[1:])))
        return parts

    def require_used_up(self, rows: int) -> None:
        for array, shared in zip(self.arrays, self.shared):
            if not shared and len(array) != rows:
                raise self._mismatch(len(array), str(rows))

    def _mismatch(self, given: int, rows: str) -> ValueError:
        return ValueError(
            f"`{self.name}` must have one entry per row of `x`. It has {given}, and `x` has {rows}."
        )


class Collector:
    """Gathers batches of results into whole arrays, without ever holding a second copy."""

    def __init__(self, rows: int | None) -> None:
        self._rows, self._filled = rows, 0
        self._arrays: list[np.ndarray | None] = []
        self._layout: Any = None
        self._bad_rows = 0

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays if array is not None)

    def add(self, batch: Any) -> None:
        leaves = tree.flatten(batch)
        if not self._arrays:
            self._layout = tree.map_structure(lambda _: None, batch)
            self._arrays = [None if leaf is None else self._allocate(leaf) for leaf in leaves]
        stop = self._filled + next(len(leaf) for leaf in leaves if leaf is not None)
        for array, leaf in zip(self._arrays, leaves):
            if array is not None:
                if self._rows is None:
                    array.resize((stop, *array.shape[1:]), refcheck=False)
                array[self._filled : stop] = leaf
        self._filled = stop
        self._bad_rows += count_non_finite_rows(leaves)

    def result(self, what: str) -> Any:
        warn_non_finite(what, self._bad_rows, self._filled)
        return tree.pack_sequence_as(self._layout, self._arrays)

    def _allocate(self, leaf: np.ndarray) -> np.ndarray:
        dtype = "float64" if leaf.dtype == "float64" else "float32"
        return np.empty((self._rows or 0, *leaf.shape[1:]), dtype)


class Progress:
    """Keras's progress bar; with `verbose="auto"`, only once the work has proved long."""

    def __init__(self, verbose: Any, batches: int | None) -> None:
        if verbose not in ("auto", 0, 1, 2):
            raise ValueError(f"`verbose` must be 'auto', 0, 1 or 2. Received: verbose={verbose!r}")
        self._waiting = verbose == "auto"
        self._bar = keras.utils.Progbar(batches, verbose=1 if self._waiting else int(verbose))
        self._done, self._started = 0, 0.0

    def advance(self) -> None:
        self._done += 1
        if self._done == 1:  # The first batch compiles, and says nothing about the rest.
            self._started = time.monotonic()
        self._waiting = (
            self._waiting and time.monotonic() - self._started < _SECONDS_BEFORE_PROGRESS
        )
        if not self._waiting and self._bar.verbose:
            self._bar.update(self._done, finalize=False)

    def finish(self) -> None:
        if not self._waiting and self._bar.verbose:
            self._bar.target = self._done
            self._bar.update(self._done, finalize=True)


def count_non_finite_rows(leaves: list[Any]) -> int:
    if all(leaf is None or np.isfinite(leaf).all() for leaf in leaves):  # Much the faster test.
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


def _as_array(name: str, value: Any, spec: Spec) -> np.ndarray:
    array = native.to_numpy(value) if ops.is_tensor(value) else np.asarray(value)
    if array.dtype.kind not in "biuf" and "float" not in str(array.dtype):
        raise TypeError(f"`{name}` must hold numbers. Received: {name}={value!r:.100}")
    # As for `x`, a column may come without its last axis.
    return array[:, None] if spec.shape == (1,) and array.ndim == 1 else array
