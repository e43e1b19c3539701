"""A model and its data, checked against each other and ready to go through a kernel."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import tree

from kgrad._backend import native
from kgrad._core.structures import replace_leaves
from kgrad._core.types import Data, Structure
from kgrad._engine import memory
from kgrad._engine.batching import Batching
from kgrad._engine.cache import cache_of, selection_key
from kgrad._engine.compiler import use_xla
from kgrad._engine.data import Source, count_rows
from kgrad._engine.loop import Batch, Kernel, Step, steps_through
from kgrad._engine.progress import Progress
from kgrad._engine.results import Collector
from kgrad._engine.rows import PerRow
from kgrad._engine.survey import running_order, take_survey
from kgrad._models import inputs
from kgrad._models.function import ModelFunction
from kgrad._models.layer_tree import require_built
from kgrad._models.selection import Selection
from kgrad._operators.function_at_point import FunctionAtPoint

# A compiled batch size is reused for work that is up to this many times larger or smaller.
_REUSE_RATIO = 16


class Query:
    """A model, its data and the shared keywords, checked against each other."""

    def __init__(
        self,
        model: keras.Layer,
        x: Data,
        selection: Selection,
        batching: Batching,
        *,
        default_wrt: Callable[[keras.Layer, list[str]], str] | None = None,
    ) -> None:
        """`default_wrt` picks a missing `wrt` from the paths of the layers, in running order."""
        self.model = ModelFunction.of(model, selection).model
        require_built(self.model)
        self.batching = batching
        self.source = Source(self.model, x, batching.steps)
        first = self.source.first
        self._cache = cache_of(self.model)
        layout = tuple(
            (path, None if leaf is None else (leaf.shape[1:], leaf.dtype.kind))
            for path, leaf in tree.flatten_with_path(first)
        )
        if selection.wrt is None and default_wrt is not None:
            order = self._cache.get((layout, "order"), lambda: running_order(self.model, first))
            selection = dataclasses.replace(selection, wrt=default_wrt(self.model, order))
        self._key = (type(first).__name__, layout, selection_key(selection))
        untested = ModelFunction(self.model, selection)
        self.survey = self._cache.get(self._key, lambda: take_survey(untested, first))
        self.function = ModelFunction(self.model, selection, self.survey.head)
        self.fixed_rows = self.survey.fixed_rows
        selection.target.check_range((None, *self.survey.output.shape))
        self._indices = None
        if (indices := selection.target.indices) is not None:
            self._indices = PerRow("target", [np.atleast_1d(indices)], [not indices.ndim])
            if self.source.rows is not None:
                self._indices.require_used_up(self.source.rows)

    def per_row(
        self, name: str, value: Structure, like: Structure = None, what: str = ""
    ) -> PerRow:
        """Check an argument that is shaped like the differentiated point, or like `like`."""
        if like is None:
            like, what = self.survey.point, f"'{self.function.wrt}'" if self.function.wrt else "`x`"
        return PerRow.of(name, value, like, what, self.source.rows)

    def like_point(self, values: Sequence[Any]) -> Structure:
        """One value for each leaf that has a derivative, in the structure of the point."""
        specs = tree.flatten(self.survey.point)
        positions = [position for position, spec in enumerate(specs) if spec is not None]
        return replace_leaves(self.survey.point, positions, values)

    def capacity(self, width: int = 1) -> int:
        """Rows per batch when each costs `width` passes."""
        return self.batching.batch_size or memory.rows_within_budget(
            self.survey.activations * width
        )

    def collect(self, what: str, results: Iterator[Any], numbers_per_row: int) -> Structure:
        memory.require_room(what, self.source.expected_rows, numbers_per_row)
        collector = Collector(self.source.rows)
        for result in results:
            collector.add(result)
            self.source.check_growth(collector.nbytes)
        return collector.result(what)

    def at(self, batch: Batch) -> FunctionAtPoint:
        """In a kernel, the target as a function of the batch's point."""
        return FunctionAtPoint.of_model(self.function, batch.x, indices=batch.indices)

    def steps(
        self, key: Hashable, kernel: Kernel, rows: int, argument: PerRow | None = None
    ) -> Iterator[Step]:
        """Go through the data at most `rows` at a time. `key` identifies the kernel's code."""
        jit = use_xla(self.model, self.batching.jit_compile)
        program, sizes = self._cache.get(
            (self._key, key, jit), lambda: (native.program(jit), set())
        )
        size, known_rows = self._choose_size(rows, sizes), self.source.rows
        yield from steps_through(
            program,
            kernel,
            self.model.variables,
            self._batches(size, argument),
            pad_to=size if native.compiles or self.fixed_rows else None,
            progress=Progress(self.batching.verbose, known_rows and -(-known_rows // size)),
        )
        if size not in sizes:
            sizes.add(size)
            self._cache.settle(self.model)

    def _batches(self, size: int, argument: PerRow | None) -> Iterator[Batch]:
        dtype, start = inputs.float_dtype(self.model), 0
        for leaves in self.source.batches(size):
            count = count_rows(leaves)
            yield Batch(
                tree.pack_sequence_as(self.source.first, self.survey.cast(leaves)),
                self._indices.take(start, count, "int32")[0] if self._indices else None,
                argument.take(start, count, dtype) if argument else None,
            )
            start += count
        for given in filter(None, (self._indices, argument)):
            given.require_used_up(start)

    def _choose_size(self, limit: int, compiled: set[int]) -> int:
        if self.fixed_rows or not native.compiles:
            return self.fixed_rows or limit
        expected = self.source.expected_rows * (_REUSE_RATIO if self.source.open_ended else 1)
        wanted = min(limit, max(16, 2 ** (expected - 1).bit_length()))
        usable = [
            size
            for size in list(compiled)
            if size <= limit and wanted / _REUSE_RATIO <= size <= wanted * _REUSE_RATIO
        ]
        if wanted == limit and self.batching.batch_size:
            return limit
        return min(usable, key=lambda size: abs(np.log(size / wanted)), default=wanted)
