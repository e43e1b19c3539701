"""Checks for the plain arguments that many functions share."""

import math
import numbers
from collections.abc import Sequence
from typing import Any


def require_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(
            f"`{name}` must be an integer of at least {minimum}. Received: {name}={value!r}"
        )
    return int(value)


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else require_count(name, value)


def require_number(
    name: str, value: Any, *, minimum: float = -math.inf, positive: bool = False
) -> float:
    try:
        number = math.nan if isinstance(value, bool | str) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number) or number < minimum or (positive and number <= 0):
        bound = " above 0" if positive else f" of at least {minimum:g}" * math.isfinite(minimum)
        raise ValueError(f"`{name}` must be a finite number{bound}. Received: {name}={value!r}")
    return number


def require_names(name: str, value: Any, allowed: Sequence[str]) -> tuple[str, ...]:
    """One or more of `allowed`, without repeats."""
    names = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not names or not all(isinstance(item, str) and item in allowed for item in names):
        raise ValueError(
            f"`{name}` must be one or more of {list(allowed)}. Received: {name}={value!r}"
        )
    return tuple(dict.fromkeys(names))
