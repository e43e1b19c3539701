"""Keep what was compiled from some Python state for as long as that state holds."""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

import keras

from kgrad._analysis.cache import Clearable
from kgrad._analysis.snapshot import Snapshot
from kgrad._analysis.tokens import name_of

Compiled = TypeVar("Compiled")
Roots = Callable[[], Mapping[str, object]]
#: How many sets of shapes and arguments are kept, and how many states for each.
_MAX_KEYS, _MAX_STATES = 32, 4
#: A value that has forced this many traces is named in a warning.
_TRACES_TO_WARN = 5


@dataclasses.dataclass
class _Version(Generic[Compiled]):
    snapshot: Snapshot
    compiled: Compiled


class Following(Clearable, Generic[Compiled]):
    """What was compiled for the most recent states. `what` names the code in a warning."""

    def __init__(self, what: str) -> None:
        super().__init__()
        self._what = what
        self._versions: collections.OrderedDict[Hashable, list[_Version[Compiled]]]
        self._versions = collections.OrderedDict()
        self._traces = collections.Counter[str]()

    def get(self, roots: Roots, make: Callable[[], Compiled], key: Hashable = ()) -> Compiled:
        """What `make` gave when `roots()` were as now. It may build them, or fill their caches."""
        versions = self._versions.setdefault(key, [])
        self._versions.move_to_end(key)
        if len(self._versions) > _MAX_KEYS:
            self._versions.popitem(last=False)
        if versions and versions[0].snapshot.is_untouched():
            return versions[0].compiled
        if not (versions and _move_to_front(versions, Snapshot(roots()))):
            compiled, now = make(), Snapshot(roots())
            if not _move_to_front(versions, now):
                if versions:
                    self.blame(set(map(name_of, now.changes_since(versions[0].snapshot))))
                versions[:] = [_Version(now, compiled), *versions[: _MAX_STATES - 1]]
        return versions[0].compiled

    def accept_own_changes(self, roots: Roots) -> None:
        """To be called after the first real run of code without a key, which may build more."""
        for version in self._versions.get((), [])[:1]:
            if not version.snapshot.is_untouched():
                version.snapshot = Snapshot(roots())

    def blame(self, names: set[str]) -> None:
        """Note that a change of these values has forced a new trace."""
        self._traces.update(names)
        if repeated := sorted(name for name in names if self._traces[name] == _TRACES_TO_WARN):
            warnings.warn(
                f"{self._what} was traced again for each of {_TRACES_TO_WARN} changes of "
                f"`{repeated[0]}`, which is right but slow. Keep a number that changes in a "
                "`keras.Variable`, and change it with `assign`: that needs no new trace.",
                RuntimeWarning,
                stacklevel=2,
            )

    def layers(self) -> list[keras.Layer]:
        versions = (version for each in list(self._versions.values()) for version in each)
        return [layer for version in versions for layer in version.snapshot.found(keras.Layer)]

    def expire(self) -> None:
        self._versions.clear()


def _move_to_front(versions: list[_Version[Compiled]], now: Snapshot) -> bool:
    for at, version in enumerate(versions):
        if version.snapshot.token == now.token:
            version.snapshot = now
            versions.insert(0, versions.pop(at))
            return True
    return False
