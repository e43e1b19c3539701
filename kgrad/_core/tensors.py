"""Small questions about tensors, and their rows as matrices."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import keras
from keras import ops

from kgrad._backend import Tensor
from kgrad._core.types import Structure

_name_of = functools.cache(keras.backend.standardize_dtype)


def dtype_of(tensor: Tensor) -> str:
    return _name_of(tensor.dtype)


def is_float(value: Structure) -> bool:
    """Whether `value` is a tensor, array or variable of floats."""
    return hasattr(value, "dtype") and kind_of(value.dtype) == "float"


@functools.cache
def kind_of(dtype: Hashable) -> str:
    """The family of a dtype, such as "float", whatever its framework and width."""
    return next(
        (kind for kind in ("float", "int", "bool", "complex") if kind in str(dtype)), "text"
    )


def is_inexact(value: Structure) -> bool:
    """Whether it is of floats or of complex numbers, and so can carry a gradient."""
    return hasattr(value, "dtype") and kind_of(value.dtype) in ("float", "complex")


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if dtype_of(tensor) == "float64" else ops.cast(tensor, "float32")


def row_size(tensor: Tensor) -> Structure:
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
    if len(tensor.shape) == 2:
        return ops.matmul(tensor, matrix)
    product = ops.matmul(ops.reshape(tensor, (-1, matrix.shape[0])), matrix)
    return ops.reshape(product, (*ops.shape(tensor)[:-1], matrix.shape[1]))


def tile_rows(tensor: Tensor | None, copies: int) -> Structure:
    """That many copies of the batch, one after another."""
    if tensor is None or copies == 1:
        return tensor
    return ops.tile(tensor, (copies, *[1] * (len(tensor.shape) - 1)))


def sum_rows(tensor: Tensor) -> Tensor:
    """Sum every axis but the batch."""
    rank = len(tensor.shape)
    return ops.sum(tensor, axis=tuple(range(1, rank))) if rank > 1 else tensor


def shapes_agree(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two static shapes can be the same; `None` is an unknown dimension."""
    return len(first) == len(second) and all(
        a is None or b is None or a == b for a, b in zip(first, second)
    )


def static_size(tensors: list[Tensor]) -> int | None:
    """Entries per example, if known while tracing."""
    shapes = [tuple(tensor.shape[1:]) for tensor in tensors]
    if not all(isinstance(size, int) for shape in shapes for size in shape):
        return None
    return sum(map(math.prod, shapes))


def example_size(tensors: list[Tensor]) -> int:
    """Entries per example, which must be known while tracing."""
    return require_known(static_size(tensors))


def require_known(size: int | None) -> int:
    if size is None:
        raise ValueError(
            "This derivative needs the size of an example while tracing, but an axis other than "
            "the batch is unknown. Give the input a fixed shape."
        )
    return size


def ramp(like: Tensor) -> Tensor:
    """Entries that all differ, so that nothing cancels by symmetry."""
    wave = ops.sin(ops.arange(ops.size(like), dtype="float32") + 1)
    return ops.cast(ops.reshape(wave, ops.shape(like)), like.dtype)
