"""A few rows of the data, on which the user's own code is probed."""

import itertools

import keras
import numpy as np
from keras import ops

from kgrad._backend import Tensor, native
from kgrad._core.structures import map_present
from kgrad._core.tensors import dtype_of, is_float
from kgrad._core.types import Structure

PROBE_ROWS = 4
_SEARCHED_ROWS = 16
_UNKNOWN_SIZE = 8


def array_of(leaf: Tensor) -> np.ndarray | None:
    """The values of an array or a tensor, or `None` if it is traced or symbolic."""
    if isinstance(leaf, keras.KerasTensor):
        return None
    return native.values_of(leaf) if ops.is_tensor(leaf) else leaf


def sample_rows(x: Structure, count: int, unknown: int = _UNKNOWN_SIZE) -> Structure:
    """Finite rows from all over `x`, which differ if they can. A traced tensor's are invented."""

    def candidates(leaf: Tensor) -> list[np.ndarray]:
        array = array_of(leaf)
        if array is None or not len(array):
            return list(rows_like(leaf, count, unknown))
        # The rows are taken one by one, since sparse data is made dense only a slice at a time.
        chosen = np.linspace(0, len(array) - 1, count * _SEARCHED_ROWS).round().astype(int)
        found: list[np.ndarray] = []
        for group in chosen.reshape(count, -1):
            rows = (array[row : row + 1][0] for row in group)
            finite = (row for row in rows if not is_float(row) or np.isfinite(row).all())
            first = next(finite, np.zeros(array.shape[1:], array.dtype))
            new = (
                row
                for row in itertools.chain([first], finite)
                if not any(np.array_equal(row, earlier) for earlier in found)
            )
            found.append(next(new, first))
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
