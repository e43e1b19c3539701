"""A model whose compiled steps follow its Python state, and never lose its weights."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kgrad._analysis.following import Following
from kgrad._backend import native, steps
from kgrad._backend.keras_internals import compiled_loss
from kgrad._backend.keras_scopes import in_user_scope
from kgrad._backend.keras_training import KeepsOwnWeights
from kgrad._core.attachments import attachments

TRAIN, TEST, PREDICT = "train_function", "test_function", "predict_function"


class Prepared:
    """What is known of a step before it is compiled, for one state of the model."""

    #: The variables that the step uses, beyond those that Keras carries for it.
    outside: Sequence[keras.Variable] = ()


class FollowsChanges(keras.Model, KeepsOwnWeights):
    """Keras's own step would go on with the Python values that it read when it was traced."""

    def make_train_function(self, force: bool = False) -> None:
        self._make_following(TRAIN, super().make_train_function, force)

    def make_test_function(self, force: bool = False) -> None:
        self._make_following(TEST, super().make_test_function, force)

    def make_predict_function(self, force: bool = False) -> None:
        self._make_following(PREDICT, super().make_predict_function, force)

    def _prepare(self, name: str, batch: Callable[[], Any]) -> Prepared:
        """Examine the step that is about to be compiled. `batch()` gives its data, or specs."""
        raise NotImplementedError

    def _prepared(self, name: str, batch: Callable[[], Any]) -> Prepared:
        """The result of `_prepare` for the model as it is now."""
        make = Prepared if name == PREDICT else functools.partial(self._prepare, name, batch)
        return self._following(name).get(functools.partial(self._roots, name), make)

    def _following(self, name: str) -> Following[Prepared]:
        # Keras would not load the settings of a model that overrides `compile`.
        compiled = getattr(self, "optimizer", None), compiled_loss(self)
        kept = attachments(self).get(Following)
        if kept is None or kept[0] != compiled:
            kept = attachments(self)[Following] = compiled, {}
        by_name: dict[str, Following[Prepared]] = kept[1]
        if name not in by_name:
            by_name[name] = Following(f"A step of '{self.name}'")
        return by_name[name]

    def _forget_prepared(self) -> None:
        attachments(self).pop(Following, None)

    def _roots(self, name: str) -> dict[str, object]:
        """What the step reads. A model's own snapshot leaves out what `compile` gave it."""
        loss = None if name == PREDICT else compiled_loss(self)
        return {"self": self, "loss": loss, "optimizer": self.optimizer if name == TRAIN else None}

    def _make_following(self, name: str, make: Callable[..., Any], force: bool) -> None:
        if not force and getattr(self, name) is not None:
            return
        functions: weakref.WeakKeyDictionary[Prepared, Any] = weakref.WeakKeyDictionary()
        eager = Prepared()  # An eager step reads the Python state afresh each time.

        def made() -> Any:
            ours = getattr(self, name)
            make(force=True)
            function = getattr(self, name)
            setattr(self, name, ours)
            return function

        def run(*arguments: Any) -> Any:
            def batch() -> Any:
                nonlocal arguments
                if (spec := steps.next_spec(arguments)) is not None:
                    return spec
                batches, arguments = native.watch_batches(self, arguments)
                return batches[0]

            if name == TRAIN and in_user_scope():
                raise ValueError(
                    "An optimizer cannot step under `using_weights`, where its update would be "
                    "lost. Assign the values with `set_weights`, and train outside that context."
                )
            arguments = steps.received(self, arguments)
            prepared = self._prepared(name, batch) if steps.traces_steps(self) else eager
            if (function := functions.get(prepared)) is not None:
                return function(*arguments)
            function = steps.guarded(self, made, prepared.outside)
            result = function(*arguments)
            functions[prepared] = function
            self._following(name).accept_own_changes(functools.partial(self._roots, name))
            return result

        setattr(self, name, run)
