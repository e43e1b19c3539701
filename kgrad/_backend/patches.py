"""Replace functions of a framework for one thread. CONTRIBUTING.md lists each such patch."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from kgrad._backend.shared_setting import replaced, shared

#: By the owner and name of a function, what to call in its place. That gets the original first.
Table: TypeAlias = Mapping[tuple[Any, str], Callable[..., Any]]
_ABSENT: Any = object()


class Patches:
    """Replacements that act on the threads that are inside `applied`, and are removed after it.

    Args:
        table: The table, or a function that makes it at first use, if it has private names.
    """

    def __init__(self, table: Table | Callable[[], Table]) -> None:
        self._table = functools.cache(table if callable(table) else lambda: table)
        self._thread = threading.local()
        #: By place, the latest stand-in, and what the owner itself held before that.
        self._installed: dict[tuple[Any, str], tuple[Any, Any]] = {}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with shared(id(self), self._in_place), replaced(self._thread, "is_inside", True):
            yield

    def _acts(self) -> bool:
        return getattr(self._thread, "is_inside", False)

    @contextlib.contextmanager
    def _in_place(self) -> Iterator[None]:
        self._install()
        try:
            yield
        finally:
            for (owner, name), (stand_in, before) in self._installed.items():
                if vars(owner).get(name) is not stand_in:
                    continue  # Another library has wrapped it meanwhile, and still calls it.
                if before is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, before)

    def _install(self) -> None:
        """Wrap whatever is in each place now, which may be another library's wrapper."""
        for place, replacement in self._table().items():
            owner, name = place
            stand_in, before = self._installed.get(place, (None, None))
            present = vars(owner).get(name, _ABSENT)
            if stand_in is None or present not in (before, stand_in):
                stand_in = self._stand_in(place, replacement)
                self._installed[place] = stand_in, present
            setattr(owner, name, stand_in)

    def _stand_in(self, place: tuple[Any, str], replacement: Callable[..., Any]) -> Any:
        owner, name = place
        function = getattr(owner, name)
        kind: Callable[[Any], Any] | None = None
        if isinstance(function, property):
            function, kind = function.fget, property
        elif inspect.isclass(owner) and getattr(function, "__self__", None) is owner:
            function, kind = functools.partial(_inherited_class_method, owner, name), classmethod

        def switch(*args: Any, **kwargs: Any) -> Any:
            # An earlier stand-in, inside another library's wrapper, must not act a second time.
            if self._acts() and self._installed[place][0] is stand_in:
                return replacement(function, *args, **kwargs)
            return function(*args, **kwargs)

        stand_in = kind(switch) if kind else functools.wraps(function, updated=())(switch)
        return stand_in


class LastingPatches(Patches):
    """Replacements that stay once they are installed, and act whenever `when()` holds.

    They serve methods that are patched too often to be removed: Python forgets what it has learnt
    of a class and of all its subclasses whenever that class changes.
    """

    def __init__(self, table: Table | Callable[[], Table], when: Callable[[], object]) -> None:
        super().__init__(table)
        self._when, self._lock, self._is_installed = when, threading.Lock(), False

    def install(self) -> None:
        if self._is_installed:  # Every scope asks, so this must not wait for the lock.
            return
        with self._lock:
            self._install()
            self._is_installed = True

    def _acts(self) -> bool:
        return bool(self._when())


def _inherited_class_method(owner: Any, name: str, kind: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(super(owner, kind), name)(*args, **kwargs)
