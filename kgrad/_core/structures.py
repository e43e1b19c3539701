"""Nested lists, tuples and dicts of tensors."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kgrad._backend import Tensor
from kgrad._core.tensors import at_least_float32, is_float, kind_of
from kgrad._core.types import Structure


def is_leaf(structure: Structure) -> bool:
    """Whether it is plainly one tensor, or `None`. On torch, `keras.tree` is slow to say so."""
    return structure is None or (hasattr(structure, "dtype") and not isinstance(structure, tuple))


def leaves_of(structure: Structure) -> list[Any]:
    """`tree.flatten`, made quick for the usual cases."""
    if is_leaf(structure):
        return [structure]
    is_flat = type(structure) is list and all(map(is_leaf, structure))
    return list(structure) if is_flat else tree.flatten(structure)


def float_positions(structure: Structure) -> list[int]:
    return [position for position, leaf in enumerate(leaves_of(structure)) if is_float(leaf)]


def floats_of(structure: Structure) -> list[Tensor]:
    return [leaf for leaf in leaves_of(structure) if is_float(leaf)]


def present_leaves(structure: Structure) -> list[Tensor]:
    """The leaves that are not `None`."""
    return [leaf for leaf in leaves_of(structure) if leaf is not None]


def map_present(function: Callable[[Tensor], Any], structure: Structure) -> Structure:
    """Apply `function` to each leaf that is not `None`."""
    if is_leaf(structure):
        return None if structure is None else function(structure)
    return tree.map_structure(lambda leaf: None if leaf is None else function(leaf), structure)


def distinct(objects: Iterable[Any]) -> list[Any]:
    """Each object once, by identity: variables and tensors cannot be compared for equality."""
    return list({id(each): each for each in objects}.values())


def widened(structure: Structure) -> Structure:
    """`structure` with its half-precision leaves in float32."""
    return tree.map_structure(lambda x: at_least_float32(x) if is_float(x) else x, structure)


def replace_leaves(
    structure: Structure, positions: Iterable[int], values: Iterable[Any]
) -> Structure:
    leaves = leaves_of(structure)
    for position, value in zip(positions, values):
        leaves[position] = value
    return leaves[0] if is_leaf(structure) else tree.pack_sequence_as(structure, leaves)


def leaf_names(structure: Structure, root: str) -> list[str]:
    """A Python expression for each leaf, such as `inputs['age']`."""
    return [
        root + "".join(f"[{key!r}]" for key in path)
        for path, _ in tree.flatten_with_path(structure)
    ]


def describe(structure: Structure) -> str:
    """A structure with each tensor shown by its shape, for error messages."""

    def shape(leaf: Tensor) -> str:
        return f"<tensor {tuple(leaf.shape)}>" if hasattr(leaf, "shape") else repr(leaf)

    return repr(tree.map_structure(shape, structure)).replace("'<", "<").replace(">'", ">")[:300]


def is_list_of_numbers(value: Structure) -> bool:
    """Whether `value` is a plain list that spells out one array."""
    return isinstance(value, list) and not any(
        getattr(leaf, "shape", ()) != ()
        or ops.is_tensor(leaf)
        or isinstance(leaf, keras.Variable | None)
        for leaf in tree.flatten(value)
    )


def match_leaves(name: str, value: Structure, like: Structure, what: str) -> list[Any]:
    """The part of the argument `value` that belongs to each leaf of `like`.

    `value` has the structure of `like`, where a dict may leave out what has no derivative. A
    scalar serves every leaf, and so does one array when only one leaf is of floats.
    """
    parts = split_like(value, like, _serves_floats, may_lack=lambda part: not floats_of(part))
    if parts is None:
        raise ValueError(
            f"`{name}` must have the structure of {what}, {describe(like)}. "
            f"Received: {name}={describe(value)}"
        )
    return parts


def _serves_floats(value: Structure, like: Structure) -> bool:
    floats = len(floats_of(like))
    is_scalar = not tree.is_nested(value) and not len(getattr(value, "shape", ()))
    is_array = not tree.is_nested(value) or is_list_of_numbers(value)
    return not floats or is_scalar or (is_array and floats == 1)


def split_like(
    value: Structure,
    like: Structure,
    serves: Callable[[Structure, Structure], bool] = lambda _, like: not tree.is_nested(like),
    *,
    may_lack: Callable[[Structure], bool] = lambda part: False,
    extra_keys: bool = False,
) -> list[Any] | None:
    """The part of `value` at each leaf of `like`, or `None` unless it is nested as `like` is.

    Where `serves` says so, a part of `value` stands for all the leaves in its part of `like`.
    """
    if serves(value, like):
        return [value] * len(leaves_of(like))
    if isinstance(like, dict) and isinstance(value, Mapping):
        is_whole = all(key in value or may_lack(part) for key, part in like.items())
        if not is_whole or not (extra_keys or set(value) <= set(like)):
            return None
        pairs = [(value.get(key), like[key]) for key in keys_in_order(like)]
    elif all(isinstance(each, list | tuple) for each in (like, value)) and len(value) == len(like):
        pairs = list(zip(value, like))
    else:
        return None
    parts = [split_like(*pair, serves, may_lack=may_lack, extra_keys=extra_keys) for pair in pairs]
    return None if any(p is None for p in parts) else [leaf for p in parts for leaf in p or ()]


def keys_in_order(mapping: dict[Any, Any]) -> list[Any]:
    """The keys in the order in which the leaves flatten."""
    return list(dict.fromkeys(path[0] for path, _ in tree.flatten_with_path(mapping)))


def drop_missing(structure: Structure) -> Structure:
    """`structure` without its `None` leaves, which a Functional model cannot hold."""
    if isinstance(structure, dict):
        return {key: drop_missing(item) for key, item in structure.items() if item is not None}
    if isinstance(structure, list | tuple):
        return [drop_missing(item) for item in structure if item is not None]
    return structure


def to_tensors(arrays: Structure) -> Structure:
    """`arrays` as tensors, with floats in the precision that they have."""

    def convert(leaf: Tensor) -> Tensor:
        if not isinstance(leaf, np.ndarray):
            return leaf
        return ops.convert_to_tensor(leaf, leaf.dtype.name if is_float(leaf) else None)

    return tree.map_structure(convert, arrays)


def layout_of(structure: Structure) -> Hashable:
    """A hashable summary: the structure's keys, and each leaf's kind of dtype and row shape."""
    if is_leaf(structure) or not tree.is_nested(structure):
        return _row_layout(structure)
    pairs = tree.flatten_with_path(structure)
    return type(structure).__name__, tuple((path, _row_layout(leaf)) for path, leaf in pairs)


def _row_layout(leaf: Tensor) -> Hashable:
    if leaf is None:
        return None
    return tuple(size if isinstance(size, int) else None for size in leaf.shape[1:]), kind_of(
        leaf.dtype
    )


def blank_like(structure: Structure) -> Structure:
    """`structure` with `None` for each leaf, and a dict's keys in the order that it has."""
    if isinstance(structure, dict):
        return {key: blank_like(item) for key, item in structure.items()}
    return map_present(lambda _: None, structure)
