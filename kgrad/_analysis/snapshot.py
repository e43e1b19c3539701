"""The Python values that tracing a model or a function would freeze into a program."""

import argparse
import collections
import contextlib
import dis
import enum
import functools
import inspect
import itertools
import operator
import sys
import types
import zlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops

from kgrad._backend import native
from kgrad._backend.keras_internals import BOOKKEEPING, REMAT_MODE, UNFUSED
from kgrad._core import attachments
from kgrad._core.taps import untapped

#: The positions that lead to a part of a snapshot's nested token.
Path: TypeAlias = tuple[int, ...]
_IGNORED = {*BOOKKEEPING, *UNFUSED, REMAT_MODE, attachments.ATTRIBUTE, "_modules"}
_LIBRARIES = {
    *("keras", "keras_hub", "kgrad", "tensorflow", "jax", "jaxlib", "torch", "ml_dtypes"),
    *("numpy", "scipy", "pandas", "matplotlib", "google", "tokenizers", *sys.stdlib_module_names),
}
_PLAIN = (str, bytes, int, type(None), range, enum.Enum, np.dtype)
_BY_REPR = (float, complex, slice, np.generic)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, keras.Loss, keras.DTypePolicy)
_GAP = (object(),)


class Snapshot:
    """Everything that can be seen from `root`: attributes, containers, closures and globals.

    Two snapshots with equal `token`s describe the same computation. Without `owned`, an object that
    cannot be looked into counts by identity, and the snapshot keeps it alive. With `owned`, only
    the objects with those ids do, and any other makes the snapshot `opaque`.
    """

    def __init__(self, root: object, owned: Collection[int] | None = None) -> None:
        self.opaque = False
        self._owned = owned
        self._seen: dict[int, tuple[int, object]] = {}
        self._views: list[Iterable[Any]] = []
        self._arrays: list[tuple[np.ndarray, int]] = []
        self._settings = _global_settings()
        try:
            self.token: Hashable = self._settings, self._walk(root)
        except RecursionError:
            self.token, self.opaque = object(), True
        self._items = list(itertools.chain.from_iterable(self._views))

    def is_untouched(self) -> bool:
        """A fast test that nothing was assigned. If it fails, a new token may still be equal."""
        items = list(itertools.chain.from_iterable(self._views))
        return (
            len(items) == len(self._items)
            and all(map(operator.is_, items, self._items))
            and all(_checksum(array) == checksum for array, checksum in self._arrays)
            and self._settings == _global_settings()
            and not self.opaque
        )

    def changes_since(self, earlier: "Snapshot") -> set[Path]:
        """The innermost parts in which the two tokens differ."""
        return set(_differences(earlier.token, self.token, ()))

    def tensors(self) -> list[Any]:
        """The variables and tensors that were seen. The token does not hold their values."""
        seen = (value for _, value in self._seen.values())
        return [each for each in seen if isinstance(each, keras.Variable) or ops.is_tensor(each)]

    def _walk(self, value: Any) -> Hashable:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, _BY_REPR):
            return repr(value), None
        if id(value) in self._seen:
            # Objects in a model are known by id, so that a growing log does not renumber those
            # after it.
            return "again", id(value) if self._owned is None else self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, keras.Layer):
            return self._layer(value)
        if type(value) in (dict, collections.OrderedDict):  # Their own views are live, and faster.
            return self._all(value.keys()), self._all(value.values())
        if isinstance(value, Mapping):
            return self._all(_Live(value.keys)), self._all(_Live(value.values))
        if isinstance(value, list | tuple | set | frozenset | collections.deque):
            return self._all(value)
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return self._all(_Live(lambda: value.flat))
        if isinstance(value, np.ndarray):
            self._arrays.append((value, _checksum(value)))
            return value.shape, value.dtype, self._arrays[-1][1]
        if isinstance(value, type):
            return self._class(value)
        if callable(value) and (token := self._callable(value)) is not None:
            return token
        return self._object(value)

    def _all(self, view: Iterable[Any]) -> Hashable:
        self._views += [view, _GAP]
        return tuple(map(self._walk, list(view)))

    def _attributes(
        self, attributes: Mapping[str, Any], wanted: Callable[[str, Any], bool]
    ) -> Hashable:
        self._views += [attributes.values(), _GAP]
        pairs = [
            (name, untapped(value) if inspect.isfunction(value) else value)
            for name, value in list(attributes.items())
        ]
        return tuple((name, self._walk(value)) for name, value in pairs if wanted(name, value))

    def _layer(self, layer: keras.Layer) -> Hashable:
        def wanted(name: str, value: Any) -> bool:
            own_method = inspect.ismethod(value) and value.__func__ is getattr(
                type(layer), name, None
            )
            return name not in _IGNORED and not name.startswith("_self_") and not own_method

        if self._owned is not None:
            return self._identity(layer)
        # torch keeps sublayers, and some of the bookkeeping, in a dict of their own.
        held = [
            self._attributes(each, wanted)
            for each in (vars(layer), vars(layer).get("_modules", {}))
        ]
        return id(layer), self._walk(type(layer)), *held

    def _class(self, kind: type) -> Hashable:
        def wanted(name: str, value: Any) -> bool:
            return not name.startswith(("__", "_abc_")) or inspect.isfunction(value)

        return tuple(
            base if _is_library(base.__module__) else self._attributes(vars(base), wanted)
            for base in kind.__mro__
        )

    def _callable(self, value: Any) -> Hashable:
        if inspect.ismethod(value):
            return self._all((value.__func__, value.__self__))
        if isinstance(value, functools.partial):
            return self._all((value.func, value.args, value.keywords))
        if inspect.isbuiltin(value) and not isinstance(value.__self__, types.ModuleType | None):
            return value.__name__, self._walk(value.__self__)
        module, name = (str(getattr(value, key, "")) for key in ("__module__", "__name__"))
        if isinstance(value, np.ufunc) or (
            _is_library(module) and getattr(sys.modules.get(module), name, None) is value
        ):
            return module, name, id(value)
        if not inspect.isfunction(value):  # A compiled function says what it wraps.
            wraps = _is_library(type(value).__module__) and hasattr(value, "__wrapped__")
            return (type(value).__name__, self._walk(value.__wrapped__)) if wraps else None
        return value.__code__, self._all(_Live(functools.partial(_captured, value)))

    def _object(self, value: Any) -> Hashable:
        kind = type(value)
        if isinstance(value, types.ModuleType):
            return value.__name__  # `_captured` looks inside the user's own.
        if isinstance(value, staticmethod | classmethod):
            return self._walk(value.__func__)
        if isinstance(value, property):
            return self._walk(value.fget)
        if inspect.ismemberdescriptor(value):
            return value.__name__
        if isinstance(value, _NAMESPACES) or not _is_library(kind.__module__):
            slots = [
                slot
                for base in kind.__mro__
                for slot in vars(base).values()
                if inspect.ismemberdescriptor(slot)
            ]
            if hasattr(value, "__dict__") or slots:
                held = _Live(
                    lambda: [
                        getattr(value, s.__name__, None) for s in slots if s.__name__[:2] != "__"
                    ]
                )
                attributes = self._attributes(getattr(value, "__dict__", {}), lambda *_: True)
                return self._walk(kind), attributes, self._all(held)
        if kind.__module__.startswith("pandas") and hasattr(value, "to_numpy"):
            # A change to this object cannot be seen cheaply, so it is always read again.
            self._views.append(_Live(lambda: [object()]))
            return self._walk(value.to_numpy())
        is_tensor = self._owned is not None and ops.is_tensor(value)
        if is_tensor and (array := native.values_of(value)) is not None:
            return self._walk(array)
        return self._identity(value)

    def _identity(self, value: object) -> Hashable:
        self.opaque |= self._owned is not None and id(value) not in self._owned
        return "id", id(value)


