"""Arguments that have a value for each row."""

import dataclasses
import operator
from collections.abc import Sequence

import numpy as np
from keras import tree

from kgrad._core.structures import match_leaves
from kgrad._core.types import Structure
from kgrad._data.arrays import as_numbers
from kgrad._engine.shapes import RowSpec


@dataclasses.dataclass
class PerRow:
    """An argument given as a scalar, as one example's worth, or with a value for every row."""

    name: str
    #: Each array has a first axis. It has one row if the same value serves all rows.
    arrays: list[np.ndarray]
    shared: list[bool]
    #: Whether it is shaped like the output, and not like the point.
    like_output: bool = False
    #: The largest row shape that each array was used for, since batches may differ in length.
    _served: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, name: str, value: Structure, like: Structure, what: str, rows: int | None
    ) -> "PerRow":
        """`like` is a structure of `RowSpec`s, with `None` where nothing is needed."""
        arrays, shared = [], []
        for part, spec in zip(match_leaves(name, value, like, what), tree.flatten(like)):
            if spec is None:
                continue
            array, rank = as_numbers(name, part), len(spec.shape)
            if spec.shape == (1,) and array.ndim == 1:  # As in `x`, a column needs no last axis.
                array = array[:, None]
            per_channel = (
                array.ndim == 1 < rank and array.shape == spec.shape[spec.channel_axis :][:1]
            )
            if per_channel or not array.ndim:
                array = array.reshape(
                    [-1 if axis == spec.channel_axis % rank else 1 for axis in range(rank)]
                )
            elif not _fits(array.shape, spec.shape, rows) and not _is_per_channel(array, spec):
                channels = f" {spec.shape[spec.channel_axis :][:1]} for each channel," * (rank > 1)
                raise ValueError(
                    f"`{name}` must be a scalar or shaped like {what}:{channels} {spec.shape} for "
                    f"one example, or {(rows, *spec.shape)} for every row. Received shape: "
                    f"{array.shape}"
                )
            arrays.append(array[None] if array.ndim == rank else array)
            shared.append(len(arrays[-1]) == 1)
        return cls(name, arrays, shared)

    def take(
        self, start: int, rows: int, dtype: str, shapes: Sequence[tuple[int, ...]]
    ) -> list[np.ndarray]:
        parts = []
        for position, (array, shared, shape) in enumerate(zip(self.arrays, self.shared, shapes)):
            part = array if shared else array[start : start + rows]
            if not shared and len(part) < rows:
                raise self._mismatch(len(array), "more")
            if any(1 != have < size for have, size in zip(part.shape[1:], shape)):
                raise self._wrong_length(array, shape)
            self._served[position] = np.maximum(self._served.get(position, 0), shape)
            part = part[(slice(None), *map(slice, shape))].astype(dtype, copy=False)
            parts.append(np.broadcast_to(part, (rows, *shape)))
        return parts

    def require_used_up(self, rows: int) -> None:
        for position, (array, shared) in enumerate(zip(self.arrays, self.shared)):
            if not shared and len(array) != rows:
                raise self._mismatch(len(array), str(rows))
            if position in self._served and (array.shape[1:] > self._served[position]).any():
                raise self._wrong_length(array, tuple(self._served[position].tolist()))

    def _mismatch(self, given: int, rows: str) -> ValueError:
        return ValueError(
            f"`{self.name}` must have one entry per row of `x`. It has {given}, and `x` has {rows}."
        )

    def _wrong_length(self, array: np.ndarray, shape: tuple[int, ...]) -> ValueError:
        return ValueError(
            f"The rows of `{self.name}` must be as long as the longest of `x`, with zeros after a "
            f"shorter one's end. They have the shape {array.shape[1:]}, and those need {shape}."
        )


def _fits(given: tuple[int, ...], row: tuple[int, ...], rows: int | None) -> bool:
    if len(given) == len(row) + 1 and (given[0] == 1 or rows in (None, given[0])):
        given = given[1:]
    # In a stream, later rows may be longer than the first.
    return given == row or (
        rows is None and len(given) == len(row) and all(map(operator.ge, given, row))
    )


def _is_per_channel(array: np.ndarray, spec: RowSpec) -> bool:
    """Whether the array has one value for each channel, as a shape of (3, 1, 1) does."""
    axis = spec.channel_axis
    return array.ndim == len(spec.shape) > 1 and array.size == array.shape[axis] == spec.shape[axis]
