"""A question and its data, checked against the model and ready to go through a kernel."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops, tree

from kgrad._analysis.analysis import Analysis
from kgrad._analysis.cache import Cache
from kgrad._analysis.verdicts import Rows, Verdict
from kgrad._backend import Tensor
from kgrad._core.structures import replace_leaves
from kgrad._core.types import Structure
from kgrad._data.preprocessing import targets_for
from kgrad._data.rows import count_rows
from kgrad._engine import memory
from kgrad._engine.arguments import PerRow
from kgrad._engine.question import Batching, Question
from kgrad._engine.shapes import Shapes, shapes_of
from kgrad._engine.source import Source
from kgrad._function.loss import DataLoss
from kgrad._function.model_function import ForwardPass, ModelFunction
from kgrad._operators.function_at_point import FunctionAtPoint


class Batch(NamedTuple):
    """The data of one batch. It holds arrays on the host, and the same as tensors in a kernel."""

    x: Structure
    #: The target's index for each row, if it is an index.
    indices: Tensor | None = None
    #: Whatever else has a value for each row, such as an upstream or the targets of a loss.
    argument: Structure = None
    #: Values that have no rows, and may change between runs of one batch.
    shared: Structure = None


class Query(NamedTuple):
    question: Question
    source: Source
    function: ModelFunction
    shapes: Shapes
    #: What a row of the result depends on.
    rows: Verdict[Rows]
    #: The size that every batch must have for the loss or the target to be right, if any.
    exact_rows: int | None
    #: The target's index for each row, if it is an index.
    indices: PerRow | None
    #: The dtype of the results.
    dtype: str
    #: Identifies what the loss computes. `None` if that cannot be seen.
    loss_key: Hashable
    #: Identifies the question and the layout of the data, in `cache`.
    key: Hashable
    cache: Cache
    room: memory.Room

    @property
    def analysis(self) -> Analysis:
        return self.function.analysis

    @property
    def model(self) -> keras.Layer:
        return self.analysis.model

    @property
    def batching(self) -> Batching:
        return self.question.batching

    @property
    def is_free(self) -> bool:
        """Whether rows may be batched in any way, and so be copied or padded."""
        is_bound = self.analysis.fixed_rows or self.exact_rows
        return self.rows.value is Rows.INDEPENDENT and not is_bound

    @property
    def is_stock(self) -> bool:
        """Whether none of the user's own code takes part: in the model, the target or the loss."""
        loss, has_function = self.question.loss, self.function.target.function is not None
        return self.analysis.is_read and not has_function and (loss is None or loss.is_stock)

    def is_current(self) -> bool:
        """Whether the model, the target and the loss are still what `key` stands for."""
        loss, function = self.question.loss, self.function
        return (
            self.analysis.cache.is_current(model_ran=True)
            and function.target.key(self.model) == function.target_key
            and (loss is None or loss.key(self.model) == self.loss_key)
        )

    def shapes_of(self, x: Structure) -> Shapes:
        """The shapes for the batch `x`, whose rows may be longer than those of the first."""
        return shapes_of(self.function, x, self.question.of_weights)

    def capacity(self, width: int = 1) -> int:
        """Rows per batch when each costs `width` passes."""
        return self.batching.batch_size or memory.rows_within_budget(
            self.shapes.activations * width, self.shapes.weights
        )

    def per_row(self, name: str, value: Structure, *, like_output: bool = False) -> PerRow:
        """Check an argument that is shaped like the differentiated point, or like the output."""
        labels, wrt, rows = self.source.labels, self.function.wrt, self.source.rows
        if like_output:
            value = labels.rows_in_order(value)
            given = PerRow.of(name, value, self.shapes.output, "the output", rows)
            return dataclasses.replace(given, like_output=True)
        if isinstance(wrt, str):
            value = labels.rows_in_order(value)
        else:
            value = labels.align(name, value, self.shapes.point)
        return PerRow.of(name, value, self.shapes.point, repr(wrt) if wrt else "`x`", rows)

    def like_point(self, values: Sequence[Any]) -> Structure:
        """One value for each leaf that has a derivative, in the structure of the point."""
        specs = tree.flatten(self.shapes.point)
        positions = [position for position, spec in enumerate(specs) if spec is not None]
        return replace_leaves(self.shapes.point, positions, values)

    def open(self, x: Structure) -> tuple[Structure, Callable[[Structure], ForwardPass]]:
        """In a kernel, the point at which to differentiate and the model as a function of it.

        At inner layers the point is a change of zero, so that the layers before them run once.
        """
        sites = self.function.sites(x)
        if not sites or any(site.layer is None for site in sites):
            return self.function.open(x)
        specs, rows = self.shapes_of(x).point, count_rows(x)
        if None in tree.flatten(specs):
            return self.function.open(x)
        zeros = tree.map_structure(lambda spec: ops.zeros((rows, *spec.shape), spec.dtype), specs)
        return zeros, self.function.guarded(functools.partial(self.function.shifted, x))

    def at(self, batch: Batch, *, sums: bool = False) -> FunctionAtPoint:
        """In a kernel, the target as a function of the batch's point."""
        return FunctionAtPoint.of_model(
            self.function, batch.x, indices=batch.indices, sums=sums, opened=self.open(batch.x)
        )

    def loss(self, batch: Batch) -> DataLoss:
        """In a kernel, the question's loss with the batch's targets."""
        assert self.question.loss is not None
        return self.question.loss.on(batch.x, *targets_for(self.model, batch.x, *batch.argument))
