"""The one loop that takes batches through a compiled program."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self, TypeAlias

import keras
import numpy as np
from keras import tree

from kgrad._backend import Tensor, native
from kgrad._backend.interface import Program
from kgrad._backend.keras_internals import Scope
from kgrad._core.structures import replace_leaves
from kgrad._core.types import Structure
from kgrad._engine.progress import Progress
from kgrad._engine.source import resize_rows


class Batch(NamedTuple):
    """Arrays on the host, and the same as tensors in a kernel."""

    x: Structure
    #: The target's index for each row, if it is an index.
    indices: Tensor | None = None
    #: Whatever else has a value for each row, such as an upstream or the targets of a loss.
    argument: Structure = None
    #: What has no rows, and may change between runs of one batch.
    shared: Structure = None


#: What a program computes.
Kernel: TypeAlias = Callable[[Batch], Structure]


@dataclasses.dataclass(frozen=True)
class Step:
    """One batch, ready to run."""

    program: Program
    kernel: Kernel
    variables: Sequence[keras.Variable]
    batch: Batch
    #: The number of its first row.
    start: int
    rows: int
    #: The number of rows that the kernel sees.
    padded_rows: int
    #: Variables that are to read as the earlier batches left them.
    state: Sequence[tuple[keras.Variable, np.ndarray]] = ()

    @classmethod
    def whole(
        cls, program: Program, kernel: Kernel, variables: Sequence[keras.Variable], batch: Batch
    ) -> Self:
        """A batch on its own, with no padding."""
        rows = next(len(leaf) for leaf in tree.flatten(batch.x) if leaf is not None)
        return cls(program, kernel, variables, batch, 0, rows, rows)

    def run(self, *shared: np.ndarray | None) -> Structure:
        """The kernel's result as NumPy arrays, without the rows of the padding."""
        layout = [*self.batch[:-1], list(shared), [value for _, value in self.state]]
        leaves = tree.flatten(layout)
        given = [position for position, leaf in enumerate(leaves) if leaf is not None]

        def of_leaves(tensors: list[Tensor]) -> Structure:
            *parts, values = replace_leaves(layout, given, tensors)
            with Scope(zip((variable for variable, _ in self.state), values)):
                return self.kernel(Batch(*parts))

        result = self.program(of_leaves, self.variables, [leaves[position] for position in given])
        return (
            tree.map_structure(self._to_host, result)
            if tree.is_nested(result)
            else self._to_host(result)
        )

    def _to_host(self, tensor: Tensor | None) -> np.ndarray | None:
        if tensor is None:
            return None
        array = native.to_numpy(tensor)
        return array[: self.rows] if self.padded_rows > self.rows else array


def steps_through(
    program: Program,
    kernel: Kernel,
    variables: Sequence[keras.Variable],
    batches: Iterable[Batch],
    *,
    sizes: Callable[[Batch, int, int], Iterable[int]] | None = None,
    progress: Progress | None = None,
) -> Iterator[Step]:
    """A step for each batch, or for each part of it, padded to `sizes(batch, rows, start)`."""
    start = 0
    for batch in batches:
        rows, done = next(leaf.shape[0] for leaf in tree.flatten(batch.x) if leaf is not None), 0
        for size in [rows] if sizes is None else sizes(batch, rows, start):
            part, count = batch, min(size, rows - done)
            if size != rows:
                part = Batch(*(_resized(each, done, size) for each in batch))
            yield Step(program, kernel, variables, part, start + done, count, size)
            done += count
        start += rows
        if progress is not None:
            progress.advance()
    if progress is not None:
        progress.finish()


def _resized(arrays: Structure, start: int, rows: int) -> Structure:
    if tree.is_nested(arrays):
        return tree.map_structure(lambda leaf: _resized(leaf, start, rows), arrays)
    return None if arrays is None else resize_rows(arrays[start:], rows)
