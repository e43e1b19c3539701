"""The Python values that tracing a model or a function would freeze into a program."""

import argparse
import collections
import contextlib
import enum
import functools
import inspect
import itertools
import operator
import random
import sys
import types
import zlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kgrad._analysis.reachable import READS_ANY_NAME, is_library, library_names, reads_of
from kgrad._analysis.tokens import Fields, Path, differences
from kgrad._backend import native
from kgrad._backend.keras_internals import BOOKKEEPING, REMAT_MODE, UNFUSED
from kgrad._core import attachments
from kgrad._core.taps import untapped

_IGNORED = {*BOOKKEEPING, *UNFUSED, REMAT_MODE, attachments.ATTRIBUTE, "_modules"}
_PLAIN = (str, bytes, int, type(None), range, enum.Enum, np.dtype)
_BY_REPR = (float, complex, slice, np.generic)
#: These keep records of their own use, which are left out.
_OF_KERAS = (keras.Layer, keras.Loss, keras.Optimizer, keras.Metric)
#: The libraries' objects whose attributes are settings. Their others count by identity.
_SETTINGS = (
    *(types.SimpleNamespace, argparse.Namespace, keras.DTypePolicy, keras.Loss, keras.Optimizer),
    *(keras.Regularizer, keras.constraints.Constraint),
    keras.optimizers.schedules.LearningRateSchedule,
)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
#: No step calls these methods of an object that is built.
_NOT_CALLED = {"__init__", "__post_init__", "__repr__", "__eq__", "__hash__", "build"}
_MAKES_WEIGHTS = {"add_weight", "Variable", "Sequential", "Model", "clone_model"}
_MAKES_WEIGHTS.update(name for name in dir(keras.layers) if name[0].isupper())


class Place(NamedTuple):
    """A container or a cell that the user's code can change."""

    container: Any
    #: The keys that the code reads, if `container` holds attributes or globals.
    keys: Collection[str] | None
    #: The layer, loss or optimizer that holds it, if that was not built.
    unbuilt_owner: Any


