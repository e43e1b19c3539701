"""Intercept a layer's method for the length of one pass, on this thread only."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kgrad._core.passes import Tap, running

_ABSENT = object()
_lock = threading.Lock()
# (id of owner, attribute) -> [number of open taps, what the instance held before]
_installed: dict[tuple[int, str], list[Any]] = {}


def call_tap(layer: Any, hook: Callable[[Any, Any], Any]) -> Tap:
    quantized = getattr(layer, "quantization_mode", None) is not None
    return Tap(layer, "quantized_call" if quantized else "call", hook)


def untapped(function: Any) -> Any:
    """The function behind a shadow that another thread may have installed."""
    return getattr(function, "_kgrad_original", function)


@contextlib.contextmanager
def tapped(taps: Sequence[Tap]) -> Iterator[None]:
    count = len(running.taps)
    with contextlib.ExitStack() as stack:
        for tap in taps:
            stack.enter_context(_shadowed(tap.owner, tap.attribute))
        running.taps.extend(taps)
        try:
            yield
        finally:
            del running.taps[count:]


@contextlib.contextmanager
def _shadowed(owner: Any, attribute: str) -> Iterator[None]:
    # Writing to `vars` avoids the frameworks' attribute tracking. Threads share one shadow.
    key = id(owner), attribute
    with _lock:
        if key not in _installed:
            _installed[key] = [0, vars(owner).get(attribute, _ABSENT)]
            vars(owner)[attribute] = _shadow(owner, attribute)
        _installed[key][0] += 1
    try:
        yield
    finally:
        with _lock:
            _installed[key][0] -= 1
            if not _installed[key][0]:
                before = _installed.pop(key)[1]
                if before is _ABSENT:
                    del vars(owner)[attribute]
                else:
                    vars(owner)[attribute] = before


def _shadow(owner: Any, attribute: str) -> Callable[..., Any]:
    original = getattr(owner, attribute)

    @functools.wraps(original)
    def shadow(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        for tap in reversed(running.taps):
            if tap.owner is owner and tap.attribute == attribute:
                result = tap.hook(args[0] if args else None, result)
        return result

    vars(shadow)["_kgrad_original"] = original
    return shadow
