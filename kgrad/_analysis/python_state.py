"""Put Python state back as it was, after a run that must leave no trace."""

import contextlib
import copy
import functools
import random
import types
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from kgrad._analysis.snapshot import Place, Snapshot
from kgrad._backend.keras_internals import BOOKKEEPING
from kgrad._core.protocols import TakesSteps
from kgrad._structure.layer_tree import all_layers, has_own_build

_STATEFUL = (keras.Variable, keras.Layer, keras.Metric, keras.Optimizer, keras.random.SeedGenerator)


class PythonState:
    """Copies of what the user's code in a snapshot can change."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._known = set(map(id, snapshot.found(_STATEFUL)))
        self._copies = [(place, _contents(place)) for place in snapshot.places]
        # Other threads use the global generators too, so they are left alone without a reason.
        self._generators = [*snapshot.generators(), *[random, np.random] * snapshot.may_draw]
        self._draws = list(map(_state_of, self._generators))
        layers = snapshot.found(keras.Layer) if "trainable" in snapshot.names else []
        # Setting a layer's flag sets those inside it too, so the outer ones go first.
        parts = (part for layer in layers for part in (*all_layers(layer), *layer.weights))
        self._trainable = [(part, part.trainable) for part in parts]

    def has_drawn(self) -> bool:
        """Whether one of Python's or NumPy's generators has moved on."""
        with np.printoptions(threshold=10**6):
            return repr(list(map(_state_of, self._generators))) != repr(self._draws)

    def restore(self) -> None:
        """Undo the changes, except those that belong to building."""
        changed = [
            (place, before)
            for place, before in self._copies
            if not _was_built(place.unbuilt_owner) and not _is_same(_contents(place), before)
        ]
        held = keras.tree.flatten([_values(_contents(place)) for place, _ in changed])
        if any(isinstance(each, _STATEFUL) and id(each) not in self._known for each in held):
            return  # The code has made a layer at its first run, and would make a second one.
        for place, before in changed:
            _put_back(place, before)
        for part, is_trainable in self._trainable:
            if part.trainable != is_trainable:
                part.trainable = is_trainable
        for generator, state in zip(self._generators, self._draws):
            _setter_of(generator)(state)


def _was_built(owner: Any) -> bool:
    # A trainer counts as built once its networks are, which says nothing of its own attributes.
    is_only_holder = isinstance(owner, TakesSteps) and not has_own_build(owner)
    return owner is not None and owner.built and not is_only_holder


def _contents(place: Place) -> Any:
    container = place.container
    if place.keys is not None:
        held = vars(container) if isinstance(container, type) else container
        return {
            key: held[key] for key in list(held) if key in place.keys and key not in BOOKKEEPING
        }
    if isinstance(container, types.CellType):
        with contextlib.suppress(ValueError):
            return [container.cell_contents]
        return []
    if isinstance(container, np.ndarray):
        return container.copy()
    return dict(container) if isinstance(container, Mapping) else list(container)


def _values(contents: Any) -> list[Any]:
    if isinstance(contents, np.ndarray):
        return []
    return list(contents.values()) if isinstance(contents, dict) else contents


def _is_same(now: Any, before: Any) -> bool:
    if isinstance(now, np.ndarray):
        return now.tobytes() == before.tobytes()
    is_same = list(map(id, _values(now))) == list(map(id, _values(before)))
    return is_same and (not isinstance(now, dict) or list(now) == list(before))


def _put_back(place: Place, before: Any) -> None:
    container = place.container
    if isinstance(container, types.CellType):
        container.cell_contents = before[0]
    elif isinstance(container, np.ndarray):
        container[...] = before
    elif isinstance(before, dict):
        is_class, now = isinstance(container, type), _contents(place)
        for key in now.keys() - before.keys():
            delattr(container, key) if is_class else container.pop(key)
        for key, value in before.items():
            if now.get(key) is not value or key not in now:
                setattr(container, key, value) if is_class else container.update({key: value})
    else:
        container.clear()
        container.update(before) if isinstance(container, set) else container.extend(before)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return copy.deepcopy(generator.bit_generator.state)
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _setter_of(generator: Any) -> Callable[[Any], None]:
    if isinstance(generator, np.random.Generator):
        return functools.partial(setattr, generator.bit_generator, "state")
    return generator.setstate if hasattr(generator, "setstate") else generator.set_state
