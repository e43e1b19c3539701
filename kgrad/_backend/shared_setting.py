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
    """The first to come with `key` enters `make()`, and the last to go leaves it."""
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
    """Writes to `vars`, which avoids the frameworks' attribute tracking."""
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
