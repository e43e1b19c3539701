"""How many rows go into each batch of a query."""

import warnings
from collections.abc import Iterable, Iterator

from kgrad._analysis.verdicts import Rows, describe_coupling
from kgrad._backend import native
from kgrad._core.types import Structure
from kgrad._data.rows import count_rows
from kgrad._engine.query import Query

# This is the size that `predict` uses, which says what a model computes if the batch matters to it.
_PREDICT_BATCH_SIZE = 32
# A row's products with this many weights take about as long as one of its activations.
_WEIGHTS_PER_ACTIVATION = 8
# Padding is free while it holds no more numbers than this.
_FREE_NUMBERS = 2**15
_SMALLEST_FREE_SIZE = 16


def rows_per_batch(query: Query, capacity: int) -> int | None:
    """How many rows to read at a time, or `None` for a stream's own batches."""
    given, rows, fixed = query.batching.batch_size, query.rows, query.analysis.fixed_rows
    is_coupled = rows.value >= Rows.UNKNOWN
    if is_coupled and given is None:
        if not fixed and (query.source.rows or 0) > _PREDICT_BATCH_SIZE:
            raise ValueError(
                f"{describe_coupling(rows)}. So the result depends on how they are batched. Say "
                f"how with `batch_size`, {query.source.rows} for all at once, or use `kgrad.ops`."
            )
        warnings.warn(
            f"{describe_coupling(rows)}. So each batch is differentiated as a whole: a row's "
            "gradient includes its effect on the others. Pass `batch_size` to confirm that.",
            stacklevel=2,
        )
    if query.is_free or fixed or query.exact_rows:
        return fixed or query.exact_rows or capacity
    if query.source.is_stream:
        return None
    return given or (_PREDICT_BATCH_SIZE if is_coupled else min(capacity, _PREDICT_BATCH_SIZE))


def padded_sizes(
    query: Query, compiled: set[int], x: Structure, done: int, capacity: int, width: int
) -> Iterable[int]:
    """The sizes in which to run the batch `x`, after `done` rows. Each row costs `width` passes.

    `compiled` holds the sizes that the kernel has a program for, and gains the new ones.
    """
    count, activations = count_rows(x), query.shapes_of(x).activations
    if not query.is_free:
        size = query.analysis.fixed_rows or count
        if count < size and query.rows.value >= Rows.UNKNOWN:
            raise ValueError(
                f"Model '{query.model.name}' takes {size} rows at a time, and they affect each "
                f"other, so a batch of {count} cannot be filled up. Pass whole batches, or use "
                "`kgrad.ops`."
            )
        return [size]
    if not query.batching.batch_size:  # Rows that are longer than the first need a smaller batch.
        capacity = max(1, capacity // -(-activations // query.shapes.activations))
    if not native.compiles:
        return [min(capacity, count - start) for start in range(0, count, capacity)]
    cost = (activations + query.shapes.weights // _WEIGHTS_PER_ACTIVATION) * width
    return _compiled_sizes(compiled, count, capacity, done, cost)


def _compiled_sizes(
    compiled: set[int], rows: int, limit: int, done: int, numbers_per_row: int
) -> Iterator[int]:
    """Each new size is a compilation and padding is work, so sizes are powers of two or `limit`."""
    free = _FREE_NUMBERS // numbers_per_row
    slack = max(free, (done + rows) // 8)
    while rows > 0:
        known = sorted(size for size in list(compiled) if size <= limit)
        larger = [size for size in known if rows <= size <= rows + slack]
        smallest = _floor_power(min(_SMALLEST_FREE_SIZE, free))
        wanted = min(limit, max(smallest, 2 ** (rows - 1).bit_length()))
        if larger:
            size = larger[0]
        elif known and rows <= free and known[0] <= rows <= 16 * known[0] and rows < limit:
            size = max(size for size in known if size <= rows)
        else:
            size = wanted if wanted <= rows + slack else _floor_power(rows)
        compiled.add(size)
        yield size
        rows -= size


def _floor_power(count: int) -> int:
    return 2 ** (max(count, 1).bit_length() - 1)