class _Live:
    """Iterates over what `read` returns at that time."""

    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())


def _differences(old: Hashable, new: Hashable, path: Path) -> Iterator[Path]:
    if old == new:
        return
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        for position, pair in enumerate(zip(old, new)):
            yield from _differences(*pair, (*path, position))
    else:
        yield path


def _captured(function: types.FunctionType) -> Iterator[Any]:
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    values = []
    for cell in function.__closure__ or ():
        # A cell raises if its variable has not been assigned yet.
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    global_names, names = _names(function.__code__)
    if not _is_library(function.__globals__.get("__name__", "")):
        values += [function.__globals__.get(name) for name in global_names]
    modules = set()
    for value in values:
        yield value
        own = isinstance(value, types.ModuleType) and not _is_library(value.__name__)
        if own and value not in modules:
            modules.add(value)
            values += [vars(value).get(name) for name in names]


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that `code` and the functions inside it read, and all the names that they use."""
    inner = [_names(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    read = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return (
        sorted({*read, *(name for each in inner for name in each[0])}),
        sorted({*code.co_names, *(name for each in inner for name in each[1])}),
    )


def _is_library(module: str) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view("uint8").data)


def _global_settings() -> Hashable:
    return keras.config.floatx(), keras.config.image_data_format(), keras.config.epsilon()
