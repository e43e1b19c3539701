"""The meaning of `columns`: entries of a flattened example."""

from collections.abc import Sequence
from typing import Any

from kgrad._core.structures import floats_of
from kgrad._core.tensors import example_size
from kgrad._core.types import Structure


def resolve_columns(columns: Sequence[int] | None, x: Structure) -> list[int]:
    """`columns` as positions from 0 among the float entries of an example of `x`."""
    size = example_size(floats_of(x))
    if columns is None:
        return list(range(size))
    listed: list[Any] = list(columns) if hasattr(columns, "__len__") else [columns]
    valid = all(hasattr(column, "__index__") and -size <= column < size for column in listed)
    if not listed or not valid or len({column % size for column in listed}) < len(listed):
        raise ValueError(
            f"`columns` must list distinct positions from 0 to {size - 1} in a flattened example. "
            f"Received: columns={columns!r}"
        )
    return [int(column) % size for column in listed]
