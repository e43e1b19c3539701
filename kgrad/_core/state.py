"""Run a model while leaving its state as it was."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import keras

from kgrad._backend import Tensor, devices, native
from kgrad._backend.interface import Program
from kgrad._backend.keras_internals import made_trainable
from kgrad._backend.keras_scopes import Scope
from kgrad._core.passes import running
from kgrad._core.structures import leaves_of, map_present, replace_leaves
from kgrad._core.types import Structure

#: Makes a context in which the framework's own generator repeats the same draws.
Randomness: TypeAlias = Callable[[], contextlib.AbstractContextManager[Any]]


def frozen_randomness() -> Randomness:
    """Capture the next draws of the framework's generator, unless the code is known to use none."""
    return contextlib.nullcontext if running.draws_nothing else native.freeze_randomness()


@contextlib.contextmanager
def isolated(
    values: Iterable[tuple[keras.Variable, Tensor]] = (), randomness: Randomness | None = None
) -> Iterator[Scope]:
    """Drop whatever the body assigns, adds to the losses or draws at random.

    Variables read as in `values`. `randomness` is from an earlier `frozen_randomness`.
    """
    with Scope(values) as scope, (randomness or frozen_randomness())():
        yield scope


def present_state(model: keras.Layer) -> list[tuple[keras.Variable, Tensor]]:
    """Copies of the model's state, for a pass that is pulled back after the originals change."""
    return present_values(model.non_trainable_variables, model)


def present_values(
    variables: Iterable[keras.Variable], owner: keras.Layer | None, assigned: Container[int] = ()
) -> list[tuple[keras.Variable, Tensor]]:
    """Values that a later assignment leaves alone.

    The frozen weights of `owner` may be large, and are copied only if their ids are `assigned`.
    """
    weights = set() if owner is None else set(map(id, made_trainable(owner)))
    return [
        (v, native.read(v, is_constant=id(v) in weights and id(v) not in assigned))
        for v in variables
    ]


def run_program(
    program: Program,
    function: Callable[[Structure], Structure],
    variables: Sequence[keras.Variable],
    arrays: Structure,
) -> Structure:
    """`function(arrays)` through `program`. Nested arrays go in and come out; no state changes."""
    return start_program(program, function, variables, arrays)()


def start_program(
    program: Program,
    function: Callable[[Structure], Structure],
    variables: Sequence[keras.Variable],
    arrays: Structure,
) -> Callable[[], Structure]:
    """The same without waiting for the device. It returns a function that fetches the result."""
    leaves = leaves_of(arrays)
    given = [position for position, leaf in enumerate(leaves) if leaf is not None]

    def of_leaves(tensors: list[Tensor]) -> Structure:
        with frozen_randomness()():
            return function(replace_leaves(arrays, given, tensors))

    with native.reading(variables):
        result = program(of_leaves, variables, [leaves[position] for position in given])
        copies = map_present(lambda tensor: devices.start_copy(tensor, native.to_numpy), result)
    return lambda: map_present(lambda finish: finish(), copies)
