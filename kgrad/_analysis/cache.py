"""What kgrad has concluded of a model or compiled from it, kept while the model stays the same."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import keras

from kgrad._analysis.snapshot import Snapshot
from kgrad._analysis.tokens import Path
from kgrad._analysis.verdicts import Until
from kgrad._core.attachments import attachments
from kgrad._structure.layer_tree import all_layers, require_layer

#: What `Store.find` gives for a key that has no entry.
MISSING: Any = object()
_CAPACITY = 256
_lock = threading.Lock()
_caches: "weakref.WeakSet[Clearable]" = weakref.WeakSet()
Entry = TypeVar("Entry")
Memoized = TypeVar("Memoized", bound=Callable[..., Any])


class Store:
    """The most recently used entries. A verdict that ends with the call is not kept."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()

    def find(self, key: Hashable) -> Any:
        with _lock:
            if (entry := self._entries.get(key, MISSING)) is not MISSING:
                self._entries.move_to_end(key)
            return entry

    def keep(self, key: Hashable, entry: Entry) -> Entry:
        with _lock:
            if getattr(entry, "until", None) is not Until.NEXT_CALL:
                self._entries[key] = entry
            if len(self._entries) > _CAPACITY:
                self._entries.popitem(last=False)
        return entry

    def get(self, key: Hashable, make: Callable[[], Entry]) -> Entry:
        entry = self.find(key)
        return self.keep(key, make()) if entry is MISSING else entry


class Cache:
    """Verdicts and programs. One that belongs to no model lasts for a single call.

    That serves a `target` or a loss whose code cannot be inspected, and so has no key.
    """

    def __init__(self) -> None:
        self.conclusions, self.programs = Store(), Store()


class Clearable:
    """Something that `clear_cache` reaches."""

    def __init__(self) -> None:
        with _lock:
            _caches.add(self)

    def layers(self) -> list[keras.Layer]:
        """The layers from which its contents were made."""
        raise NotImplementedError

    def expire(self) -> None:
        """Make the next call start afresh."""
        raise NotImplementedError


class ModelCache(Cache, Clearable):
    def __init__(self, model: keras.Layer) -> None:
        super().__init__()
        self.model = model
        #: `None` once the cache has expired.
        self._snapshot: Snapshot | None = _snapshot_of(model)
        #: Where the model writes on itself in every call, as a counter or a log does.
        self._own_writes: set[Path] = set()
        Clearable.__init__(self)

    def layers(self) -> list[keras.Layer]:
        return list(all_layers(self.model))

    def is_current(self, *, model_ran: bool = False) -> bool:
        """The one test of whether the model has changed, apart from its weights.

        What the model writes on itself ends no conclusion. It does end the programs, which may
        have read the old value, unless kgrad's own run of the model wrote it.
        """
        if self._snapshot is None:
            return False
        if self._snapshot.is_untouched():
            return True
        now = _snapshot_of(self.model)
        changes = now.changes_since(self._snapshot)
        if not all(any(path[: len(own)] == own for own in self._own_writes) for path in changes):
            return False
        if changes and not model_ran:
            self.programs = Store()
        self._snapshot = now
        return True

    def note_run(self) -> None:
        """To be called after kgrad has run the model, which may have written on itself."""
        if self._own_writes:
            self.is_current(model_ran=True)

    def learn_own_writes(self, run: Callable[[int], object]) -> None:
        """If the model has just changed, find out whether it does so whenever `run(rows)` calls it.

        A change that comes with each of two calls is its own, and not another thread's.
        """
        if self.is_current(model_ran=True):
            return
        snapshots = [_snapshot_of(self.model)]
        for rows in (2, 3):
            run(rows)
            snapshots.append(_snapshot_of(self.model))
        first, second = map(Snapshot.changes_since, snapshots[1:], snapshots)
        self._own_writes |= first & second
        self.note_run()

    def expire(self) -> None:
        self._snapshot, self.conclusions, self.programs = None, Store(), Store()


def _snapshot_of(model: keras.Layer) -> Snapshot:
    return Snapshot({"model": model}, every_attribute=True)


def cache_of(model: keras.Layer) -> ModelCache:
    """The model's cache; a new one if anything that can be seen from the model has changed."""
    kept = attachments(model)
    if (cache := kept.get(ModelCache)) is None or not cache.is_current():
        cache = kept[ModelCache] = ModelCache(model)
    return cache


def remembered(function: Memoized) -> Memoized:
    """Keep the results of `function(context, *arguments)` in `context.cache`.

    The function and its arguments are their own key. `context.key` stands for the context.
    """

    @functools.wraps(function)
    def look_up(context: Any, *arguments: Hashable) -> Any:
        key = function, context.key, arguments
        return context.cache.conclusions.get(key, lambda: function(context, *arguments))

    return cast(Memoized, look_up)


def function_key(function: object, model: keras.Layer) -> Hashable | None:
    """Identifies what `function` computes, without keeping it. `None` if that cannot be seen."""
    snapshot = Snapshot(
        {"f": function}, set(map(id, [*all_layers(model), *model.variables])), every_attribute=True
    )
    return None if snapshot.opaque else snapshot.token


def clear_cache(model: keras.Layer | None = None) -> None:
    """Forget what was compiled from a model and concluded of it.

    kgrad notices a change to a model's weights or to its Python state by itself. Call this after
    a change that it cannot see, such as one to a file or to the inside of a library's object, or
    to free the memory of compiled programs.

    Args:
        model: The model or layer. Its parts, and the models that contain it, are cleared too.
            By default all models are.

    Raises:
        TypeError: If `model` is not a Keras model or layer.

    Examples:
        >>> import os
        >>> gain = keras.layers.Lambda(lambda x: x * float(os.environ.get("GAIN", 1)))
        >>> model = keras.Sequential([keras.Input((1,)), gain])
        >>> kgrad.gradient(model, [[1.0]]).item()
        1.0
        >>> os.environ["GAIN"] = "3"
        >>> kgrad.clear_cache(model)
        >>> kgrad.gradient(model, [[1.0]]).item()
        3.0
        >>> del os.environ["GAIN"]
    """
    parts = set() if model is None else set(all_layers(require_layer(model)))
    with _lock:
        caches = list(_caches)
    for cache in caches:
        if model is None or not parts.isdisjoint(cache.layers()):
            cache.expire()
