"""Arguments that have a value for each row."""

import dataclasses

import numpy as np
from keras import ops, tree

from kgrad._backend import native
from kgrad._core.structures import match_leaves
from kgrad._core.types import Structure
from kgrad._engine.survey import RowSpec


@dataclasses.dataclass
class PerRow:
    """An argument given as a scalar, as one example's worth, or with a value for every row."""

    name: str
    #: Each has a first axis, of one row if it serves them all.
    arrays: list[np.ndarray]
    shared: list[bool]

    @classmethod
    def of(
        cls, name: str, value: Structure, like: Structure, what: str, rows: int | None
    ) -> "PerRow":
        """`like` is a structure of `RowSpec`s, with `None` where nothing is needed."""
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


def _as_array(name: str, value: Structure, spec: RowSpec) -> np.ndarray:
    array = native.to_numpy(value) if ops.is_tensor(value) else np.asarray(value)
    if array.dtype.kind not in "biuf" and "float" not in str(array.dtype):
        raise TypeError(f"`{name}` must hold numbers. Received: {name}={value!r:.100}")
    # As for `x`, a column may come without its last axis.
    return array[:, None] if spec.shape == (1,) and array.ndim == 1 else array
