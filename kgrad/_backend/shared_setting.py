"""Settings that belong to the whole process, or to an object that threads share."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

_lock = threading.RLock()
_held: dict[Hashable, tuple[int, contextlib.ExitStack]] = {}


@contextlib.contextmanager
def shared(
    key: Hashable, make: Callable[[], contextlib.AbstractContextManager[Any]]
) -> Iterator[None]:
    """Hold the context `make()` for as long as any thread is inside with this `key`."""
    with _lock:
        count, stack = _held.get(key, (0, contextlib.ExitStack()))
        if not count:
            stack.enter_context(make())
        _held[key] = count + 1, stack
    try:
        yield
    finally:
        with _lock:
            count, stack = _held.pop(key)
            if count > 1:
                _held[key] = count - 1, stack
            else:
                stack.close()


@contextlib.contextmanager
def replaced(owner: object, attribute: str, value: object) -> Iterator[None]:
    """Set an attribute for a while, through `vars`, so that no framework tracks the value."""
    attributes = vars(owner)
    before = [attributes[attribute]] if attribute in attributes else []
    attributes[attribute] = value
    try:
        yield
    finally:
        if before:
            attributes[attribute] = before[0]
        else:
            del attributes[attribute]
