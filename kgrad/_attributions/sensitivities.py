"""A table of how much a model's output depends on each feature."""

import collections
from collections.abc import Sequence

import keras
import numpy as np
from keras import tree

from kgrad._attributions.explaining import prepare_explanation
from kgrad._backend import Tensor
from kgrad._core.structures import describe
from kgrad._core.tensors import as_matrix
from kgrad._core.types import Data, TargetLike, Wrt
from kgrad._display import plots
from kgrad._display.plots import Axes
from kgrad._display.tables import html_table, printable, text_table
from kgrad._engine import features
from kgrad._engine.features import warn_of_id_columns
from kgrad._engine.loop import Kernel, steps_of
from kgrad._engine.query import Batch, Query
from kgrad._engine.question import Batching, Question
from kgrad._engine.results import count_non_finite_rows, warn_non_finite
from kgrad._engine.scheduling import outcomes
from kgrad._function.selection import Selection
from kgrad._operators.table import derive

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

    def plot(self, *, ax: Axes | None = None, top: int = 20) -> Axes:
        """Draw the `top` features as ranked bars, and return the matplotlib axes."""
        rows = {printable(name): row for name, row in self._rows.items() if row is not None}
        mean, mean_abs, per_std = (np.array([row[key] for row in rows.values()]) for key in _KEYS)
        direction = np.divide(mean, mean_abs, out=np.zeros_like(mean), where=mean_abs > 0)
        labels = ("mean |dy/dx| per standard deviation", "direction: mean / mean |dy/dx|")
        return plots.ranked_bars(list(rows), per_std, direction, labels, top, ax)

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
    x: Data,
    *,
    feature_names: Sequence[str] | None = None,
    target: TargetLike = None,
    output: str | int | None = None,
    wrt: Wrt = None,
    logits: bool = False,
    preprocess: bool | None = None,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Sensitivity:
    """Rank the features by how far the target moves when each moves by its standard deviation.

    For each it gives the mean gradient, the mean magnitude, and that magnitude times the feature's
    standard deviation. The data streams through, so it can have any number of rows.

    Args:
        model, x: A built model, and whatever `model.predict` takes.
        feature_names: A name for each entry of an example that has a derivative. By default they
            come from a DataFrame's columns or a dict's keys.
        target, output, wrt, logits, preprocess: What is differentiated, as in `kgrad.gradient`.
        batch_size, verbose, steps, jit_compile: How the data is read, as in `kgrad.gradient`.

    Returns:
        A table that prints, and has `to_dict()` and `plot(ax=None, top=20)`.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: -3 * x)])
        >>> kgrad.sensitivity(model, [[0.0], [4.0]], feature_names=["dose"]).to_dict()
        {'dose': {'mean': -3.0, 'mean_abs': 3.0, 'per_std': 6.0}}
    """
    selection = Selection.of(target, output, wrt, logits, preprocess, per_row=True)
    batching = Batching.of(batch_size, verbose, steps, jit_compile)
    query = prepare_explanation(Question(model, selection, batching), x)
    specs, groups = tree.flatten(query.shapes.point), features.feature_names(query)
    names = features.entry_names(query, feature_names)
    missing = [group[0] for spec, group in zip(specs, groups) if spec is None]
    if repeated := [name for name, n in collections.Counter(names + missing).items() if n > 1]:
        raise ValueError(
            f"Features need distinct names; pass `feature_names`. Received twice: {repeated}"
        )

    kernel = Kernel(_gradient_and_point, is_one_pass=True)
    sums, origin, rows, bad_rows = np.zeros((4, len(names))), None, 0, 0
    batches = steps_of(query, kernel, query.capacity())
    for step, found in outcomes(batches, lambda each: each.start(kernel)):
        if query.shapes_of(step.batch.x).point_specs != query.shapes.point_specs:
            raise ValueError(
                "`sensitivity` needs the same features in every row, but the batches of `x` differ "
                f"in shape. Pad them alike. Received a batch of {describe(step.batch.x)}"
            )
        gradient, point = (array.astype("float64") for array in found)
        # Measured from the first row, the sum of squares keeps its precision.
        origin = point[0].copy() if origin is None else origin
        point -= origin
        sums += [part.sum(axis=0) for part in (gradient, np.abs(gradient), point, point * point)]
        rows, bad_rows = rows + step.rows, bad_rows + count_non_finite_rows([gradient])
    warn_non_finite("gradient", bad_rows, rows)
    mean, mean_abs, shift, square = sums / rows
    ends = np.cumsum([spec.size for spec in query.shapes.point_specs])
    warn_of_id_columns(query, np.split(mean_abs != 0, ends[:-1]), given=names, any_model=True)
    per_std = mean_abs * np.sqrt(np.maximum(square - shift**2, 0))
    table = {
        name: dict(zip(_KEYS, map(float, numbers)))
        for name, *numbers in zip(names, mean, mean_abs, per_std)
    }
    return Sensitivity({**table, **dict.fromkeys(missing)})


def _gradient_and_point(query: Query, batch: Batch) -> list[Tensor]:
    """The gradient and the point, each as a matrix of the entries that have a derivative."""
    subject, specs = query.at(batch), tree.flatten(query.shapes.point)
    return [
        as_matrix([leaf for leaf, spec in zip(tree.flatten(each), specs) if spec is not None])
        for each in (derive(subject, ["gradient"])["gradient"], subject.x)
    ]
