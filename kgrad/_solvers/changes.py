"""What callbacks have changed of the function that is being minimised."""

import enum
from collections.abc import Callable

import keras
import numpy as np

from kgrad._analysis.snapshot import Snapshot
from kgrad._backend import native
from kgrad._backend.keras_internals import compiled_loss
from kgrad._core.structures import distinct


class Change(enum.Flag):
    NONE = 0
    #: The trainable weights.
    WEIGHTS = enum.auto()
    #: The model's other variables, such as a penalty's factor.
    STATE = enum.auto()
    #: What a compiled program may have frozen: Python values, and variables outside the model.
    CODE = enum.auto()


class Watch:
    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._look()

    def around(self, action: Callable[[], None]) -> Change:
        """Run `action`, and return what it changed."""
        if not self._is_untouched():  # The model may write on itself when it runs.
            self._look()
        groups, token = self._groups, (self._snapshot.token, id(self._loss))
        before = {kind: list(map(_copy, tensors)) for kind, tensors in groups.items()}
        action()
        found = Change.NONE
        for kind, tensors in groups.items():
            if not all(map(_is_same, map(_copy, tensors), before[kind])):
                found |= kind
        if not self._is_untouched():
            self._look()
        return found if token == (self._snapshot.token, id(self._loss)) else found | Change.CODE

    def _is_untouched(self) -> bool:
        return self._loss is compiled_loss(self._model) and self._snapshot.is_untouched()

    def _look(self) -> None:
        model = self._model
        self._loss = compiled_loss(model)
        self._snapshot = Snapshot({"self": model, "loss": self._loss})
        own = {id(each) for v in model.variables for each in (v, v.value)}
        self._groups = {
            Change.WEIGHTS: model.trainable_variables,
            Change.STATE: model.non_trainable_variables,
            Change.CODE: distinct(each for each in self._snapshot.tensors() if id(each) not in own),
        }


def _copy(tensor: object) -> np.ndarray:
    return np.array(native.values_of(tensor))


def _is_same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.tobytes() == second.tobytes()
