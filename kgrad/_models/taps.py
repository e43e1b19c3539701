"""Intercept a layer's method for the length of one pass, on this thread only."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kgrad._backend.shared_setting import replaced, shared
from kgrad._core.passes import Tap, running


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


def _shadowed(owner: Any, attribute: str) -> contextlib.AbstractContextManager[None]:
    # Threads share one shadow.
    return shared(
        (id(owner), attribute), lambda: replaced(owner, attribute, _shadow(owner, attribute))
    )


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
