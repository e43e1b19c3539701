"""What lets a run go on: weights that outlast an error, and seeds that are saved with them."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from kgrad._backend import steps

SEED_PREFIX = "seed_"


class KeepsWeights(keras.Model):
    """On JAX, a stock model is left without its weights by an error or Ctrl-C in a step."""

    def make_train_function(self, force: bool = False) -> None:
        self._make_guarded("train_function", super().make_train_function, force, self._outside())

    def make_test_function(self, force: bool = False) -> None:
        self._make_guarded("test_function", super().make_test_function, force, self._outside())

    def make_predict_function(self, force: bool = False) -> None:
        self._make_guarded("predict_function", super().make_predict_function, force, ())

    def _outside(self) -> Sequence[keras.Variable]:
        """The variables that the step uses, beyond those that Keras carries for it."""
        return ()

    def _make_guarded(
        self, name: str, make: Callable[..., Any], force: bool, outside: Sequence[keras.Variable]
    ) -> None:
        def made() -> Any:
            make(force=True)
            return getattr(self, name)

        if force or getattr(self, name) is None:
            setattr(self, name, steps.guarded(self, made, outside))


def save_seeds(model: keras.Model, store: Any) -> None:
    for index, variable in enumerate(_seed_states(model)):
        store[f"{SEED_PREFIX}{index}"] = variable.numpy().astype("int64")


def load_seeds(model: keras.Model, store: Any) -> None:
    for index, variable in enumerate(_seed_states(model)):
        if (key := f"{SEED_PREFIX}{index}") in store.keys():  # noqa: SIM118 (a store is not a dict)
            variable.assign(store[key][...].astype(variable.dtype))


def _seed_states(model: keras.Model) -> list[keras.Variable]:
    """The seed generators' states, which a resumed run needs and Keras does not save."""
    weights = set(map(id, model.weights))
    return [variable for variable in model.variables if id(variable) not in weights]