class Snapshot:
    """What code can read from the `roots`: attributes, containers, closures and globals.

    Two snapshots with equal `token`s describe the same computation. An attribute counts if the
    code that was reached names it, so a log that only a callback fills makes no step stale. A query
    can afford to count `every_attribute`.

    Without `owned`, an object that cannot be looked into counts by identity, and the snapshot keeps
    it alive. With `owned`, only the objects with those ids do, and any other makes it `opaque`.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        owned: Collection[int] | None = None,
        every_attribute: bool = False,
    ) -> None:
        self._every_attribute = every_attribute
        self._owned, self._settings = owned, _global_settings()
        #: The names that the user's code reads.
        self.names: set[str] = set(roots)
        #: Whether any of the user's code was reached, and whether that may use a global generator.
        self.has_user_code = self.may_draw = self._reads_any_name = False
        self._walk_all(roots)
        # Code that was reached later may read what was skipped.
        while any(map(self.is_read, self._skipped)) or self._unnamed & self.names:
            self._walk_all(roots)
        self._items = self._present_items()

    def is_untouched(self) -> bool:
        """A fast test that nothing was assigned. If it fails, a new token may still be equal."""
        try:
            items = self._present_items()
        except ValueError:  # A variable of a closure was deleted.
            return False
        return (
            len(items) == len(self._items)
            and all(map(operator.is_, items, self._items))
            and list(map(len, self._sized)) == self._sizes
            and all(_checksum(array) == checksum for array, checksum in self._arrays)
            and self._settings == _global_settings()
            and not self.opaque
        )

    def changes_since(self, earlier: "Snapshot") -> set[Path]:
        """The innermost parts in which the two tokens differ."""
        return set(differences(earlier.token, self.token, ()))

    def found(self, kind: Any) -> list[Any]:
        """The objects of that kind that were seen."""
        return [value for _, value in self._seen.values() if isinstance(value, kind)]

    def tensors(self) -> list[Any]:
        """The variables and tensors that were seen. The token does not hold their values."""
        return [x for x in self.found(object) if isinstance(x, keras.Variable) or ops.is_tensor(x)]

    @property
    def may_vary(self) -> bool:
        """Whether the code may get other numbers from Python at each call."""
        has_source = not self.names.isdisjoint({"default_rng", "next", "time"})
        return self.may_draw or has_source or bool(self.generators())

    def may_make_weights(self) -> bool:
        """Whether the user's code names a class of layers, or another way to make a variable."""
        own = {kind.__name__ for kind in self.found(type) if issubclass(kind, keras.Layer)}
        return not self.names.isdisjoint({*own, *_MAKES_WEIGHTS})

    def generators(self) -> list[Any]:
        """Python's and NumPy's generators that were seen. The token does not hold their states."""
        return self.found(_GENERATORS)

    def _walk_all(self, roots: Mapping[str, object]) -> None:
        self.opaque, self.places = False, list[Place]()
        self._seen: dict[int, tuple[int, object]] = {}
        self._skipped, self._unnamed = set[str](), set[str]()
        self._unbuilt_owner: Any = None
        # These are read again for each step, so they are laid out for loops that run in C.
        self._views: list[Iterable[Any]] = []
        self._entries: tuple[list[dict[str, Any]], list[str]] = [], []
        self._members: tuple[list[Any], list[str]] = [], []
        self._sized: list[Any] = []
        self._arrays: list[tuple[np.ndarray, int]] = []
        try:
            settings = "keras.config", self._settings
            self.token: Hashable = Fields([settings, *self._fields(roots.items())])
        except RecursionError:
            self.token, self.opaque, self._skipped, self._unnamed = object(), True, set(), set()
        self._sizes = list(map(len, self._sized))

    def _present_items(self) -> list[Any]:
        return [
            *itertools.chain.from_iterable(self._views),
            *map(dict.get, *self._entries),
            *map(getattr, *self._members, itertools.repeat(None)),
        ]

    def is_read(self, name: str) -> bool:
        """Whether the user's code may read an attribute of that name."""
        return name in self.names or self._reads_any_name

    def _walk(self, value: Any) -> Hashable:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, _BY_REPR):
            return repr(value), None
        if native.is_traced(value):
            return "left by a trace", None  # It has no value that a later trace could read.
        if id(value) in self._seen:
            # Objects in a model are known by id, so that a growing log does not renumber those
            # after it.
            return "again", id(value) if self._owned is None else self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, keras.Variable):
            return self._identity(value), self._member(value, "trainable")
        if isinstance(value, keras.Layer):
            return self._instance(value) if self._owned is None else self._identity(value)
        if isinstance(value, Mapping | list | tuple | set | frozenset | collections.deque):
            return self._container(value)
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, type):
            return self._class(value)
        if callable(value) and (token := self._callable(value)) is not None:
            return token
        return self._object(value)

    def _fields(self, pairs: Iterable[tuple[str, Any]]) -> Fields:
        return Fields((name, self._walk(value)) for name, value in pairs)

    def _member(self, owner: Any, name: str) -> Fields:
        self._members[0].append(owner)
        self._members[1].append(name)
        return self._fields([(name, getattr(owner, name, None))])

    def _lookups(self, namespace: dict[str, Any], names: Collection[str]) -> Fields:
        self._entries[0].extend([namespace] * len(names))
        self._entries[1].extend(names)
        pairs = [(name, namespace[name]) for name in names if name in namespace]
        return self._fields((n, untapped(v) if inspect.isfunction(v) else v) for n, v in pairs)

    def _container(self, value: Any) -> Hashable:
        if not isinstance(value, tuple | frozenset):
            self._sized.append(value)
            self.places.append(Place(value, None, self._unbuilt_owner))
            self._views.append(value)
        if not isinstance(value, Mapping):
            return tuple(map(self._walk, list(value)))
        # The views of a plain dict are live, and faster.
        is_plain = type(value) in (dict, collections.OrderedDict)
        self._views.append(value.values() if is_plain else _Live(value.values))
        keys = tuple(map(self._walk, list(value)))
        names = (f"[{key if isinstance(key, _PLAIN) else at!r}]" for at, key in enumerate(value))
        return keys, self._fields(zip(list(names), list(value.values())))

    def _array(self, array: np.ndarray) -> Hashable:
        self.places.append(Place(array, None, self._unbuilt_owner))
        if array.dtype.hasobject:
            self._views.append(_Live(lambda: array.flat))
            return tuple(map(self._walk, array.flat))
        self._arrays.append((array, _checksum(array)))
        return array.shape, array.dtype, self._arrays[-1][1]

    def _wanted(self, names: Iterable[str], is_known: Callable[[str], bool]) -> list[str]:
        """Those that a library knows, or that the user's code reads."""
        wanted = {name: is_known(name) or self.is_read(name) for name in names}
        self._skipped.update(name for name in wanted if not wanted[name])
        return list(filter(wanted.get, wanted))

    def _instance(self, value: Any) -> Hashable:
        kind, known = type(value), library_names(type(value))
        is_stock, outer = is_library(kind.__module__), self._unbuilt_owner
        if isinstance(value, _OF_KERAS):
            self._unbuilt_owner = None if getattr(value, "built", True) else value
        of_class, fields = self._walk(kind), list[tuple[str, Hashable]]()
        attributes = getattr(value, "__dict__", {})
        # torch keeps sublayers, and some of the bookkeeping, in a dict of their own.
        for held in (attributes, *filter(None, [attributes.get("_modules")])):
            names = [name for name in held if not _is_bookkeeping(value, name, held[name])]
            if not self._every_attribute:
                names = self._wanted(names, lambda n: n in known or (is_stock and n[:1] == "_"))
            names.sort(key=lambda name: name[:1] == "_")  # Errors then name a public route.
            self._sized.append(held)
            self.places.append(Place(held, self.names, self._unbuilt_owner))
            fields += self._lookups(held, names)
        members = (name for base in kind.__mro__ for name in _slots(base))
        for name in self._wanted(members, lambda _: self._every_attribute):
            fields += self._member(value, name)
        self._unbuilt_owner = outer
        if not isinstance(value, keras.Layer):
            return of_class, Fields(fields)
        return id(value), of_class, Fields([(f"<{value.name}>", Fields(fields))])

    def _class(self, kind: type) -> Hashable:
        known = library_names(kind)
        # Keras and kgrad call methods of a layer that `Layer` does not name, such as a cell's.
        is_layer = issubclass(kind, keras.Layer) and not issubclass(kind, keras.Model)

        def of(base: type) -> Hashable:
            held = vars(base)

            def is_known(name: str) -> bool:
                is_special = name.startswith("__") and inspect.isfunction(held[name])
                return is_special or is_layer or self._every_attribute or name in known

            names = (n for n in held if not n.startswith(("__", "_abc_")) or callable(held[n]))
            wanted = self._wanted((name for name in names if name not in _NOT_CALLED), is_known)
            self._views.append(held.values())
            self.places.append(Place(base, self.names, None))
            return self._fields([(name, held[name]) for name in wanted])

        return tuple(base if is_library(base.__module__) else of(base) for base in kind.__mro__)

    def _callable(self, value: Any) -> Hashable:
        if inspect.ismethod(value):
            return self._walk(value.__func__), self._fields([("self", value.__self__)])
        if isinstance(value, functools.partial):
            return self._walk((value.func, value.args, value.keywords))
        if isinstance(getattr(value, "__self__", None), _GENERATORS) or (
            inspect.isbuiltin(value) and not isinstance(value.__self__, types.ModuleType | None)
        ):
            return value.__name__, self._walk(value.__self__)
        module, name = (str(getattr(value, key, "")) for key in ("__module__", "__name__"))
        if isinstance(value, np.ufunc) or (
            is_library(module) and getattr(sys.modules.get(module), name, None) is value
        ):
            return module, name, id(value)
        if inspect.isfunction(value):
            return self._function(value)
        # A compiled function says what it wraps.
        wraps = is_library(type(value).__module__) and hasattr(value, "__wrapped__")
        return (type(value).__name__, self._walk(value.__wrapped__)) if wraps else None

    def _function(self, function: types.FunctionType) -> Hashable:
        code, captured = function.__code__, list[tuple[str, Hashable]]()
        is_users = not is_library(function.__globals__.get("__name__"))
        if is_users:
            reads = reads_of(code)
            self.names.update(reads.names, code.co_freevars)
            self.has_user_code, self.may_draw = True, self.may_draw or reads.may_draw
            self._reads_any_name |= not reads.names.isdisjoint(READS_ANY_NAME)
            self.places.append(Place(function.__globals__, reads.globals, None))
            captured += self._lookups(function.__globals__, reads.globals)
            if vars(function):
                captured += self._lookups(vars(function), self._wanted(vars(function), _never))
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # Its variable has not been assigned yet.
                _ = cell.cell_contents
                self.places += [Place(cell, None, None)] * is_users
                captured.append((name, self._member(cell, "cell_contents")[0][1]))
        defaults = self._walk((function.__defaults__, function.__kwdefaults__))
        return code, defaults, Fields(captured)

    def _object(self, value: Any) -> Hashable:
        kind = type(value)
        if isinstance(value, types.ModuleType):
            if is_library(value.__name__):
                self.may_draw |= value.__name__ in ("random", "numpy.random")
                return value.__name__
            self.places.append(Place(vars(value), self.names, None))
            # Even with `getattr` about, a whole module would lead too far.
            self._unnamed.update(vars(value).keys() - self.names)
            return self._lookups(vars(value), sorted(vars(value).keys() & self.names))
        if isinstance(value, staticmethod | classmethod):
            return self._walk(value.__func__)
        if isinstance(value, property | functools.cached_property):
            return self._walk(value.fget if isinstance(value, property) else value.func)
        if inspect.ismemberdescriptor(value):
            return value.__name__
        if isinstance(value, _SETTINGS) or not is_library(kind.__module__):
            if hasattr(value, "__dict__") or any(map(_slots, kind.__mro__)):
                # An optimizer has variables, so a program serves that one object alone.
                is_stateful = isinstance(value, keras.Optimizer | keras.Metric)
                return self._identity(value) if is_stateful else None, self._instance(value)
        elif kind.__module__.startswith("pandas") and hasattr(value, "to_numpy"):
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


def _is_bookkeeping(owner: object, name: str, value: object) -> bool:
    if not isinstance(owner, _OF_KERAS):
        return False
    if isinstance(owner, keras.Optimizer) and isinstance(value, list | dict):
        # Its slots are many, and only building changes them.
        leaves = keras.tree.flatten(value)
        return is_library(type(owner).__module__) and not any(
            isinstance(leaf, keras.Optimizer) for leaf in leaves
        )
    is_own_method = inspect.ismethod(value) and value.__func__ is getattr(type(owner), name, None)
    return name in _IGNORED or name.startswith("_self_") or is_own_method


def _slots(kind: type) -> list[str]:
    if is_library(kind.__module__):
        return []
    found = filter(inspect.ismemberdescriptor, vars(kind).values())
    return [slot.__name__ for slot in found if not slot.__name__.startswith("__")]


def _never(_: str) -> bool:
    return False


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view("uint8").data)


def _global_settings() -> Hashable:
    return keras.config.floatx(), keras.config.image_data_format(), keras.config.epsilon()
