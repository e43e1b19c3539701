"""A table of how much a model's output depends on each feature."""

import collections
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import tree

from kgrad import _plotting
from kgrad._analysis import features
from kgrad._analysis.query import Batch, Query
from kgrad._analysis.rows import count_non_finite_rows, warn_non_finite
from kgrad._models.tensors import as_matrix
from kgrad._models.text import html_table, printable, text_table
from kgrad.ops._directional import solve_gradient
from kgrad.ops._problem import Problem

_KEYS = ("mean", "mean_abs", "per_std")
_HEADER = ("feature", "mean dy/dx", "mean |dy/dx|", "per std")
_PRINTED_ROWS = 60


class Sensitivity:
    """The table that `kgrad.sensitivity` returns. It prints in a terminal and in a notebook."""

    def __init__(self, rows: dict[str, dict[str, float] | None]) -> None:
        def rank(name: str) -> float:
            row = rows[name]
            return np.inf if row is None else -np.nan_to_num(row["per_std"], nan=np.inf)

        self._rows = {name: rows[name] for name in sorted(rows, key=rank)}

    def to_dict(self) -> dict[str, dict[str, float] | None]:
        """`{feature: {"mean", "mean_abs", "per_std"}}` in rank order; `None` for no derivative."""
        return {name: row and dict(row) for name, row in self._rows.items()}

    def plot(self, *, ax: Any = None, top: int = 20) -> Any:
        """Draw the `top` features as ranked bars, and return the matplotlib axes."""
        rows = {printable(name): row for name, row in self._rows.items() if row is not None}
        mean, mean_abs, per_std = (np.array([row[key] for row in rows.values()]) for key in _KEYS)
        direction = np.divide(mean, mean_abs, out=np.zeros_like(mean), where=mean_abs > 0)
        labels = ("mean |dy/dx| per standard deviation", "direction: mean / mean |dy/dx|")
        return _plotting.ranked_bars(list(rows), per_std, direction, labels, top, ax)

    def __repr__(self) -> str:
        return text_table(_HEADER, self._cells(), "<>>>")

    def _repr_html_(self) -> str:
        return html_table(_HEADER, self._cells(), "<>>>")

    def _cells(self) -> list[tuple[str, ...]]:
        cells: list[tuple[str, ...]] = [
            (name, *(f"{row[key]:.4g}" for key in _KEYS)) for name, row in self._rows.items() if row
        ]
        if len(cells) > _PRINTED_ROWS:
            cells[_PRINTED_ROWS:] = [(f"({len(cells) - _PRINTED_ROWS} more)", "", "", "")]
        return cells + [
            (name, "no derivative", "", "") for name, row in self._rows.items() if not row
        ]


def sensitivity(
    model: keras.Model,
    x: Any,
    *,
    feature_names: Sequence[str] | None = None,
    target: Any = None,
    output: str | int | None = None,
    wrt: str | None = None,
    logits: bool = False,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Sensitivity:
    """Rank the features by how far the target moves when each moves by its standard deviation.

    For each it gives the mean gradient, the mean magnitude, and that magnitude times the feature's
    standard deviation. The data streams through, so it can have any number of rows.

    Args:
        feature_names: A name for each entry of an example that has a derivative. By default they
            come from a DataFrame's columns or a dict's keys.

    The other keywords are those of `kgrad.gradient`.
    """
    query = Query.of_call(locals())
    specs, groups = tree.flatten(query.survey.point), features.feature_names(query)
    names = [name for spec, group in zip(specs, groups) if spec is not None for name in group]
    missing = [group[0] for spec, group in zip(specs, groups) if spec is None]
    if feature_names is not None:
        if isinstance(feature_names, str) or len(feature_names) != len(names):
            raise ValueError(
                f"`feature_names` must list a name for each of the {len(names)} features that have "
                f"a derivative. Received: feature_names={feature_names!r:.200}"
            )
        names = [str(name) for name in feature_names]
    if repeated := [name for name, n in collections.Counter(names + missing).items() if n > 1]:
        raise ValueError(
            f"Features need distinct names; pass `feature_names`. Received twice: {repeated}"
        )

    def kernel(batch: Batch) -> Any:
        problem = Problem.of_model(query.function, batch.x, indices=batch.indices)
        pair = solve_gradient(problem)[1], problem.x
        return [
            as_matrix([leaf for leaf, spec in zip(tree.flatten(each), specs) if spec is not None])
            for each in pair
        ]

    sums, origin, rows, bad_rows = np.zeros((4, len(names))), None, 0, 0
    for step in query.steps("sensitivity", kernel, query.capacity()):
        gradient, point = (array.astype("float64") for array in step.run())
        # Measured from the first row, the sum of squares keeps its precision.
        origin = point[0].copy() if origin is None else origin
        point -= origin
        sums += [part.sum(axis=0) for part in (gradient, np.abs(gradient), point, point * point)]
        rows, bad_rows = rows + step.rows, bad_rows + count_non_finite_rows([gradient])
    warn_non_finite("gradient", bad_rows, rows)
    mean, mean_abs, shift, square = sums / rows
    per_std = mean_abs * np.sqrt(np.maximum(square - shift**2, 0))
    table = {
        name: dict(zip(_KEYS, map(float, numbers)))
        for name, *numbers in zip(names, mean, mean_abs, per_std)
    }
    return Sensitivity({**table, **dict.fromkeys(missing)})
