"""The seeds and settings that are saved with the weights, so that a resumed run goes on alike."""

from typing import Any

import keras

from kgrad._backend.keras_scopes import is_seed_state

PREFIXES = ("seed_", "setting_")


def save_seeds(model: keras.Model, store: Any) -> None:
    for key, variable in _unsaved(model).items():
        store[key] = variable.numpy().astype("int64" if is_seed_state(variable) else "float32")


def load_seeds(model: keras.Model, store: Any) -> None:
    for key, variable in _unsaved(model).items():
        if key in store.keys():  # noqa: SIM118 (a store is not a dict)
            variable.assign(store[key][...].astype(variable.dtype))


def _unsaved(model: keras.Model) -> dict[str, keras.Variable]:
    """By their keys, the variables that are no weights, which Keras does not save."""
    weights = set(map(id, model.weights))
    others = [variable for variable in model.variables if id(variable) not in weights]
    kinds = filter(is_seed_state, others), (each for each in others if not is_seed_state(each))
    return {f"{p}{at}": v for p, kind in zip(PREFIXES, kinds) for at, v in enumerate(kind)}
