"""Compiled programs, kept per model for as long as the model lives and stays the same."""

import collections
import contextlib
import dataclasses
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import keras

from kgrad._models.layer_tree import all_layers
from kgrad._models.selection import Selection
from kgrad._models.taps import untapped
from kgrad._models.targets import Target

_CAPACITY = 64
# Set by `compile`, `fit` and `predict`; they do not change what a model computes.
_TRAINER_STATE = {
    *("call", "quantized_call", "compiled", "loss", "optimizer", "history", "built"),
    *("train_function", "test_function", "predict_function"),
    *("stop_training", "stop_evaluating", "stop_predicting"),
}
_lock = threading.Lock()
_caches: weakref.WeakKeyDictionary[keras.Layer, "ModelCache"] = weakref.WeakKeyDictionary()


class ModelCache:
    def __init__(self, fingerprint: list[Any]) -> None:
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._fingerprint = fingerprint

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with _lock:
            entry = self._entries.get(key)
        entry = make() if entry is None else entry
        with _lock:
            self._entries[key] = entry
            self._entries.move_to_end(key)
            if len(self._entries) > _CAPACITY:
                self._entries.popitem(last=False)
        return entry

    def settle(self, model: keras.Layer) -> None:
        """Accept what tracing itself did to the model's attributes."""
        self._fingerprint = _fingerprint(model)


def cache_of(model: keras.Layer) -> ModelCache:
    """The model's cache; a new one if layers were added or their settings changed."""
    fingerprint = _fingerprint(model)
    with _lock:
        if model not in _caches or _caches[model]._fingerprint != fingerprint:
            _caches[model] = ModelCache(fingerprint)
        return _caches[model]


def selection_key(selection: Selection) -> Hashable:
    """The selection, with a function as its target known by what it computes, and not kept."""
    if selection.target.function is None:
        return dataclasses.replace(selection, target=Target(selection.target.kind))
    return dataclasses.replace(selection, target=Target()), _function_key(selection.target.function)


def _function_key(function: Any) -> Hashable:
    """Identifies a function together with the Python values that a trace of it would freeze."""
    if not inspect.isfunction(function):
        return object()  # Its state cannot be seen, so it is traced afresh.
    captured = inspect.getclosurevars(function)
    values = [*captured.nonlocals.values(), *captured.globals.values()]
    values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return function.__code__, tuple(map(_captured_key, values))


def _captured_key(value: Any) -> Hashable:
    if isinstance(value, str | int | float | slice | None):
        return repr(value)
    if isinstance(value, list | tuple):
        return tuple(map(_captured_key, value))
    if isinstance(value, types.ModuleType | types.FunctionType | types.BuiltinFunctionType | type):
        return value
    with contextlib.suppress(Exception):
        array = keras.ops.convert_to_numpy(value)
        if array.dtype.kind in "biuf":
            return array.shape, array.dtype.str, array.tobytes()
    return object()


def _fingerprint(model: keras.Layer) -> list[Any]:
    settings = [
        (id(layer), id(layer.dtype_policy), name, _setting(untapped(value)))
        for layer in all_layers(model)
        for name, value in [("trainable", layer.trainable), *list(vars(layer).items())]
        if not name.startswith("_") and name not in _TRAINER_STATE
    ]
    replaced_calls = [id(untapped(vars(layer).get("call"))) for layer in all_layers(model)]
    return [settings, replaced_calls, [id(variable) for variable in model.variables]]


def _setting(value: Any) -> Any:
    return value if isinstance(value, str | int | float | None) else id(value)
