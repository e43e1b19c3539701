"""Sparse and ragged data, of which only the rows that are asked for are made dense."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kgrad._backend import native


class SparseRows:
    """Sparse data that can be sliced along its first axis, which gives a dense array."""

    def __init__(self, indices: np.ndarray, values: np.ndarray, shape: Sequence[int]) -> None:
        order = np.argsort(indices[:, 0], kind="stable")
        self._rows, self._places, self._values = (
            indices[order, 0],
            indices[order, 1:],
            values[order],
        )
        self.shape, self.dtype, self.ndim = tuple(map(int, shape)), values.dtype, len(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | int) -> np.ndarray:
        if not isinstance(rows, slice):
            return self[rows : rows + 1 or None][0]
        start, stop, _ = rows.indices(len(self))
        dense = np.zeros((stop - start, *self.shape[1:]), self.dtype)
        part = slice(*np.searchsorted(self._rows, [start, stop]))
        np.add.at(dense, (self._rows[part] - start, *self._places[part].T), self._values[part])
        return dense


def sparse_rows(value: Any) -> SparseRows | None:
    """Wrap a SciPy sparse matrix, or a framework's sparse or ragged tensor."""
    if is_ragged(value):
        value = value.to_sparse()
    if hasattr(value, "tocoo"):
        value = value.tocoo()
        return SparseRows(np.stack([value.row, value.col], axis=1), value.data, value.shape)
    if hasattr(value, "dense_shape"):
        return SparseRows(np.asarray(value.indices), np.asarray(value.values), value.dense_shape)
    if hasattr(value, "n_sparse"):  # JAX
        value = value.to_bcoo() if hasattr(value, "to_bcoo") else value
        value = value.update_layout(n_batch=0, n_dense=0)
        return SparseRows(np.asarray(value.indices), np.asarray(value.data), value.shape)
    if "sparse" in str(getattr(value, "layout", "")) and hasattr(value, "to_sparse_coo"):  # torch
        value = value.to_sparse_coo().coalesce()
        return SparseRows(
            native.to_numpy(value.indices()).T, native.to_numpy(value.values()), value.shape
        )
    return None


def is_ragged(value: object) -> bool:
    return hasattr(value, "ragged_rank")
