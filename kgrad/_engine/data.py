"""Whatever `model.predict` takes, read as batches of NumPy arrays."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kgrad._core.structures import describe
from kgrad._core.types import Data, Structure
from kgrad._models import inputs

#: A stream of unknown length that passes either of these is taken to be endless.
MAX_OPEN_BATCHES = 100_000
MAX_OPEN_BYTES = 2**31
_INFINITE_CARDINALITY = -1


class Source:
    """The rows of `x`. A stream is read once, and never held whole."""

    def __init__(self, model: keras.Layer, x: Data, steps: int | None = None) -> None:
        self._model = model
        self.is_stream = is_stream(x)
        #: The number of rows, where it is known.
        self.rows: int | None = None
        #: Whether nothing says that the stream will end.
        self.open_ended = False
        if self.is_stream:
            self._rest, count = _open_stream(x, steps)
            self.open_ended = count is None
            first = next(self._rest, None)
        else:
            first = x
        if first is None:
            raise ValueError(f"`x` is empty; pass at least one row. Received: x={x!r:.100}")
        #: The column names, if the data is a DataFrame.
        self.columns = [str(name) for name in first.columns] if hasattr(first, "columns") else None
        #: The first batch of a stream, or all of the rows.
        self.first = self._arrays(first)
        first_rows = count_rows(self.first)
        if not first_rows:
            raise ValueError(
                f"`x` is empty; pass at least one row. Received: {describe(self.first)}"
            )
        inputs.check_shapes(model, self.first)
        #: The number of rows, or for a stream an estimate from its first batch.
        self.expected_rows = first_rows * (count or 1) if self.is_stream else first_rows
        if not self.is_stream:
            self.rows = first_rows
            if steps is not None:
                raise ValueError(
                    "`steps` counts the batches of a data set or generator. To use part of an "
                    f"array, slice it. Received: steps={steps}"
                )

    def batches(self, size: int) -> Iterator[list[Any]]:
        """The leaves of `x`, `size` rows at a time; the last batch may be shorter."""
        pending: list[list[Any]] = []
        held = 0
        for leaves in self._chunks():
            start, rows = 0, count_rows(leaves)
            while start < rows:
                stop = min(rows, start + size - held)
                piece = [None if leaf is None else leaf[start:stop] for leaf in leaves]
                held, start = held + stop - start, stop
                if held == size:
                    yield _join([*pending, piece])
                    pending, held = [], 0
                else:  # A generator may reuse its buffer.
                    pending.append([None if part is None else part.copy() for part in piece])
        if pending:
            yield _join(pending)

    def read_whole(self) -> Structure:
        """All of a stream's rows as arrays, for those who need them more than once."""
        pieces, size = [], 0
        for leaves in self._chunks():
            pieces.append([None if leaf is None else leaf.copy() for leaf in leaves])
            size += sum(leaf.nbytes for leaf in leaves if leaf is not None)
            self.check_growth(size)
        return tree.pack_sequence_as(self.first, _join(pieces))

    def check_growth(self, nbytes: int) -> None:
        if self.open_ended and nbytes > MAX_OPEN_BYTES:
            raise endless_error(f"filled {MAX_OPEN_BYTES / 2**30:g} GiB with no sign of ending")

    def _chunks(self) -> Iterator[list[Any]]:
        yield tree.flatten(self.first)
        if not self.is_stream:
            return
        expected = _layout(self.first)
        for index, element in enumerate(self._rest, 1):
            if self.open_ended and index >= MAX_OPEN_BATCHES:
                raise endless_error(f"gave {MAX_OPEN_BATCHES:,} batches with no sign of ending")
            arrays = self._arrays(element)
            if _layout(arrays) != expected:
                raise ValueError(
                    "Every batch of `x` must have the structure and row shape of the first, "
                    f"{describe(self.first)}; pad them alike. Batch {index} is {describe(arrays)}."
                )
            yield tree.flatten(arrays)

    def _arrays(self, value: Structure) -> Structure:
        return inputs.as_arrays(self._model, value)


def is_stream(x: Data) -> bool:
    if isinstance(x, Mapping | list | tuple | str) or hasattr(x, "shape") or ops.is_tensor(x):
        return False
    return isinstance(x, keras.utils.PyDataset) or hasattr(x, "__iter__")


def elements(x: Data, steps: int | None) -> tuple[Iterator[Any], int | None]:
    """The batches of a stream as it gives them, and their number if it is known."""
    iterator: Iterator[Any]
    if isinstance(x, keras.utils.PyDataset):
        count, endless = x.num_batches, x.num_batches is None
        iterator = map(x.__getitem__, itertools.count() if endless else range(count))
    elif hasattr(x, "as_numpy_iterator"):  # tf.data
        count, iterator = int(x.cardinality()), x.as_numpy_iterator()
        endless, count = count == _INFINITE_CARDINALITY, count if count >= 0 else None
    else:
        count, iterator, endless = _length(x), iter(x), False
    if steps is None and endless:
        raise endless_error("never ends")
    if steps is not None:
        iterator, count = itertools.islice(iterator, steps), min(steps, count or steps)
    return iterator, count


def endless_error(symptom: str) -> ValueError:
    return ValueError(
        f"`x` {symptom}. Say how many batches to read with `steps=`, or pass a part of it, such "
        "as `dataset.take(n)` or `itertools.islice(generator, n)`."
    )


def count_rows(arrays: Structure) -> int:
    shapes = [leaf.shape for leaf in tree.flatten(arrays) if leaf is not None]
    if not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            "Every array in `x` must have the same number of rows on its first axis; pass one "
            f"example as `x[None]`. Received shapes: {shapes}"
        )
    return shapes[0][0] if shapes else 0


def resize_rows(array: np.ndarray | None, rows: int) -> np.ndarray | None:
    """The first `rows` rows, with the last one repeated if there are too few."""
    if array is None or len(array) >= rows:
        return None if array is None else array[:rows]
    return np.concatenate([array, np.repeat(array[-1:], rows - len(array), axis=0)])


def _open_stream(x: Data, steps: int | None) -> tuple[Iterator[Any], int | None]:
    iterator, count = elements(x, steps)
    # As in `predict`, a tuple is `(x, y, sample_weight)`; a torch `DataLoader` makes it a list.
    packed = (tuple, list) if hasattr(x, "collate_fn") else tuple
    return (item[0] if isinstance(item, packed) else item for item in iterator), count


def _length(x: Data) -> int | None:
    try:
        return len(x)
    except TypeError:
        return None


def _layout(arrays: Structure) -> list[Any]:
    return [(path, getattr(leaf, "shape", ())[1:]) for path, leaf in tree.flatten_with_path(arrays)]


def _join(pieces: list[list[Any]]) -> list[Any]:
    if len(pieces) == 1:
        return pieces[0]
    return [None if parts[0] is None else np.concatenate(parts) for parts in zip(*pieces)]
