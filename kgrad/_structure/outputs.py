"""The names of a model's outputs, and values that are given for each."""

import numbers

import keras
import numpy as np
from keras import tree

from kgrad._core.structures import describe, is_list_of_numbers
from kgrad._core.types import Structure


def output_names(model: keras.Layer, outputs: Structure) -> list[str]:
    paths = [path for path, _ in tree.flatten_with_path(outputs)]
    declared = getattr(model, "output_names", None)
    if not isinstance(outputs, dict) and declared and len(declared) == len(paths):
        return list(declared)
    return ["/".join(map(str, path)) or "output" for path in paths]


def per_output(model: keras.Layer, outputs: Structure, value: Structure) -> list[Structure]:
    """Spread a value, or a structure of them, over the outputs, by name or by position."""
    names = output_names(model, outputs)
    leaves = tree.flatten(value)
    one_array = is_list_of_numbers(value) and all(isinstance(v, numbers.Number) for v in leaves)
    if one_array or not tree.is_nested(value):
        return [np.asarray(value) if one_array else value] * len(names)
    by_path = {"/".join(map(str, path)): leaf for path, leaf in tree.flatten_with_path(value)}
    if isinstance(value, dict) and set(by_path) <= set(names):
        return [by_path.get(name) for name in names]
    if len(by_path) != len(names):
        raise ValueError(
            f"Expected one item for each of the outputs {names}. Received: {describe(value)}"
        )
    return list(by_path.values())
