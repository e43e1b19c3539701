"""The batching engine behind every function that takes a model and data."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import tree

from kgrad._analysis import memory
from kgrad._analysis.cache import cache_of, function_key
from kgrad._analysis.data import Source, count_rows, resize_rows
from kgrad._analysis.rows import Collector, PerRow, Progress
from kgrad._analysis.survey import running_order, take_survey
from kgrad._backend import NAME, Tensor, native
from kgrad._models import inputs
from kgrad._models.arguments import optional_count
from kgrad._models.function import ModelFunction
from kgrad._models.layer_tree import all_layers, require_built
from kgrad._models.tensors import replace_leaves
from kgrad.ops._structured import suits_xla

# A compiled batch size is reused for work that is up to this many times larger or smaller.
_REUSE_RATIO = 16


@dataclasses.dataclass
class Batch:
    """What a kernel gets: tensors, all with the same rows except those in `shared`."""

    x: Any
    #: The target's index for each row, if it is an index.
    indices: Tensor | None
    #: The leaves of the per-row argument, if there is one.
    argument: list[Tensor]
    shared: list[Tensor]


@dataclasses.dataclass
class Step:
    """One batch on the host. `run(*shared)` gives the kernel's result for its rows."""

    run: Callable[..., Any]
    start: int
    rows: int
    #: The number of rows that the kernel sees, padding included.
    padded_rows: int


class Query:
    """A model, its data and the shared keywords, checked against each other."""

    def __init__(
        self,
        model: keras.Layer,
        x: Any,
        *,
        target: Any,
        output: Any,
        wrt: Any,
        logits: bool,
        batch_size: int | None,
        verbose: Any,
        jit_compile: Any,
        steps: int | None = None,
        default_wrt: Callable[[keras.Layer, list[str]], str] | None = None,
    ) -> None:
        """`default_wrt` picks a missing `wrt` from the paths of the layers, in running order."""
        self.function = ModelFunction(
            model, target=target, output=output, wrt=wrt, logits=logits, allow_per_row=True
        )
        self.model, self.target = self.function.model, self.function.target
        require_built(self.model)
        if jit_compile not in ("auto", True, False):
            raise ValueError(
                "`jit_compile` must be 'auto', True or False. "
                f"Received: jit_compile={jit_compile!r}"
            )
        self._jit, self._verbose = jit_compile, verbose
        self.batch_size = optional_count("batch_size", batch_size)
        self.source = Source(self.model, x, steps)
        first = self.source.first
        self._cache = cache_of(self.model)
        layout = tuple(
            (path, None if leaf is None else (leaf.shape[1:], leaf.dtype.kind))
            for path, leaf in tree.flatten_with_path(first)
        )
        if wrt is None and default_wrt is not None:
            order = self._cache.get((layout, "order"), lambda: running_order(self.model, first))
            wrt = self.function.wrt = default_wrt(self.model, order)
        self._key = (type(first).__name__, layout, self._target_key(), output, wrt, logits)
        self.survey = self._cache.get(self._key, lambda: take_survey(self.function, first))
        self.fixed_rows = self.survey.fixed_rows
        self.target.sums_to_one = self.survey.sums_to_one
        self.target.check_range((None, *self.survey.output.shape))
        self._indices = None
        if self.target.is_index:
            per_row = np.ndim(self.target.value) == 1
            self._indices = PerRow("target", [np.atleast_1d(self.target.value)], [not per_row])
            if self.source.rows is not None:
                self._indices.require_used_up(self.source.rows)

    @classmethod
    def of_call(cls, arguments: dict[str, Any], **overrides: Any) -> "Query":
        """From a public function's `locals()`, so that none has to pass the keywords on by hand."""
        shared = inspect.signature(cls).parameters
        return cls(**{name: arguments[name] for name in shared if name in arguments} | overrides)

    def per_row(self, name: str, value: Any, like: Any = None, what: str = "") -> PerRow:
        """Check an argument that is shaped like the differentiated point, or like `like`."""
        if like is None:
            like, what = self.survey.point, f"'{self.function.wrt}'" if self.function.wrt else "`x`"
        return PerRow.of(name, value, like, what, self.source.rows)

    def like_point(self, values: Sequence[Any]) -> Any:
        """One value for each leaf that has a derivative, in the structure of the point."""
        specs = tree.flatten(self.survey.point)
        positions = [position for position, spec in enumerate(specs) if spec is not None]
        return replace_leaves(self.survey.point, positions, values)

    def capacity(self, width: int = 1) -> int:
        """Rows per batch when each costs `width` passes."""
        return self.batch_size or memory.rows_within_budget(self.survey.activations * width)

    def collect(self, what: str, results: Iterator[Any], numbers_per_row: int) -> Any:
        memory.require_room(what, self.source.expected_rows, numbers_per_row)
        collector = Collector(self.source.rows)
        for result in results:
            collector.add(result)
            self.source.check_growth(collector.nbytes)
        return collector.result(what)

    def steps(
        self,
        key: Hashable,
        kernel: Callable[[Batch], Any],
        rows: int,
        argument: PerRow | None = None,
    ) -> Iterator[Step]:
        """Go through the data at most `rows` at a time. `key` identifies the kernel's code."""
        jit = self._use_xla()
        program, sizes = self._cache.get(
            (self._key, key, jit), lambda: (native.program(jit), set())
        )
        size = self._choose_size(rows, sizes)
        known_rows = self.source.rows
        progress = Progress(self._verbose, None if known_rows is None else -(-known_rows // size))
        variables, dtype, start = self.model.variables, inputs.float_dtype(self.model), 0
        for leaves in self.source.batches(size):
            count = count_rows(leaves)
            padded = size if native.compiles or self.fixed_rows else count
            parts = [
                self.survey.cast(leaves),
                self._indices.take(start, count, "int32") if self._indices else [None],
                argument.take(start, count, dtype) if argument else [],
            ]
            parts = tree.map_structure(lambda array, rows=padded: resize_rows(array, rows), parts)
            yield Step(self._bind(program, kernel, variables, parts, count), start, count, padded)
            start += count
            if size not in sizes:
                sizes.add(size)
                self._cache.settle(self.model)
            progress.advance()
        progress.finish()
        for given in filter(None, (self._indices, argument)):
            given.require_used_up(start)

    def _bind(self, program: Any, kernel: Any, variables: Any, parts: Any, rows: int) -> Any:
        def run(*shared: np.ndarray) -> Any:
            layout = [*parts, list(shared)]
            leaves = tree.flatten(layout)
            given = [position for position, leaf in enumerate(leaves) if leaf is not None]

            def traced(tensors: list[Tensor]) -> Any:
                x, (indices,), argument, common = replace_leaves(layout, given, tensors)
                x = tree.pack_sequence_as(self.source.first, x)
                return kernel(Batch(x, indices, argument, common))

            result = program(traced, variables, [leaves[position] for position in given])
            return tree.map_structure(
                lambda leaf: None if leaf is None else native.to_numpy(leaf)[:rows], result
            )

        return run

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
        if wanted == limit and self.batch_size:
            return limit
        return min(usable, key=lambda size: abs(np.log(size / wanted)), default=wanted)

    def _use_xla(self) -> bool:
        if self._jit != "auto":
            return bool(self._jit)
        if NAME == "tensorflow":
            return suits_xla(self.model)
        return all(layer.supports_jit for layer in all_layers(self.model))

    def _target_key(self) -> Hashable:
        if self.target.is_index:
            return "index"
        return function_key(self.target.value) if callable(self.target.value) else self.target.value
