"""Which names a piece of Python code can read, judged from its bytecode."""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import NamedTuple

_LIBRARIES = {
    *("keras", "keras_hub", "kgrad", "tensorflow", "jax", "jaxlib", "torch", "ml_dtypes"),
    *("numpy", "scipy", "pandas", "matplotlib", "google", "tokenizers", *sys.stdlib_module_names),
}
#: Code that uses one of these can read an attribute without naming it.
READS_ANY_NAME = frozenset(
    {"getattr", "vars", "__dict__", "__getattribute__", "attrgetter", "asdict", "astuple"}
    | {"replace", "deepcopy", "model_dump"}
)
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_GLOBAL", "IMPORT_FROM")
_FRAMEWORKS = ("keras", "tf", "tensorflow", "jax")


class Reads(NamedTuple):
    """What a function, and the functions inside it, read."""

    globals: tuple[str, ...]
    #: Its globals and attributes, and its strings, which `hasattr` may take for names.
    names: frozenset[str]
    #: Whether it may draw from the global generator of Python or NumPy, by way of an attribute.
    may_draw: bool


@functools.lru_cache(4096)
def reads_of(code: types.CodeType) -> Reads:
    inner = [reads_of(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    steps = list(dis.get_instructions(code))
    names = {step.argval for step in steps if step.opname in _LOADS}
    # Code that freezes a layer changes which weights its own later lines train.
    names.update({"trainable"}.intersection(code.co_names))
    for constant in code.co_consts:
        listed = constant if isinstance(constant, tuple | frozenset) else [constant]
        names.update(each for each in listed if isinstance(each, str) and each.isidentifier())
    own_globals = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    # A global that is called `random` may be Keras's, so only its value can tell.
    may_draw = "rvs" in names or any(
        step.argval == "random" and step.opname != "LOAD_GLOBAL" and last.argval not in _FRAMEWORKS
        for last, step in zip(steps, steps[1:])
    )
    return Reads(
        tuple(sorted(own_globals.union(*(each.globals for each in inner)))),
        frozenset(names.union(*(each.names for each in inner))),
        may_draw or any(each.may_draw for each in inner),
    )


def is_library(module: object) -> bool:
    """Whether the module of that name is one whose globals never change."""
    return str(module).partition(".")[0] in _LIBRARIES


def library_names(kind: type) -> frozenset[str]:
    """The attributes that the library classes among the bases of `kind` know of."""
    return _names_in(tuple(base for base in kind.__mro__ if is_library(base.__module__)))


@functools.lru_cache(1024)
def _names_in(bases: tuple[type, ...]) -> frozenset[str]:
    if len(bases) > 1:
        return _names_in(bases[:1]) | _names_in(bases[1:])
    names = set(vars(bases[0]))
    for member in vars(bases[0]).values():
        for code in _codes(member):
            names.update(code.co_names, (each for each in code.co_consts if isinstance(each, str)))
    return frozenset(names)


def _codes(member: object) -> Iterator[types.CodeType]:
    if isinstance(member, property):
        yield from _codes(member.fget)
    elif inspect.isfunction(member):
        yield from _codes(member.__code__)
        yield from _codes(getattr(member, "__wrapped__", None))
    elif isinstance(member, types.CodeType):
        yield member
        for constant in member.co_consts:
            yield from _codes(constant)
