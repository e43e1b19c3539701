"""Keep the devices busy with a query's batches, and make these smaller if memory runs out."""

import collections
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from kgrad._backend import devices
from kgrad._core.types import Structure
from kgrad._data.rows import resize_rows
from kgrad._engine.loop import Argument, Kernel, Step, steps_of
from kgrad._engine.query import Batch, Query

Result = TypeVar("Result")
#: Sets a step's work going, and returns a function that waits for its result.
Start = Callable[[Step], Callable[[], Result]]


def results_of(
    query: Query, kernel: Kernel, capacity: int, argument: Argument | None = None, width: int = 1
) -> Iterator[Structure]:
    """The kernel's result for each batch."""
    steps = steps_of(query, kernel, capacity, argument, width=width)
    return (result for _, result in outcomes(steps, lambda step: step.start(kernel)))


def outcomes(steps: Iterable[Step], start: Start[Result]) -> Iterator[tuple[Step, Result]]:
    """Each step, or each of the parts that it was cut into, with its result, in order.

    Every device has begun its next step before the host waits for a result.
    """
    parts = itertools.chain.from_iterable(map(_parts, steps))
    started = ((step, _if_it_fits(step, start, step)) for step in parts)
    for step, pending in ahead(started, 1 if devices.shares_batches else devices.count()):
        found: list[Result] = _if_it_fits(step, pending[0]) if pending else []
        if found:
            yield step, found[0]
        else:
            gc.collect()  # The error's frames may still hold the tensors.
            yield from outcomes([step], start)


def ahead(items: Iterable[Result], count: int = 1) -> Iterator[Result]:
    """The `items`, each after that many later ones have been made."""
    waiting: collections.deque[Result] = collections.deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    yield from waiting


def _if_it_fits(step: Step, action: Callable[..., Result], *arguments: Step) -> list[Result]:
    """The result in a list. If memory runs out, the list is empty, and the limits are halved."""
    query, room = step.query, step.query.room
    try:
        return [action(*arguments)]
    except devices.errors as error:
        if not devices.is_out_of_memory(error) or query.batching.batch_size or not query.is_free:
            raise
        if step.padded_rows > _unit():
            room.rows = min(room.rows, step.padded_rows // 2)
        elif step.copies > 1:
            room.rows, room.copies = step.padded_rows, min(room.copies, step.copies // 2)
        else:
            raise
    return []


def _unit() -> int:
    """The rows of a batch are a multiple of this."""
    return devices.count() if devices.shares_batches else 1


def _parts(step: Step) -> Iterator[Step]:
    """`step`, cut to what has fitted so far, and shared among the devices."""
    room, count, unit = step.query.room, devices.count(), _unit()
    if not step.query.is_free:
        yield step
        return
    done = 0
    while done < step.rows:
        size = min(room.rows, -(-step.padded_rows * unit // count))
        size = -(-size // unit) * unit
        batch = step.batch
        if size != step.padded_rows:
            batch = Batch(*(resize_rows(each, size, done) for each in batch))
        yield step._replace(
            batch=batch,
            first_row=step.first_row + done,
            rows=min(size, step.rows - done),
            copies=min(step.copies, room.copies),
            device=next(room.turns) % count,
        )
        done += size
