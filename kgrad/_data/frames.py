"""pandas objects, which are matched by label. They are recognised without importing pandas."""

import dataclasses
from collections.abc import Collection, Hashable, Mapping
from typing import Any, Self

import numpy as np

from kgrad._core.types import Data, Structure


def is_pandas(value: Data) -> bool:
    """Whether it is a DataFrame or a Series."""
    return hasattr(value, "iloc")


def is_frame(value: Data) -> bool:
    return hasattr(value, "columns")


@dataclasses.dataclass(frozen=True)
class Labels:
    """The labels of the columns and rows of `x`, if it has any."""

    columns: list[Hashable] | None = None
    #: A pandas index.
    index: Any = None

    @classmethod
    def of(cls, x: Data, *, whole: bool = True) -> Self:
        if not is_pandas(x):
            return cls()
        return cls(list(x.columns) if is_frame(x) else None, x.index if whole else None)

    @property
    def names(self) -> list[str] | None:
        return None if self.columns is None else [str(column) for column in self.columns]

    def in_order(self, name: str, frame: Data) -> Data:
        """A DataFrame with the columns of `x`. Anything else is left as it is."""
        if self.columns is None or not is_frame(frame) or list(frame.columns) == self.columns:
            return frame
        self._require_columns(name, frame.columns)
        return frame[self.columns]

    def rows_in_order(self, value: Data) -> Data:
        """Reorder `value` like the rows of `x`, if it has exactly their labels."""
        if self.index is None or not is_pandas(value) or value.index.equals(self.index):
            return value
        same = len(value) == len(self.index) and value.index.is_unique and self.index.is_unique
        return value.loc[self.index] if same and self.index.isin(value.index).all() else value

    def align(self, name: str, value: Data, like: Structure) -> Structure:
        """Match the labels of an argument to those of `x`. It has the structure `like`."""
        is_series = is_pandas(value) and value.ndim == 1
        keys = list(like) if isinstance(like, dict) else self.columns
        if is_series and keys and not (len(keys) == 1 and keys[0] not in value.index):
            # A Series with no labels of its own has only positions.
            if _is_labelled(value.index) or set(keys) == set(value.index):
                value = value.to_dict()
        elif is_frame(value) and isinstance(like, dict):
            value = {key: self.rows_in_order(value[key]).to_numpy() for key in value.columns}
        elif is_frame(value):
            labelled = _is_labelled(value.columns) or set(keys or ()) == set(value.columns)
            return self.rows_in_order(self.in_order(f"`{name}`", value) if labelled else value)
        if not isinstance(value, Mapping) or keys is None:
            return self.rows_in_order(value) if len(keys or "1") == 1 else value
        if isinstance(like, dict):
            unused = set(self.columns or ()) - set(like)
            return {
                key: self.rows_in_order(item) for key, item in value.items() if key not in unused
            }
        self._require_columns(f"`{name}`", value)
        return np.stack(
            np.broadcast_arrays(*(self.rows_in_order(value[key]) for key in keys)), axis=-1
        )

    def _require_columns(self, name: str, given: Collection[Hashable]) -> None:
        if missing := [column for column in self.columns or () if column not in given]:
            raise ValueError(
                f"{name} is matched to the columns of `x` by label, and lacks {missing}. Rename "
                f"them, or pass an array to match by position. Received labels: {list(given)}"
            )


def _is_labelled(index: Collection[Hashable]) -> bool:
    return list(index) != list(range(len(index)))
