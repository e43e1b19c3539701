"""Settings that belong to the whole process, or to an object that threads share."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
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
    # The dict of a class is read-only.
    is_class = isinstance(owner, type)
    put = functools.partial(setattr, owner) if is_class else attributes.__setitem__
    remove = functools.partial(delattr, owner) if is_class else attributes.__delitem__
    put(attribute, value)
    try:
        yield
    finally:
        if before:
            put(attribute, before[0])
        else:
            remove(attribute)


class Patches(threading.local):
    """Replaces functions of a framework, for the threads that are inside `applied` alone.

    `table` gives, by the owner and name of a function, what to call in its place. That gets the
    original as its first argument.
    """

    is_applied = False

    def __init__(self, table: Mapping[tuple[Any, str], Callable[..., Any]]) -> None:
        self._table = table

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with shared(id(self), self._installed), replaced(self, "is_applied", True):
            yield

    def _installed(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for (owner, name), replacement in self._table.items():
            stack.enter_context(replaced(owner, name, self._switch(owner, name, replacement)))
        return stack

    def _switch(self, owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
        original = getattr(owner, name)
        is_class_method = isinstance(owner, type) and getattr(original, "__self__", None) is owner

        def switch(*args: Any, **kwargs: Any) -> Any:
            function = original
            if is_class_method:  # It must be bound to the subclass on which it was called.

                def function(kind: type, *rest: Any, **named: Any) -> Any:
                    return getattr(super(owner, kind), name)(*rest, **named)

            if self.is_applied:
                return replacement(function, *args, **kwargs)
            return function(*args, **kwargs)

        return classmethod(switch) if is_class_method else switch
