"""Run code without keeping its effects, to build it or to learn what it uses."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import keras

from kgrad._analysis.following import Roots
from kgrad._analysis.python_state import PythonState
from kgrad._analysis.snapshot import Snapshot
from kgrad._analysis.tokens import name_of
from kgrad._backend import native
from kgrad._backend.keras_scopes import Scope, in_own_scope, outside_scopes
from kgrad._backend.keras_training import deferring_variables
from kgrad._backend.shared_setting import replaced
from kgrad._core.state import isolated
from kgrad._core.structures import to_tensors
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import all_layers, has_own_build


@dataclasses.dataclass(frozen=True)
class DryRun:
    #: It knows which variables were read and assigned.
    scope: Scope
    #: Gives what two runs have in common if they compute the same.
    fingerprint: Callable[[], Hashable]


def dry_run(examine: Callable[[Structure], object], arrays: Structure) -> list[keras.Variable]:
    """Call `examine` for its shapes and Python effects alone. Return the variables that it read."""
    with isolated() as scope:
        tensors = to_tensors(arrays)
        native.trace(examine, tensors) if native.traces_cheaply else examine(tensors)
    return list(scope.reads.values())


def ensure_built(layer: keras.Layer, call: Callable[[], object]) -> None:
    """Build `layer`, if it is not built, by a `call` of which nothing else is kept."""
    if not layer.built:
        with _building_for_real(all_layers(layer)), isolated():
            call()


def rehearse(roots: Roots, run: Callable[[Any], Hashable], arguments: Any) -> Scope:
    """Run code that will then run eagerly, to build it. Python state ends as it began."""
    snapshot = Snapshot(roots())
    state = PythonState(snapshot)
    try:
        with _dry(snapshot) as scope:
            run(arguments)
    finally:
        state.restore()
    return scope


def trace_ahead(roots: Roots, run: Callable[[Any], Hashable], arguments: Any, what: str) -> Scope:
    """Trace code that will then be compiled, to build it, and refuse it if a trace cannot repeat.

    A compiled program runs no Python. So `run` may fill a cache at its first trace, but it must
    compute the same at the next. What it returns counts as part of what it computes.
    """

    def trace(snapshot: Snapshot) -> DryRun:
        results = []
        with _dry(snapshot, keeps_values=False) as scope:
            fingerprint = native.trace(lambda given: results.append(run(given)), arguments)
        return DryRun(scope, lambda: (results[-1], tuple(scope.assignments.items()), fingerprint()))

    start = Snapshot(roots())
    state = PythonState(start)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(lambda: state.restore())
        first = trace(start)
        if start.may_vary or _own_changes(start, roots):
            # That trace may have built layers, and so cannot be compared with another.
            state.restore()
            state = PythonState(start := Snapshot(roots()))
            first = trace(start)
            changed, has_drawn = _own_changes(start, roots), state.has_drawn()
            if start.may_vary or changed:
                between = PythonState(middle := Snapshot(roots()))
                second = trace(middle)
                if has_drawn and between.has_drawn():
                    raise _draws_in_python(what)
                if again := _own_changes(middle, roots):
                    raise _changes_itself(what, again)
                if first.fingerprint() != second.fingerprint():
                    raise _changes_itself(what, changed) if changed else _draws_in_python(what)
        on_failure.pop_all()
    return first.scope


@contextlib.contextmanager
def _dry(snapshot: Snapshot, keeps_values: bool = True) -> Iterator[Scope]:
    owners = snapshot.found(keras.Layer | keras.Optimizer)
    # Other new variables get their values as the scope ends, which is outside the trace.
    with _building_for_real(owners), deferring_variables.applied(), isolated() as scope:
        scope.keeps_values = keeps_values
        yield scope


@contextlib.contextmanager
def _building_for_real(owners: Iterable[Any]) -> Iterator[None]:
    """What a layer or an optimizer assigns in `build` must outlast the scope and the trace."""

    def for_real(build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(build)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not in_own_scope():  # Keras is working out shapes, perhaps on no real device.
                return build(*args, **kwargs)
            with outside_scopes(), native.outside_traces():
                return build(*args, **kwargs)

        return run

    with contextlib.ExitStack() as stack:
        for owner in owners:
            if not owner.built and (isinstance(owner, keras.Optimizer) or has_own_build(owner)):
                stack.enter_context(replaced(owner, "build", for_real(owner.build)))
        yield


def _own_changes(before: Snapshot, roots: Roots) -> list[str]:
    """The names of the values that have changed, among those that the user's code reads."""
    if not before.has_user_code or before.is_untouched():
        return []
    now = Snapshot(roots())
    names = set(map(name_of, now.changes_since(before)))
    return sorted(name for name in names if now.is_read(name.split("[")[0].rpartition(".")[2]))


def _changes_itself(what: str, names: list[str]) -> ValueError:
    return ValueError(
        f"{what} changes `{names[0]}`, but it is compiled, so its Python would run only once. Keep "
        "a counter or a flag in a `keras.Variable`, and branch on it with `keras.ops.cond`. Or "
        "compile the model with `run_eagerly=True`, or leave `jit` out."
    )


def _draws_in_python(what: str) -> ValueError:
    return ValueError(
        f"{what} takes new numbers from Python at each call, as from `np.random` or `random`. It "
        "is compiled, so it would use the first ones for ever. Draw with `keras.random` and a "
        "`keras.random.SeedGenerator`, or pass the numbers in as data. Or compile the model with "
        "`run_eagerly=True`, or leave `jit` out."
    )
