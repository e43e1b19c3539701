"""A model and its data, checked against each other and ready to go through a kernel."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.cache import Entry, ModelCache, cache_of, function_key
from kgrad._backend import Tensor, native
from kgrad._backend.interface import Program
from kgrad._backend.keras_internals import float64_is_honoured
from kgrad._core.structures import layout_of, replace_leaves
from kgrad._core.types import Data, Structure
from kgrad._data.arrays import narrowed, warn_if_rounded
from kgrad._data.preprocessing import setting_for
from kgrad._engine import memory
from kgrad._engine.arguments import PerRow
from kgrad._engine.batching import Batching
from kgrad._engine.compiler import use_xla
from kgrad._engine.loop import Batch, Kernel, Step, steps_through
from kgrad._engine.progress import Progress
from kgrad._engine.results import Collector
from kgrad._engine.shapes import Survey, intake_of, take_survey
from kgrad._engine.sizes import Sizes
from kgrad._engine.source import Source, count_rows, resize_rows
from kgrad._function.model_function import ForwardPass, ModelFunction
from kgrad._function.selection import Selection
from kgrad._function.targets import Target
from kgrad._operators.function_at_point import FunctionAtPoint
from kgrad._structure.inputs import declares_float64, float_dtype
from kgrad._structure.layer_tree import require_built, require_honest_precision, require_layer

# That of `predict`, which says what a model computes if the batch matters to it.
_PREDICT_BATCH_SIZE = 32
# A row's products with this many weights take about as long as one of its activations.
_WEIGHTS_PER_ACTIVATION = 8


#: Values for each row: given, or made from a batch's inputs and the number of its first row.
Argument: TypeAlias = PerRow | Callable[[Structure, int], Structure]


class Query:
    """A model, its data and the shared keywords, checked against each other."""

    def __init__(
        self,
        model: keras.Layer,
        x: Data,
        selection: Selection,
        batching: Batching,
        *,
        targets: tuple[Data, Data] | None = None,
        of_weights: bool = False,
        complete: Callable[["Query", Selection], Selection] | None = None,
    ) -> None:
        """`targets` is `(y, sample_weight)`, for a query of the loss.

        `complete` fills in the defaults of the selection, once the model has been tried. A query
        `of_weights` needs no derivative in the input.
        """
        self._given, self.model, self.batching = model, require_layer(model), batching
        self._cache, self._of_weights = cache_of(self.model), of_weights
        self.dtype = self._cache.get("dtype", lambda: _checked_dtype(self.model))
        self.source = Source(
            self.model, x, batching.steps, setting_for(model, selection.preprocess), targets
        )
        if self.source.model is not self.model:
            self.model, self._cache = self.source.model, cache_of(self.source.model)
        first = self.source.first
        self._layout, self._spans_outputs = layout_of(first), targets is not None
        self.intake = intake_of(self.model, first, batching.batch_size, self._cache)
        self.select(selection if complete is None else complete(self, selection))
        self._indices, target = None, selection.target
        if target.indices is not None:
            indices = np.atleast_1d(target.indices)
            if target.labels is not None:
                indices = self.source.labels.rows_in_order(target.labels).to_numpy().reshape(-1)
            self._indices = PerRow("target", [indices], [not target.indices.ndim])
            if self.source.rows is not None:
                self._indices.require_used_up(self.source.rows)
        if self._cache.get(
            "narrows", lambda: declares_float64(self.model) and not float64_is_honoured()
        ):
            warn_if_rounded(first)

    def function_for(self, selection: Selection) -> ModelFunction:
        function = ModelFunction(self.model, selection, spans_outputs=self._spans_outputs)
        return function.knowing(self.intake.behaviour, self._given)

    def select(self, selection: Selection) -> None:
        """Settle what is differentiated. Raises if it does not fit the model."""
        self.function, target = self.function_for(selection), selection.target
        heads = (
            tuple(each.head for each in self.intake.behaviour.outputs),
            self.function.logit_positions,
        )
        code = target.function and self.key_of(target.function)
        self.key = (
            dataclasses.replace(selection, target=Target(target.kind)),
            code,
            heads,
            self.intake.fixed_rows,
            self._spans_outputs,
            self._of_weights,
        )
        self.survey = self._survey(self.source.first, self._layout)
        #: How the rows of the chosen output are related.
        self.rows = self.function.chosen_behaviour
        target.check_range((None, *self.survey.output.shape))

    def key_of(self, function: object) -> Hashable:
        """Identifies what a user's function computes. If that cannot be seen, nothing is kept."""
        key = function_key(function, self.model)
        if key is None:
            self._cache = ModelCache(self.model)
        return key

    def remember(
        self, key: Hashable, make: Callable[[], Entry], keep: Callable[[Entry], bool] | None = None
    ) -> Entry:
        """Something about this model and data of this layout, worked out once."""
        return self._cache.get((key, self._layout), make, keep)

    @property
    def is_free(self) -> bool:
        """Whether rows may be batched in any way, and so be copied or padded."""
        return self.rows.depends_on == "nothing" and not self.intake.fixed_rows

    def survey_of(self, x: Structure) -> Survey:
        """For a batch, whose rows may be of another length than the first one's."""
        return self._survey(x, layout_of(x))

    def per_row(self, name: str, value: Structure, *, like_output: bool = False) -> PerRow:
        """Check an argument that is shaped like the differentiated point, or like the output."""
        labels, wrt, rows = self.source.labels, self.function.wrt, self.source.rows
        if like_output:
            given = PerRow.of(
                name, labels.rows_in_order(value), self.survey.output, "the output", rows
            )
            return dataclasses.replace(given, like_output=True)
        value = (
            labels.rows_in_order(value)
            if isinstance(wrt, str)
            else labels.align(name, value, self.survey.point)
        )
        return PerRow.of(name, value, self.survey.point, repr(wrt) if wrt else "`x`", rows)

    def like_point(self, values: Sequence[Any]) -> Structure:
        """One value for each leaf that has a derivative, in the structure of the point."""
        specs = tree.flatten(self.survey.point)
        positions = [position for position, spec in enumerate(specs) if spec is not None]
        return replace_leaves(self.survey.point, positions, values)

    def capacity(self, width: int = 1) -> int:
        """Rows per batch when each costs `width` passes."""
        return self.batching.batch_size or memory.rows_within_budget(
            self.survey.activations * width, self.survey.weights
        )

    def collect(self, what: str, results: Iterator[Any], numbers_per_row: int) -> Structure:
        memory.require_room(what, self.source.expected_rows, numbers_per_row)
        collector = Collector(self.source.rows)
        for result in results:
            collector.add(result)
            self.source.check_growth(collector.nbytes)
        return collector.result(what)

    def open(self, x: Structure) -> tuple[Structure, Callable[[Structure], ForwardPass]]:
        """In a kernel, `ModelFunction.open` for derivatives: the point may be a zero change."""
        specs = self.survey_of(x).point
        sites = self.function.sites(x)
        if not sites or not all(site.place for site in sites) or None in tree.flatten(specs):
            return self.function.open(x)
        rows = count_rows(x)
        zeros = tree.map_structure(lambda spec: ops.zeros((rows, *spec.shape), spec.dtype), specs)
        return zeros, functools.partial(self.function.shifted, x)

    def at(self, batch: Batch, *, sums: bool = False) -> FunctionAtPoint:
        """In a kernel, the target as a function of the batch's point."""
        return FunctionAtPoint.of_model(
            self.function, batch.x, indices=batch.indices, sums=sums, opened=self.open(batch.x)
        )

    def program(self, key: Hashable) -> Program:
        """The one for the kernel whose code `key` identifies."""
        choice = self.batching.jit_compile
        jit = self._cache.get(("jit", choice), lambda: use_xla(self.model, choice))
        return self.remember((self.key, key, jit), lambda: native.program(jit))

    def trial_step(self, kernel: Kernel) -> Step:
        """The first few rows, for a kernel that runs once."""
        rows, source = self.intake.fixed_rows or 3, self.source
        x, targets = tree.map_structure(
            lambda leaf: resize_rows(leaf, rows), (source.first, source.first_targets)
        )
        targets = tree.map_structure(lambda leaf: narrowed(leaf, self.dtype), targets)
        indices = self._indices and resize_rows(self._indices.arrays[0].astype("int32"), rows)
        batch = Batch(self.intake.cast(x), indices, targets)
        return Step.whole(native.brief_program(), kernel, self.survey.variables, batch)

    def steps(
        self,
        key: Hashable,
        kernel: Kernel,
        rows: int,
        argument: Argument | None = None,
        *,
        width: int = 1,
        edit: Callable[[Batch], Batch] | None = None,
    ) -> Iterator[Step]:
        """Go through the data at most `rows` at a time, each of which costs `width` passes.

        `key` identifies the kernel's code. `edit` changes each batch before it is run.
        """
        program = self.program(key)
        compiled = self.remember(
            (self.key, key, "sizes", self.batching.jit_compile),
            lambda: collections.defaultdict[Hashable, Sizes](Sizes),
        )
        size, known_rows = self._batch_size(rows), self.source.rows

        def sizes(batch: Batch, count: int, start: int) -> Iterable[int]:
            activations = self.survey_of(batch.x).activations
            if not self.is_free:
                return [self._bound_size(count)]
            # Longer rows than the first need a smaller batch.
            limit = (
                rows
                if self.batching.batch_size
                else max(1, rows // -(-activations // self.survey.activations))
            )
            if not native.compiles:
                return [min(limit, count - done) for done in range(0, count, limit)]
            cost = (activations + self.survey.weights // _WEIGHTS_PER_ACTIVATION) * width
            return compiled[layout_of(batch.x)].split(count, limit, start, cost)

        state: list[tuple[keras.Variable, np.ndarray]] = [
            (v, v.numpy()) for v in self.intake.behaviour.carried
        ]
        progress = Progress(self.batching.verbose, known_rows and size and -(-known_rows // size))
        batches = self._batches(size, argument, edit)
        for step in steps_through(
            program, kernel, self.survey.variables, batches, sizes=sizes, progress=progress
        ):
            step = dataclasses.replace(step, state=state) if state else step
            with self._cache.settling():
                yield step
                state = state and self._advance(step)

    def _survey(self, x: Structure, layout: Hashable) -> Survey:
        return self._cache.get(
            (self.key, layout),
            lambda: take_survey(self.function, x, self.intake, of_weights=self._of_weights),
        )

    def _batch_size(self, rows: int) -> int | None:
        """`None` for a stream's own batches."""
        if self.is_free or self.intake.fixed_rows:
            size = self.intake.fixed_rows or rows
        elif self.source.is_stream:
            size = None
        else:
            size = self.batching.batch_size or (
                _PREDICT_BATCH_SIZE if self.rows.coupled else min(rows, _PREDICT_BATCH_SIZE)
            )
        if self.rows.coupled and self.batching.batch_size is None:
            problem = f"In model '{self.model.name}' the rows of a batch affect each other"
            if not self.intake.fixed_rows and (self.source.rows or 0) > _PREDICT_BATCH_SIZE:
                raise ValueError(
                    f"{problem}, so the result depends on how they are batched. Say how with "
                    f"`batch_size`, {self.source.rows} for all at once, or use `kgrad.ops`."
                )
            warnings.warn(
                f"{problem}, so each batch is differentiated as a whole: a row's gradient includes "
                "its effect on the others. Pass `batch_size` to confirm that.",
                stacklevel=2,
            )
        return size

    def _bound_size(self, count: int) -> int:
        size = self.intake.fixed_rows or count
        if count < size and self.rows.coupled:
            raise ValueError(
                f"Model '{self.model.name}' takes {size} rows at a time, and they affect each "
                f"other, so a batch of {count} cannot be filled up. Pass whole batches, or use "
                "`kgrad.ops`."
            )
        return size

    def _advance(self, step: Step) -> list[tuple[keras.Variable, np.ndarray]]:
        """The state in which the model is left by this batch, as in `predict`."""
        variables = self.intake.behaviour.carried

        def kernel(batch: Batch) -> list[Tensor]:
            self.function.run(batch.x)
            return [variable.value for variable in variables]

        program = self.remember("advance", lambda: native.program(use_xla(self.model, "auto")))
        moving = dataclasses.replace(
            step, program=program, kernel=kernel, batch=Batch(step.batch.x), rows=step.padded_rows
        )
        return list(zip(variables, moving.run()))

    def _batches(
        self, size: int | None, argument: Argument | None, edit: Callable[[Batch], Batch] | None
    ) -> Iterator[Batch]:
        start = 0
        for x, values in self.source.batches(size):
            count, x = count_rows(x), self.intake.cast(x)
            if values is not None:
                values = tree.map_structure(lambda leaf: narrowed(leaf, self.dtype), values)
            elif isinstance(argument, PerRow):
                survey = self.survey_of(x)
                specs = [survey.output] if argument.like_output else survey.point_specs
                values = argument.take(start, count, self.dtype, [spec.shape for spec in specs])
            elif argument is not None:
                values = argument(x, start)
            batch = Batch(
                x, self._indices and self._indices.take(start, count, "int32", [()])[0], values
            )
            yield batch if edit is None else edit(batch)
            start += count
        for given in (self._indices, argument):
            if isinstance(given, PerRow):
                given.require_used_up(start)


def _checked_dtype(model: keras.Layer) -> str:
    require_honest_precision(model)
    require_built(model)
    return float_dtype(model)
