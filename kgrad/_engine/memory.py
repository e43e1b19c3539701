"""How much work fits in a batch, and how large a result fits in memory."""

import contextlib
import os
import pathlib

from kgrad._backend import native

MAX_ROWS = 4096
_LARGEST_BUDGET = 2**26
# These files hold a container's memory limit, under cgroup v2 and v1.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# A smaller result is not worth reading those files for.
_ALWAYS_FITS = 2**20


_SMALLER_MATRIX = (
    "keep one output with `target`, or use `jvp`, `hvp` or `laplacian`, which never form the matrix"
)


class ResultTooLargeError(MemoryError, ValueError):
    pass


def rows_within_budget(numbers_per_row: int, weights: int) -> int:
    """How many rows make a batch that fits the CPU's cache, yet repays reading the `weights`."""
    budget = max(native.batch_budget(), min(8 * weights, _LARGEST_BUDGET))
    rows = max(1, min(MAX_ROWS, budget // max(numbers_per_row, 1)))
    return 2 ** (rows.bit_length() - 1)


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
