"""The gradients that a step would hand to its optimizers, from a run of which nothing is kept."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from kgrad._backend import Tensor, native, steps
from kgrad._backend.keras_scopes import current_values, outside_scopes
from kgrad._backend.keras_training import weights_known_to
from kgrad._core.protocols import Handed
from kgrad._core.structures import distinct, map_present, widened
from kgrad.trainers._optimizers import Part, state_of, weights_of
from kgrad.trainers._step import Step


class _AllSeen(BaseException):
    """Ends the step early. Not an `Exception`, so that Keras does not rewrite it."""


def first_gradients(
    model: keras.Model, run: Callable[[Step], object], apply: Callable[[Any, Part], None]
) -> Handed:
    """`run(step)` rehearses the step, and `apply(gradients, part)` steps an optimizer."""
    found: dict[Part, list[tuple[keras.Variable, np.ndarray | None]]] = {}

    def note(gradients: list[Tensor | None], part: Part) -> None:
        arrays = map_present(native.to_numpy, widened(list(gradients)))
        found.setdefault(part, list(zip(weights_of(model, part), arrays)))
        if len(found) == len(model.optimizers):
            raise _AllSeen
        # A generator's gradient depends on the step that its critic has just taken.
        optimizer = model.optimizers[part]
        changed = distinct([*weights_known_to(optimizer), *state_of(optimizer)])
        _in_scope(changed, lambda: steps.on_replicas(model, lambda: apply(gradients, part)))

    with contextlib.suppress(_AllSeen), steps.untraced():
        run(dataclasses.replace(Step(), on_apply=note))
    return list(found.values())


def _in_scope(variables: list[keras.Variable], action: Callable[[], object]) -> None:
    """Have `action` change these variables only in the open scope. An optimizer needs real ones."""
    values = current_values(variables)
    with outside_scopes():
        kept = [ops.copy(value) for value in current_values(variables)]
        try:
            _assign(variables, values)
            action()
            values = [ops.copy(value) for value in current_values(variables)]
        finally:
            _assign(variables, kept)
    _assign(variables, values)


def _assign(variables: list[keras.Variable], values: list[Tensor]) -> None:
    for variable, value in zip(variables, values):
        variable.assign(value)
