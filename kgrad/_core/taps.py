"""Intercept a layer's method for the length of one pass, on this thread only."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kgrad._backend.shared_setting import replaced, shared
from kgrad._core.passes import Tap, running


def call_tap(layer: Any, hook: Callable[[Any, Any], Any]) -> Tap:
    quantized = getattr(layer, "quantization_mode", None) is not None
    return Tap(layer, "quantized_call" if quantized else "call", hook)


def untapped(function: Any) -> Any:
    """The original of a function that a tap, perhaps on another thread, has wrapped."""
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
    # All threads share one wrapper, which looks up the calling thread's own taps.
    return shared(
        (id(owner), attribute), lambda: replaced(owner, attribute, _shadow(owner, attribute))
    )


def _shadow(owner: Any, attribute: str) -> Callable[..., Any]:
    original = getattr(owner, attribute)

    @functools.wraps(original)
    def shadow(*args: Any, **kwargs: Any) -> Any:
        taps = [tap for tap in running.taps if tap.owner is owner and tap.attribute == attribute]
        # The input may come by keyword, as in `layer(inputs=x)`.
        if not args and kwargs and any(tap.around for tap in taps):
            args = (kwargs.pop(next(iter(inspect.signature(original).parameters))),)
        return _through(taps, functools.partial(original, **kwargs), *args)

    vars(shadow)["_kgrad_original"] = original
    return shadow


def _through(taps: list[Tap], function: Callable[..., Any], *args: Any) -> Any:
    """Wrap `function` in the taps. The tap that was opened last is the innermost."""
    if not taps:
        return function(*args)
    inner = functools.partial(_through, taps[1:], function)
    return (
        taps[0].hook(inner, args)
        if taps[0].around
        else taps[0].hook(args[0] if args else None, inner(*args))
    )


def overrides() -> list[Tap]:
    """The open taps that change a backward pass."""
    return [tap for tap in running.taps if tap.overrides]


def is_replaced(owner: Any, method: str) -> bool:
    """Whether someone other than kgrad has set this method on the object itself."""
    own = untapped(vars(owner).get(method))
    return own is not None and getattr(own, "__func__", None) is not getattr(type(owner), method, 0)
