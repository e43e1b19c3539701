"""Run a model while leaving its state as it was."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import keras
from keras import ops

from kgrad._backend import Tensor, native
from kgrad._backend.keras_internals import Scope
from kgrad._core.types import Structure

Result = TypeVar("Result")


class _SideCall(keras.Layer):
    def call(self, inputs: Structure, *, action: Callable[[], None]) -> Structure:
        action()
        return inputs


_side_call = _SideCall(name="side_call", autocast=False, dtype="float32")
_side_call.built = True


@contextlib.contextmanager
def isolated(
    values: Iterable[tuple[keras.Variable, Tensor]] = (),
    randomness: Callable[[], Any] | None = None,
) -> Iterator[Scope]:
    """Drop whatever the body assigns, adds to the losses or draws at random.

    Variables read as in `values`. `randomness` is from `native.freeze_randomness`; now by default.
    """
    with Scope(values) as scope, (randomness or native.freeze_randomness())():
        yield scope


def on_the_side(model: keras.Layer, action: Callable[[], Result]) -> Result:
    """Run `action` isolated, and without clearing the `losses` of the model's last call."""
    results: list[Result] = []
    # Copies, since a training pass may later update these in place.
    state = [(variable, native.read(variable)) for variable in model.non_trainable_variables]
    with isolated(state):
        # The outermost layer of a call clears its `losses`, so another one takes that place.
        _side_call(ops.zeros(()), action=lambda: results.append(action()))
    return results[0]
