"""Settings that belong to the whole process, or to an object that threads share."""

import contextlib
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
    attributes[attribute] = value
    try:
        yield
    finally:
        if before:
            attributes[attribute] = before[0]
        else:
            del attributes[attribute]


class Patches:
    """Replaces functions of a framework, for the threads that are inside `applied` alone.

    `table` gives, by the owner and name of a function, what to call in its place. That gets the
    original as its first argument.
    """

    def __init__(self, table: Mapping[tuple[Any, str], Callable[..., Any]]) -> None:
        self._thread = threading.local()
        #: For each function: its owner, its name, itself unless it is inherited, and its stand-in.
        self._entries = [
            (owner, name, vars(owner).get(name), self._switch(owner, name, replacement))
            for (owner, name), replacement in table.items()
        ]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with shared(id(self), self._installed), replaced(self._thread, "is_inside", True):
            yield

    @contextlib.contextmanager
    def _installed(self) -> Iterator[None]:
        # A function that someone else has replaced since, such as a mock, is left to them.
        entries = [entry for entry in self._entries if vars(entry[0]).get(entry[1]) is entry[2]]
        for owner, name, _, switch in entries:
            setattr(owner, name, switch)
        try:
            yield
        finally:
            for owner, name, original, _ in entries:
                if original is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)

    def _switch(self, owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
        original = getattr(owner, name)
        is_class_method = getattr(original, "__self__", None) is owner and name not in vars(owner)

        def inherited(kind: type, *args: Any, **kwargs: Any) -> Any:
            return getattr(super(owner, kind), name)(*args, **kwargs)

        function = inherited if is_class_method else original

        def switch(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread, "is_inside", False):
                return replacement(function, *args, **kwargs)
            return function(*args, **kwargs)

        return classmethod(switch) if is_class_method else switch
