"""The one loop that takes a query's batches through compiled programs."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

from kgrad._backend import Tensor, devices, native
from kgrad._backend.interface import Program
from kgrad._backend.keras_scopes import Scope
from kgrad._backend.shared_setting import replaced
from kgrad._core.passes import running
from kgrad._core.plain_layers import first_order
from kgrad._core.state import start_program
from kgrad._core.structures import layout_of
from kgrad._core.types import Structure
from kgrad._data.arrays import narrowed
from kgrad._data.rows import count_rows, resize_rows, slice_rows
from kgrad._engine.arguments import PerRow
from kgrad._engine.batching import padded_sizes, rows_per_batch
from kgrad._engine.programs import Tiers, program_for
from kgrad._engine.progress import Progress
from kgrad._engine.query import Batch, Query

#: Values for each row: given, or made from a batch's inputs and the number of its first row.
Argument: TypeAlias = PerRow | Callable[[Structure, int], Structure]
#: Variables with the values that the earlier batches left in them.
State: TypeAlias = Sequence[tuple[keras.Variable, np.ndarray]]


class Kernel(NamedTuple):
    """What a program computes: `function(query, batch, *arguments)`, on tensors.

    A kernel is the key of its own program. So `function` is defined at the top of a module, where
    it can close over nothing, and the `arguments` are plain values.
    """

    function: Callable[..., Structure]
    arguments: tuple[Hashable, ...] = ()
    #: Whether it is one pass forward and back, with no loop that only compiling makes fast.
    is_one_pass: bool = False

    def __call__(self, *given: Any) -> Structure:
        return self.function(*given, *self.arguments)


class Step(NamedTuple):
    """One batch, ready to go through any kernel."""

    query: Query
    batch: Batch
    #: The number of its first row.
    first_row: int
    #: The number of real rows. After them the batch may be padded.
    rows: int
    state: State = ()
    #: For the first, how many batches its query is known to have.
    batches: int = 1
    #: How many points of each row a method evaluates side by side.
    copies: int = 1
    #: Which of the devices runs it, if they do not share each batch.
    device: int = 0

    @property
    def padded_rows(self) -> int:
        return count_rows(self.batch.x)

    def real_rows(self) -> np.ndarray:
        """A 1 for each real row, and a 0 for each row of padding."""
        return (np.arange(self.padded_rows) < self.rows).astype(self.query.dtype)

    def run(self, kernel: Kernel, *shared: np.ndarray | None) -> Structure:
        return self.start(kernel, *shared)()

    def start(self, kernel: Kernel, *shared: np.ndarray | None) -> Callable[[], Structure]:
        """For a kernel that gives a value for each row. Its result comes without the padding."""
        fetch = self.start_whole(kernel, *shared)
        return fetch if self.padded_rows == self.rows else lambda: slice_rows(fetch(), 0, self.rows)

    def start_whole(self, kernel: Kernel, *shared: np.ndarray | None) -> Callable[[], Structure]:
        """Start the kernel, with `shared` in its batch. Return what fetches its whole result."""
        query = self.query

        def compute(tensors: Structure) -> Structure:
            *parts, values = tensors
            if native.compiles and not query.is_current():
                query.analysis.cache.expire()  # This program is not what its key says.
            state = zip((variable for variable, _ in self.state), values)
            with Scope(state), first_order(kernel.is_one_pass):
                return kernel(query, Batch(*parts))

        variables = query.shapes.variables
        by_row = devices.spread(list(self.batch[:-1]), variables)
        arrays = [*by_row, list(shared), [value for _, value in self.state]]
        with replaced(running, "draws_nothing", query.is_stock), devices.placing(self.device):
            fetch = start_program(self._program(kernel), compute, variables, arrays)
        query.analysis.cache.note_run()
        return fetch

    def _program(self, kernel: Kernel) -> Program:
        if tiers := self._tiers(kernel):
            return tiers.next_for(self._shape, self.batches)
        query, jit_compile = self.query, self.query.batching.jit_compile
        make = functools.partial(program_for, query.model, jit_compile)
        return query.cache.programs.get((query.key, kernel, jit_compile), make)

    def _tiers(self, kernel: Kernel) -> Tiers | None:
        query, batching = self.query, self.query.batching
        may_wait = batching.jit_compile == "auto" and not batching.compiles_at_once
        # Only a trace shows that the user's own code does not leave the framework.
        if not (may_wait and kernel.is_one_pass and query.is_stock):
            return None
        return query.cache.programs.get((query.key, kernel), lambda: Tiers(query.model))

    @property
    def _shape(self) -> Hashable:
        return self.padded_rows, layout_of(self.batch.x), self.device


def steps_of(
    query: Query,
    kernel: Kernel | None,
    capacity: int,
    argument: Argument | None = None,
    *,
    width: int = 1,
    edit: Callable[[Batch], Batch] | None = None,
) -> Iterator[Step]:
    """Go through the data at most `capacity` rows at a time, each of which costs `width` passes.

    The batches get sizes that `kernel` is compiled for already; without one they are not padded.
    `edit` changes each batch first.
    """
    size, known_rows, start = rows_per_batch(query, capacity), query.source.rows, 0
    count = known_rows and size and -(-known_rows // size)
    progress = Progress(query.batching.verbose, count)
    with native.reading(query.analysis.carried):
        state: State = [(variable, variable.numpy()) for variable in query.analysis.carried]
    for batch in _batches(query, size, argument):
        batch, done = batch if edit is None else edit(batch), 0
        key = query.key, kernel, query.batching.jit_compile, layout_of(batch.x)
        compiled, rows = query.cache.programs.get(key, set[int]), count_rows(batch.x)
        is_whole = kernel is None and query.is_free
        sizes = (
            [rows] if is_whole else padded_sizes(query, compiled, batch.x, start, capacity, width)
        )
        for padded in sizes:
            part = (
                batch if padded == rows else Batch(*(resize_rows(e, padded, done) for e in batch))
            )
            batches = count if count and not start + done else 1
            step = Step(query, part, start + done, min(padded, rows - done), state, batches)
            yield step
            done += step.rows
            if state:
                state = list(zip(query.analysis.carried, step.start_whole(Kernel(_state_after))()))
        start += rows
        progress.advance()
    progress.finish()


def _state_after(query: Query, batch: Batch) -> list[Tensor]:
    """The state in which this batch leaves the model, as in `predict`."""
    query.function.run(batch.x)
    return [variable.value for variable in query.analysis.carried]


def _batches(query: Query, size: int | None, argument: Argument | None) -> Iterator[Batch]:
    start, indices = 0, query.indices
    for x, values in query.source.batches(size):
        if query.source.is_stream:  # A generator may reuse its buffer while a device reads it.
            x, values = copy.deepcopy((x, values))
        count, x = count_rows(x), query.analysis.cast(x)
        if values is not None:
            values = narrowed(values, query.dtype)
        elif isinstance(argument, PerRow):
            shapes = query.shapes_of(x)
            specs = [shapes.output] if argument.like_output else shapes.point_specs
            values = argument.take(start, count, query.dtype, [spec.shape for spec in specs])
        elif argument is not None:
            values = argument(x, start)
        yield Batch(x, indices and indices.take(start, count, "int32", [()])[0], values)
        start += count
    for given in (indices, argument):
        if isinstance(given, PerRow):
            given.require_used_up(start)
