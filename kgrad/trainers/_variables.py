"""What a step does to variables, seen from outside: what it reads, and what it assigns."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from kgrad._backend import Tensor, native, steps
from kgrad._backend.keras_internals import backend_ops
from kgrad._backend.keras_scopes import in_stateless_scope, stored_value
from kgrad._backend.patches import Patches, Table
from kgrad._backend.shared_setting import replaced
from kgrad._core.passes import running


@dataclasses.dataclass
class Uses:
    """Each of these is by the id of the variable."""

    assigned: dict[int, keras.Variable] = dataclasses.field(default_factory=dict)
    #: The variables whose storage the step may still hold as a value.
    lent: set[int] = dataclasses.field(default_factory=set)
    #: The values before the step, on the host, if an error is to undo it.
    originals: dict[int, tuple[keras.Variable, np.ndarray]] | None = None


class _Watched(threading.local):
    #: `None` outside a step, and while Keras changes variables on the step's behalf.
    uses: Uses | None = None
    reads: dict[int, keras.Variable]


_watched = _Watched()


@contextlib.contextmanager
def watching(undoes_errors: bool) -> Iterator[Uses]:
    """A context for a step, in which a value that was read outlasts a change of its variable."""
    uses = Uses(originals={} if undoes_errors else None)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(_undo, uses)
        with _patches.applied(), replaced(_watched, "uses", uses):
            yield uses
        on_failure.pop_all()


def changing(variables: Iterable[keras.Variable]) -> contextlib.AbstractContextManager[None]:
    """A context for Keras's code that changes these variables in place."""
    uses = _watched.uses
    if uses is not None and (uses.lent or uses.originals is not None):
        with replaced(_watched, "uses", None):
            for variable in variables:
                if id(variable) in uses.lent:
                    uses.lent.remove(id(variable))
                    steps.reclaim(stored_value(variable))
                # On JAX, a `predict` inside the step uses arrays up and assigns their equals.
                has_value = not steps.is_tracing() and not native.is_lent(variable)
                if uses.originals is not None and id(variable) not in uses.originals and has_value:
                    uses.originals[id(variable)] = variable, np.array(variable.numpy())
    return replaced(_watched, "uses", None)


@contextlib.contextmanager
def noting_reads(reads: dict[int, keras.Variable]) -> Iterator[None]:
    """A context that adds each variable that is read to `reads`, by id."""
    with _reading.applied(), replaced(_watched, "reads", reads):
        yield


def _noted_value(original: Any, variable: keras.Variable) -> Tensor:
    _watched.reads[id(variable)] = variable
    return original(variable)


_reading = Patches({(keras.Variable, "value"): _noted_value})


def note_assignments(variables: Iterable[keras.Variable]) -> None:
    """Count these among what the step assigns, though it has not done so in this run."""
    if _watched.uses is not None:
        _watched.uses.assigned.update((id(variable), variable) for variable in variables)


def is_changing() -> bool:
    return _watched.uses is None


def _undo(uses: Uses) -> None:
    for variable, value in (uses.originals or {}).values():
        variable.assign(value)


def _lends() -> bool:
    # A pass follows the variables themselves, and changes none before it ends.
    return _watched.uses is not None and not running.traces and not in_stateless_scope()


def _value(original: Any, variable: keras.Variable) -> Tensor:
    value = original(variable)
    if _watched.uses is None or not _lends() or value is not stored_value(variable):
        return value
    _watched.uses.lent.add(id(variable))
    return steps.lend(value)


def _convert(original: Any, x: Any, *args: Any, **kwargs: Any) -> Tensor:
    """On TensorFlow, Keras would return the variable itself."""
    return original(x.value if isinstance(x, keras.Variable) and _lends() else x, *args, **kwargs)


def _assign(original: Any, variable: keras.Variable, value: Any) -> Tensor:
    if _watched.uses is None or in_stateless_scope():
        return original(variable, value)
    _watched.uses.assigned[id(variable)] = variable
    with changing([variable]):
        return original(variable, value)


def _handle(original: Any, variable: keras.Variable) -> Any:
    with changing([]):
        return original(variable)


def _table() -> Table:
    table: dict[tuple[Any, str], Any] = {
        (keras.Variable, "value"): _value,
        (keras.Variable, "assign"): _assign,
    }
    if steps.watches_variables:
        table |= {
            (keras.Variable, "handle"): _handle,
            (backend_ops("core"), "convert_to_tensor"): _convert,
        }
    return table


_patches = Patches(_table)
