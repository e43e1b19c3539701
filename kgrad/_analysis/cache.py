"""What kgrad has learnt of a model or compiled from it, kept for as long as it stays the same.

The cache is an attribute of the model, so whatever refers back to the model dies with it.
"""

import collections
import contextlib
import dataclasses
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import keras

from kgrad._analysis.snapshot import CACHE_ATTRIBUTE, TRIALS_ATTRIBUTE, Snapshot, settings_of
from kgrad._structure.layer_tree import all_layers

_CAPACITY = 256
_lock = threading.Lock()
Entry = TypeVar("Entry")


class ModelCache:
    def __init__(self, model: keras.Layer) -> None:
        self.model = model
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._snapshot = Snapshot(model)

    def get(
        self, key: Hashable, make: Callable[[], Entry], keep: Callable[[Entry], bool] | None = None
    ) -> Entry:
        """The entry under `key`. If there is none it is made, and stored unless `keep` says no."""
        with _lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        with self.settling():
            entry = make()
        with _lock:
            if keep is None or keep(entry):
                self._entries[key] = entry
            if len(self._entries) > _CAPACITY:
                self._entries.popitem(last=False)
        return entry

    @contextlib.contextmanager
    def settling(self) -> Iterator[None]:
        """Accept what the model does to its own attributes while it runs in here."""
        yield
        if not self._snapshot.is_untouched():
            self._snapshot = Snapshot(self.model)

    def is_current(self) -> bool:
        if self._snapshot.is_untouched():
            return True
        now = Snapshot(self.model)
        if same := now.token == self._snapshot.token:
            self._snapshot = now
        return same


def cache_of(model: keras.Layer) -> ModelCache:
    """The model's cache; a new one if anything that can be seen from the model has changed."""
    cache = vars(model).get(CACHE_ATTRIBUTE)
    if cache is None or cache.model is not model or not cache.is_current():
        cache = vars(model)[CACHE_ATTRIBUTE] = ModelCache(model)
    return cache


def function_key(function: object, model: keras.Layer) -> Hashable | None:
    """Identifies what `function` computes, without keeping it. `None` if that cannot be seen."""
    snapshot = Snapshot(function, set(map(id, [*all_layers(model), *model.variables])))
    return None if snapshot.opaque else snapshot.token


def once_per_structure(model: keras.Layer, key: Hashable, make: Callable[[], Entry]) -> Entry:
    """For what is asked in every eager step: only other layers, flags or functions count as change.

    A counter or a log that a layer keeps would otherwise have it made again each time.
    """
    structure = [
        (id(layer), name, getattr(value, "__code__", value))
        for layer in all_layers(model)
        for name, value in [
            ("name", layer.name),
            *settings_of(layer, (bool, str, types.FunctionType)),
        ]
    ]
    kept = vars(model).get(TRIALS_ATTRIBUTE)
    if kept is None or kept.structure != structure:
        kept = vars(model)[TRIALS_ATTRIBUTE] = _Trials(structure, {})
    if key not in kept.entries:
        kept.entries[key] = make()
    return kept.entries[key]


@dataclasses.dataclass
class _Trials:
    structure: Sequence[Hashable]
    entries: dict[Hashable, Any]
