"""How much work fits in a batch, and how large a result fits in memory."""

import contextlib
import dataclasses
import itertools
import os
import pathlib
import sys
from collections.abc import Iterator

from kgrad._backend import devices

MAX_ROWS = 4096
_LARGEST_BUDGET = 2**26
# A layer keeps about two floats for each of its outputs, and a batch may take a quarter
# of what is free.
_BYTES_PER_NUMBER = 32
# A larger batch would be no faster, and some kernels count their entries or rows in 32 bits.
_SATURATING_BUDGET, _MAX_DEVICE_ROWS = 2**30, 2**20
# These files hold a container's memory limit, under cgroup v2 and v1.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# A smaller result is not worth reading those files for.
_ALWAYS_FITS = 2**20


_SMALLER_MATRIX = (
    "keep one output with `target`, or use `jvp`, `hvp` or `laplacian`, which never form the matrix"
)


class ResultTooLargeError(MemoryError, ValueError):
    pass


@dataclasses.dataclass
class Room:
    """What one call has learnt of its devices: the limits for a batch, and whose turn it is."""

    rows: int = sys.maxsize
    #: The points of each row that may be evaluated side by side.
    copies: int = sys.maxsize
    turns: Iterator[int] = dataclasses.field(default_factory=itertools.count)


def rows_within_budget(numbers_per_row: int, weights: int) -> int:
    """How many rows make a batch for all the devices together.

    On an accelerator that is a share of its free memory. On a CPU a batch should fit the cache, yet
    repay reading the `weights`.
    """
    if (free := devices.free_memory()) is None:
        budget, limit = max(devices.cache_budget, min(8 * weights, _LARGEST_BUDGET)), MAX_ROWS
    else:
        budget, limit = min(free // _BYTES_PER_NUMBER, _SATURATING_BUDGET), _MAX_DEVICE_ROWS
    rows = max(1, min(limit, budget // max(numbers_per_row, 1)))
    return 2 ** (rows.bit_length() - 1) * devices.count()


def require_room(what: str, rows: int, numbers_per_row: int, remedy: str = _SMALLER_MATRIX) -> None:
    entries = rows * numbers_per_row
    subject = f"The {what} of {rows:,} rows has {entries:,} entries and"
    require_bytes(subject, 4 * entries, f"Pass fewer rows, {remedy}")


def require_bytes(subject: str, needed: int, remedy: str) -> None:
    total = total_memory() if needed > _ALWAYS_FITS else None
    if total is not None and needed > total:
        raise ResultTooLargeError(
            f"{subject} needs {needed / 2**30:,.1f} GiB, but this machine has "
            f"{total / 2**30:,.1f} GiB. {remedy}."
        )


def total_memory() -> int | None:
    limits = []
    with contextlib.suppress(AttributeError, OSError, ValueError):  # Windows has no `sysconf`.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(pathlib.Path(path).read_text()))
    return min(limits, default=None)
