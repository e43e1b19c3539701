"""How many rows a compiled program is given. Each size is a compilation, and padding is work."""

from collections.abc import Iterator

# Padding is free while it holds no more numbers than this.
_FREE_NUMBERS = 2**15
_SMALLEST_FREE_SIZE = 16


class Sizes:
    """The sizes that one program was compiled for: powers of two, and the largest allowed."""

    def __init__(self) -> None:
        self._compiled: set[int] = set()

    def split(self, rows: int, limit: int, done: int, numbers_per_row: int) -> Iterator[int]:
        """Sizes of at most `limit` that hold `rows` between them, after `done` earlier rows."""
        free = _FREE_NUMBERS // numbers_per_row
        slack = max(free, (done + rows) // 8)
        while rows > 0:
            known = sorted(size for size in list(self._compiled) if size <= limit)
            larger = [size for size in known if rows <= size <= rows + slack]
            smallest = _floor_power(min(_SMALLEST_FREE_SIZE, free))
            wanted = min(limit, max(smallest, 2 ** (rows - 1).bit_length()))
            if larger:
                size = larger[0]
            elif known and rows <= free and known[0] <= rows <= 16 * known[0] and rows < limit:
                size = max(size for size in known if size <= rows)
            else:
                size = wanted if wanted <= rows + slack else _floor_power(rows)
            self._compiled.add(size)
            yield size
            rows -= size


def _floor_power(count: int) -> int:
    return 2 ** (max(count, 1).bit_length() - 1)
