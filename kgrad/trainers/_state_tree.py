"""A trainer's variables as the nested dicts that `OrbaxCheckpoint` stores.

Keras matches them by path, and skips in silence what it does not find. But a network that is loaded
has other paths than one that a step has built. So the tree also holds each variable's position.
"""

from typing import Any

import keras
import numpy as np
from keras import tree

Tree = dict[str, Any]
_OWN = "kgrad"
_GROUPS = ("trainable_variables", "non_trainable_variables", "optimizer_variables")


def state_tree(model: keras.Model, value_format: str, known: Tree) -> Tree:
    """`known` says which weights each optimizer was built with."""
    if value_format not in ("backend_tensor", "numpy_array"):
        raise ValueError(
            "`value_format` must be 'backend_tensor' or 'numpy_array'. "
            f"Received: value_format={value_format!r}"
        )
    state: Tree = {"metrics_variables": {}}
    positions = {}
    for group in _GROUPS:
        numbered = list(enumerate(_variables(model, group)))
        if group != "optimizer_variables":
            numbered = [(at, v) for at, v in numbered if v.trainable == (group == _GROUPS[0])]
        nested, variables = _by_path(numbered), dict(numbered)
        state[group] = tree.map_structure(
            lambda at, by=variables: (
                by[at].numpy() if value_format == "numpy_array" else by[at].value
            ),
            nested,
        )
        if numbered:
            positions[group] = np.array(tree.flatten(nested), "int32")
    state[_GROUPS[1]][_OWN] = {"positions": positions, **({"known": known} if known else {})}
    return state


def own_part(state: Tree) -> Tree:
    return state.get(_GROUPS[1], {}).get(_OWN, {})


def restore(model: keras.Model, state: Tree) -> None:
    """Nothing is assigned unless all of it fits."""
    pairs, positions = [], own_part(state)["positions"]
    for group in _GROUPS:
        values = tree.flatten({k: v for k, v in state.get(group, {}).items() if k != _OWN})
        variables, places = _variables(model, group), np.ravel(positions.get(group, ())).tolist()
        if not values or (group == _GROUPS[2] and not model.compiled):
            continue
        fits = len(values) == len(places) and all(
            at < len(variables) and tuple(variables[at].shape) == tuple(np.shape(value))
            for at, value in zip(places, values)
        )
        if not fits:
            raise ValueError(
                f"The {group} of the state tree do not fit those of '{model.name}'. Build and "
                "compile it as the trainer from which the tree came."
            )
        pairs += [(variables[at], value) for at, value in zip(places, values)]
    for variable, value in pairs:
        variable.assign(value)


def _variables(model: keras.Model, group: str) -> list[keras.Variable]:
    if group != "optimizer_variables":
        return model.variables
    return model.optimizer.variables if model.compiled else []


def _by_path(numbered: list[tuple[int, keras.Variable]]) -> Tree:
    nested: Tree = {}
    for at, variable in numbered:
        *folders, name = variable.path.split("/")
        place = nested
        for folder in folders:
            place = place.setdefault(folder, {})
        place[f"{name}_{at}" if name in place else name] = at  # Two optimizers may share a name.
    return nested
