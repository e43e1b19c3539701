"""Small questions about tensors and nested structures of them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import keras
from keras import ops, tree

from kgrad._backend import Tensor


def dtype_of(tensor: Tensor) -> str:
    return keras.backend.standardize_dtype(tensor.dtype)


def is_float(value: Any) -> bool:
    """Whether `value` is a tensor, array or variable of floats."""
    return hasattr(value, "dtype") and "float" in str(value.dtype)


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if dtype_of(tensor) == "float64" else ops.cast(tensor, "float32")


def widened(structure: Any) -> Any:
    """`structure` with its half-precision leaves in float32."""
    return tree.map_structure(lambda x: at_least_float32(x) if is_float(x) else x, structure)


def row_size(tensor: Tensor) -> Any:
    """The number of entries per example; a tensor when a dimension is unknown."""
    return math.prod(ops.shape(tensor)[1:])


def as_matrix(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors side by side as one `(batch, entries)` matrix of at least float32."""
    matrices = [
        at_least_float32(t if len(t.shape) == 2 else ops.reshape(t, (ops.shape(t)[0], row_size(t))))
        for t in tensors
    ]
    return matrices[0] if len(matrices) == 1 else ops.concatenate(matrices, axis=1)


def split_axis(tensor: Tensor, axis: int, like: Sequence[Tensor]) -> list[Tensor]:
    """Undo `as_matrix` along `axis`: one piece for each of `like`, in its per-example shape."""
    shape, start, pieces = ops.shape(tensor), 0, []
    for model in like:
        stop = start + row_size(model)
        piece = tensor if len(like) == 1 else tensor[(*[slice(None)] * axis, slice(start, stop))]
        if len(model.shape) != 2:
            piece = ops.reshape(piece, (*shape[:axis], *ops.shape(model)[1:], *shape[axis + 1 :]))
        pieces.append(piece)
        start = stop
    return pieces


def flat_matmul(tensor: Tensor, matrix: Tensor) -> Tensor:
    """`tensor @ matrix` as one product of matrices, whose gradient XLA computes much faster."""
    product = ops.matmul(ops.reshape(tensor, (-1, matrix.shape[0])), matrix)
    return ops.reshape(product, (*ops.shape(tensor)[:-1], matrix.shape[1]))


def sum_rows(tensor: Tensor) -> Tensor:
    """Sum every axis but the batch."""
    rank = len(tensor.shape)
    return ops.sum(tensor, axis=tuple(range(1, rank))) if rank > 1 else tensor


def replace_leaves(structure: Any, positions: Iterable[int], values: Iterable[Any]) -> Any:
    leaves = tree.flatten(structure)
    for position, value in zip(positions, values):
        leaves[position] = value
    return tree.pack_sequence_as(structure, leaves)


def leaf_names(structure: Any, root: str) -> list[str]:
    """A Python expression for each leaf, such as `inputs['age']`."""
    return [
        root + "".join(f"[{key!r}]" for key in path)
        for path, _ in tree.flatten_with_path(structure)
    ]


def describe(structure: Any) -> str:
    """A structure with each tensor shown by its shape, for error messages."""

    def shape(leaf: Any) -> str:
        return f"<tensor {tuple(leaf.shape)}>" if hasattr(leaf, "shape") else repr(leaf)

    return repr(tree.map_structure(shape, structure)).replace("'<", "<").replace(">'", ">")[:300]


def is_list_of_numbers(value: Any) -> bool:
    """Whether `value` is a plain list that spells out one array."""
    return isinstance(value, list) and not any(
        getattr(leaf, "shape", ()) != () or ops.is_tensor(leaf) or leaf is None
        for leaf in tree.flatten(value)
    )


def shapes_agree(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two static shapes can be the same; `None` is an unknown dimension."""
    return len(first) == len(second) and all(
        a is None or b is None or a == b for a, b in zip(first, second)
    )


def match_leaves(name: str, value: Any, like: Any, what: str) -> list[Any]:
    """The part of the argument `value` that belongs to each leaf of `like`.

    `value` has the structure of `like`, where a dict may leave out what has no derivative. A
    scalar serves every leaf, and so does one array when only one leaf is of floats.
    """

    def walk(part: Any, model: Any) -> list[Any]:
        leaves = tree.flatten(model)
        floats = sum(map(is_float, leaves))
        is_array = not tree.is_nested(part) or is_list_of_numbers(part)
        if not floats or (is_array and (floats == 1 or not tree.is_nested(model))):
            return [part] * len(leaves)
        if not tree.is_nested(part) and not len(getattr(part, "shape", ())):
            return [part] * len(leaves)
        if isinstance(model, dict) and isinstance(part, dict) and set(part) <= set(model):
            if all(
                key in part or not any(map(is_float, tree.flatten(model[key]))) for key in model
            ):
                return [
                    leaf for key in keys_in_order(model) for leaf in walk(part.get(key), model[key])
                ]
        elif (
            isinstance(model, list | tuple)
            and isinstance(part, list | tuple)
            and len(part) == len(model)
        ):
            return [leaf for pair in zip(part, model) for leaf in walk(*pair)]
        raise ValueError(
            f"`{name}` must have the structure of {what}, {describe(like)}. "
            f"Received: {name}={describe(value)}"
        )

    return walk(value, like)


def keys_in_order(mapping: dict[Any, Any]) -> list[Any]:
    """The keys in the order in which the leaves flatten."""
    return list(dict.fromkeys(path[0] for path, _ in tree.flatten_with_path(mapping)))


def drop_missing(structure: Any) -> Any:
    """`structure` without its `None` leaves, which a Functional model cannot hold."""
    if isinstance(structure, dict):
        return {key: drop_missing(item) for key, item in structure.items() if item is not None}
    if isinstance(structure, list | tuple):
        return [drop_missing(item) for item in structure if item is not None]
    return structure
