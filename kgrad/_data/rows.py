"""Count, cut and join the rows of nested arrays. The rows are always on the first axis."""

from collections.abc import Iterable, Sequence

import numpy as np
from keras import tree

from kgrad._core.structures import map_present, present_leaves
from kgrad._core.types import Structure


def count_rows(arrays: Structure) -> int:
    """The number of rows of the first array or tensor."""
    return present_leaves(arrays)[0].shape[0]


def has_rows(arrays: Structure) -> bool:
    """Whether all the arrays have a first axis, of the same length."""
    sizes = {tuple(leaf.shape[:1]) for leaf in present_leaves(arrays)}
    return len(sizes) == 1 and () not in sizes


def require_same_rows(x: Structure) -> None:
    if not has_rows(x):
        raise ValueError(
            "Every array in `x` must have the same number of rows on its first axis; pass one "
            "example as `x[None]`. For an input that is not per row, such as a list of edges, "
            f"use `kgrad.ops`. Received shapes: {[leaf.shape for leaf in present_leaves(x)]}"
        )


def slice_rows(arrays: Structure, start: int, stop: int) -> Structure:
    if type(arrays) is tuple:  # Every batch comes this way, and `tree` is slower.
        return tuple(slice_rows(each, start, stop) for each in arrays)
    return map_present(lambda leaf: leaf[start:stop], arrays)


def resize_rows(arrays: Structure, rows: int, start: int = 0) -> Structure:
    """That many rows from `start` on. If there are too few, the last one is repeated."""

    def resize(array: np.ndarray) -> np.ndarray:
        part = array[start : start + rows]
        if len(part) == rows:
            return part
        return np.concatenate([part, np.repeat(part[-1:], rows - len(part), axis=0)])

    return map_present(resize, arrays)


def join_rows(pieces: Sequence[Structure]) -> Structure:
    """The rows of all the pieces. Shorter rows are padded with zeros to the longest."""

    def join(*parts: np.ndarray) -> np.ndarray | None:
        if parts[0] is None:
            return None
        shape = np.max([part.shape[1:] for part in parts], axis=0)
        return np.concatenate([padded_to(part, shape) for part in parts])

    return pieces[0] if len(pieces) == 1 else tree.map_structure(join, *pieces)


def padded_to(array: np.ndarray, row_shape: Iterable[int]) -> np.ndarray:
    missing = [(0, int(size) - have) for size, have in zip(row_shape, array.shape[1:])]
    return np.pad(array, [(0, 0), *missing]) if any(after for _, after in missing) else array
