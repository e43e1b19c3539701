"""Intercept a layer's method for the length of one pass, on this thread only."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import keras

from kgrad._backend.shared_setting import replaced, shared
from kgrad._core.passes import Tap, running

Overrides: TypeAlias = tuple[dict[int, list[Tap]], ...]
_shadows: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


def call_tap(layer: Any, hook: Callable[[Any, Any], Any]) -> Tap:
    quantized = getattr(layer, "quantization_mode", None) is not None
    return Tap(layer, "quantized_call" if quantized else "call", hook)


def untapped(function: Any) -> Any:
    """The original of a function that a tap, perhaps on another thread, has wrapped."""
    is_shadow = inspect.isfunction(function) and function in _shadows
    return function.__wrapped__ if is_shadow else function


@contextlib.contextmanager
def tapped(taps: Sequence[Tap]) -> Iterator[None]:
    overriding: dict[int, list[Tap]] = {}
    with contextlib.ExitStack() as stack:
        for tap in taps:
            stack.enter_context(_shadowed(tap.owner, tap.attribute))
            running.taps.setdefault(id(tap.owner), []).append(tap)
            stack.callback(_close, running.taps, id(tap.owner))
            if tap.overrides:
                overriding.setdefault(id(tap.owner), []).append(tap)
        if overriding:
            stack.enter_context(replaced(running, "overrides", (*running.overrides, overriding)))
        yield


@contextlib.contextmanager
def only_overrides(groups: Overrides, within: Iterable[keras.Layer]) -> Iterator[None]:
    """Run those layers again, unseen by every tap but the overrides that `groups` has for them."""
    with replaced(running, "taps", {}), reopened(groups, within):
        yield


def reopened(
    groups: Overrides, within: Iterable[keras.Layer] | None
) -> AbstractContextManager[None]:
    """Open those of the overrides that are closed by now: on these layers, or else all."""
    owners = None if within is None or not groups else list(_parts(within))
    closed = [
        tap
        for group in groups
        for owner in (group if owners is None else owners)
        for tap in group.get(owner, ())
        if not any(tap is each for each in running.taps.get(owner, ()))
    ]
    return tapped(closed) if closed else contextlib.nullcontext()


def is_overridden(owner: object) -> bool:
    return any(tap.overrides for tap in running.taps.get(id(owner), ()))


def _parts(layers: Iterable[keras.Layer]) -> Iterable[int]:
    """The ids of the layers and of the ops in their graphs, each once."""
    graphs = (
        [each, *(each.operations if isinstance(each, keras.Function) else ())] for each in layers
    )
    return dict.fromkeys(id(part) for parts in graphs for part in parts)


def _close(taps: dict[int, list[Tap]], owner: int) -> None:
    taps[owner].pop()
    if not taps[owner]:
        del taps[owner]


def _shadowed(owner: Any, attribute: str) -> AbstractContextManager[None]:
    # All threads share one wrapper, which looks up the calling thread's own taps.
    return shared(
        (id(owner), attribute), lambda: replaced(owner, attribute, _shadow(owner, attribute))
    )


def _shadow(owner: Any, attribute: str) -> Callable[..., Any]:
    original = getattr(owner, attribute)

    @functools.wraps(original)
    def shadow(*args: Any, **kwargs: Any) -> Any:
        taps = [tap for tap in running.taps.get(id(owner), ()) if tap.attribute == attribute]
        # The input may come by keyword, as in `layer(inputs=x)`.
        if not args and kwargs and any(tap.around for tap in taps):
            args = (kwargs.pop(next(iter(inspect.signature(original).parameters))),)
        return _through(taps, original, *args, **kwargs)

    _shadows.add(shadow)
    return shadow


def _through(taps: list[Tap], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wrap `function` in the taps. The tap that was opened last is the innermost."""
    if not taps:
        return function(*args, **kwargs)
    inner = functools.partial(_through, taps[1:], function, **kwargs)
    return (
        taps[0].hook(inner, args)
        if taps[0].around
        else taps[0].hook(args[0] if args else None, inner(*args))
    )


def is_replaced(owner: Any, method: str) -> bool:
    """Whether someone other than kgrad has set this method on the object itself."""
    own = untapped(vars(owner).get(method))
    return own is not None and getattr(own, "__func__", None) is not getattr(type(owner), method, 0)
