"""Whatever `model.predict` takes, read as batches of NumPy arrays."""

import copy
from collections.abc import Iterator

import keras
from keras import tree

from kgrad._analysis.ragged import rows_unless_padded
from kgrad._core.structures import describe, layout_of
from kgrad._core.types import Data, Structure
from kgrad._data.arrays import as_arrays
from kgrad._data.frames import Labels
from kgrad._data.preprocessing import for_inputs
from kgrad._data.reading import read_batch, tokenizes
from kgrad._data.rows import count_rows, has_rows, join_rows, require_same_rows, slice_rows
from kgrad._data.streams import elements, endless_error, is_stream, unpacked
from kgrad._structure.inputs import check_shapes

#: A stream of unknown length that passes either of these is taken to be endless.
MAX_OPEN_BATCHES = 100_000
MAX_OPEN_BYTES = 2**31


class Source:
    """The rows of `x`. A stream is read once, and never held whole."""

    def __init__(
        self,
        model: keras.Layer,
        x: Data,
        steps: int | None = None,
        preprocess: bool | None = False,
        targets: tuple[Data, Data] | None = None,
        has_steps: bool = False,
    ) -> None:
        """`targets` is `(y, sample_weight)`, if they are wanted; a stream brings its own."""
        self.model, self._preprocess, self._has_targets = model, preprocess, targets is not None
        self._has_steps = has_steps
        #: The number of rows, where it is known.
        self.rows: int | None = None
        #: Whether nothing says that the stream will end.
        self.open_ended = False
        count, stream = None, x if is_stream(x) else rows_unless_padded(model, x)
        self.is_stream = stream is not None
        if self.is_stream:
            iterator, count = elements(stream, steps, has_steps)
            self._rest = self._inputs_of(stream, iterator)
            self.open_ended = count is None
            if targets is not None and any(each is not None for each in targets):
                raise ValueError(
                    "A data set or generator brings its own targets, as `(x, y)` or `(x, y, "
                    f"sample_weight)`: pass `y=None`. Received: x={x!r:.100}"
                )
        first, *rest = (
            next(self._rest, (None,)) if self.is_stream else (x, *(targets or (None, None)))
        )
        if first is None:
            raise ValueError(f"`x` is empty; pass at least one row. Received: x={x!r:.100}")
        self.labels = Labels.of(first, whole=not self.is_stream)
        #: The first batch of a stream, or all of the rows.
        self.first, self.first_targets = self._arrays(first, *rest)
        self.is_text = tokenizes(model, first, preprocess)
        if not self.is_text:
            self.model = for_inputs(model, self.first, preprocess)
        if not (first_rows := count_rows(self.first)):
            raise ValueError(
                f"`x` is empty; pass at least one row. Received: {describe(self.first)}"
            )
        #: The number of rows, or for a stream an estimate from its first batch.
        self.expected_rows = first_rows * (count or 1)
        if not self.is_stream:
            self.rows = first_rows
            if steps is not None:
                raise ValueError(
                    "`steps` counts the batches of a data set or generator. To use part of an "
                    f"array, slice it. Received: steps={steps}"
                )

    def batches(self, size: int | None) -> Iterator[tuple[Structure, Structure]]:
        """`(x, targets)`, of `size` rows, or fewer at the end and where a row's shape changes.

        With no `size`, a stream's own batches.
        """
        pending: list[Structure] = []
        held = 0
        for chunk in self._chunks():
            if pending and layout_of(chunk) != layout_of(pending[0]):
                yield join_rows(pending)
                pending, held = [], 0
            start, rows = 0, count_rows(chunk)
            while start < rows:
                stop = min(rows, start + (size or rows) - held)
                piece = slice_rows(chunk, start, stop)
                held, start = held + stop - start, stop
                if held == (size or rows) or not self.is_stream:
                    yield join_rows([*pending, piece])
                    pending, held = [], 0
                else:  # A generator may reuse its buffer.
                    pending.append(copy.deepcopy(piece))
        if pending:
            yield join_rows(pending)

    def read_whole(self) -> list[tuple[Structure, Structure]]:
        """A stream's `batches` as arrays, for those who need them more than once."""
        pieces, size = [], 0
        for batch in self.batches(None):
            pieces.append(copy.deepcopy(batch))
            size += sum(leaf.nbytes for leaf in tree.flatten(batch) if leaf is not None)
            self.check_growth(size)
        return pieces

    def check_growth(self, nbytes: int) -> None:
        if self.open_ended and nbytes > MAX_OPEN_BYTES:
            raise endless_error(
                f"filled {MAX_OPEN_BYTES / 2**30:g} GiB with no sign of ending", self._has_steps
            )

    def _inputs_of(
        self, stream: Data, iterator: Iterator[Data]
    ) -> Iterator[tuple[Data, Data, Data]]:
        for element in iterator:
            x, *targets = unpacked(self.model, stream, element)
            if (by_row := rows_unless_padded(self.model, x)) is None:
                yield x, *targets
            else:
                for at, (row,) in enumerate(by_row):
                    yield row, *slice_rows(as_arrays(None, targets), at, at + 1)

    def _arrays(self, x: Data, y: Data, sample_weight: Data) -> tuple[Structure, Structure]:
        if not self._has_targets:
            y = sample_weight = None
        arrays = read_batch(self.model, x, y, sample_weight, preprocess=self._preprocess, lazy=True)
        x, targets = arrays[0], arrays[1:]
        require_same_rows(x)
        if not self._has_targets:
            return x, None
        if not has_rows([x, targets]):
            raise ValueError(
                "`y` and `sample_weight` must have one entry per row of `x`. Received: "
                f"x={describe(x)}, y={describe(targets[0])}, sample_weight={describe(targets[1])}"
            )
        return x, targets

    def _chunks(self) -> Iterator[Structure]:
        yield self.first, self.first_targets
        for index, (x, *rest) in enumerate(self._rest if self.is_stream else (), 1):
            if self.open_ended and index >= MAX_OPEN_BATCHES:
                raise endless_error(
                    f"gave {MAX_OPEN_BATCHES:,} batches with no sign of ending", self._has_steps
                )
            arrays, targets = self._arrays(self.labels.in_order(f"Batch {index} of `x`", x), *rest)
            if layout_of(arrays) != layout_of(self.first) and not self._fits(arrays):
                raise ValueError(
                    "Every batch of `x` must fit the model and have the structure of the first, "
                    f"{describe(self.first)}. Batch {index} is {describe(arrays)}."
                )
            yield tree.pack_sequence_as(self.first, tree.flatten(arrays)), targets

    def _fits(self, arrays: Structure) -> bool:
        ranks = [
            [(path, getattr(leaf, "ndim", None)) for path, leaf in tree.flatten_with_path(each)]
            for each in (arrays, self.first)
        ]
        try:
            check_shapes(self.model, arrays)
        except ValueError:
            return False
        return ranks[0] == ranks[1]
