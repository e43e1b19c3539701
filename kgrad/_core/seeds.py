"""The seeds that are saved with the weights, so that a resumed run draws the same numbers."""

from typing import Any

import keras

SEED_PREFIX = "seed_"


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
