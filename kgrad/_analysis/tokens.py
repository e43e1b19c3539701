"""Compare the tokens of two snapshots, and name the values in which they differ."""

from collections.abc import Hashable, Iterator
from typing import Any, TypeAlias

#: The names and positions that lead from the roots of a snapshot to one value.
Path: TypeAlias = tuple[str | int, ...]
_ABSENT: Any = object()


class Fields(tuple[tuple[str, Hashable], ...]):
    """The token of several values, as pairs of a name and a token."""


def name_of(path: Path) -> str:
    """The path as the user would write it, such as `self.beta`, or else as `dense_1.units`."""
    names = [name for name in path if isinstance(name, str)]
    # A method's own `self` says more than the way by which the method was found.
    names = names[max((at for at, name in enumerate(names) if name == "self"), default=0) :]
    layers = [at for at, name in enumerate(names) if name.startswith("<")]
    if layers and any(name.startswith("_") for name in names[: layers[-1]]):
        names = [names[layers[-1]][1:-1], *names[layers[-1] + 1 :]]
    return ".".join(name for name in names if not name.startswith("<")).replace(".[", "[")


def differences(old: Any, new: Any, path: Path) -> Iterator[Path]:
    if old == new:
        return
    if isinstance(old, Fields) and isinstance(new, Fields):
        before, after = dict(old), dict(new)
        for name in before | after:
            yield from differences(
                before.get(name, _ABSENT), after.get(name, _ABSENT), (*path, name)
            )
    elif isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        for position, pair in enumerate(zip(old, new)):
            yield from differences(*pair, (*path, position))
    else:
        yield path
