"""The meaning of `columns`: entries of a flattened example."""

import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from kgrad._core.structures import floats_of
from kgrad._core.tensors import example_size
from kgrad._core.types import Structure

#: Positions, or names.
ColumnList: TypeAlias = Sequence[int | str] | None
Columns: TypeAlias = ColumnList | Mapping[str, ColumnList]


def resolve_columns(columns: Sequence[int] | None, size: int) -> list[int]:
    """`columns` as positions from 0 among the `size` float entries of an example."""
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


def as_along(
    along: int | str | Sequence[int | str], names: Sequence[str] | None
) -> tuple[int, ...]:
    """The columns of a partial derivative as positions, in their order and with their repeats."""
    given: list[Any] = list(along) if isinstance(along, list | tuple | np.ndarray) else [along]
    listed = numbered(given, names)
    if not all(isinstance(c, numbers.Integral) and not isinstance(c, bool) for c in listed):
        raise TypeError(
            "A partial derivative is given by one column for each order, as positions or names, "
            f"such as (0, 1, 1). Received: {along!r}"
        )
    return tuple(map(int, listed))


def resolve_along(along: Sequence[int], x: Structure) -> tuple[int, ...]:
    size = example_size(floats_of(x))
    if size and not all(-size <= column < size for column in along):
        raise ValueError(
            f"The columns of a partial derivative must be positions from 0 to {size - 1} in a "
            f"flattened example. Received: {tuple(along)}"
        )
    return tuple(column % (size or 1) for column in along)


def columns_by_derivative(columns: Columns, names: Collection[str]) -> dict[str, Any]:
    """`columns` as `Derivatives` and `export` take it: a dict, or a list for the Laplacian."""
    if isinstance(columns, Mapping):
        allowed = [name for name in ("laplacian", "divergence") if name in names]
        if not set(columns) <= set(allowed):
            raise ValueError(
                "The keys of `columns` must be among the derivatives that were asked for and take "
                f"columns, here {allowed}. Received: columns={columns!r}"
            )
        return dict(columns)
    if columns is not None and "divergence" in names:
        raise ValueError(
            "Beside a divergence, `columns` must be a dict that says what each list is for: "
            f"`{{'divergence': {list(columns)}}}` pairs the first outputs with those inputs, and "
            f"`{{'laplacian': {list(columns)}}}` sums over them. Received: columns={columns!r}"
        )
    return {"laplacian": columns}


def numbered(columns: Columns, names: Sequence[str] | None) -> Any:
    """`columns` with each name turned into its position among the `names`."""
    if isinstance(columns, Mapping):
        return {key: numbered(each, names) for key, each in columns.items()}
    listed = [columns] if isinstance(columns, str) else columns
    if not isinstance(listed, Iterable) or not any(isinstance(column, str) for column in listed):
        return columns
    known = [] if names is None else list(map(str, names))
    if unknown := [each for each in listed if isinstance(each, str) and known.count(each) != 1]:
        remedy = f"The names are {known[:30]}" if known else "Pass `feature_names`, or positions"
        raise ValueError(
            f"There is no single column named {unknown[0]!r}. {remedy}. Received: {columns!r}"
        )
    return [known.index(each) if isinstance(each, str) else each for each in listed]


def require_feature_names(
    names: Sequence[str] | None, count: int | None = None
) -> list[str] | None:
    if names is not None and (isinstance(names, str) or count not in (None, len(names))):
        raise ValueError(
            f"`feature_names` must list a name for each of the {count or ''} features that have a "
            f"derivative. Received: feature_names={names!r:.200}"
        )
    return None if names is None else list(map(str, names))
