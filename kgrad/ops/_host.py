"""Calling NumPy and SciPy from a model."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kgrad._backend import Tensor, native
from kgrad._core.passes import running
from kgrad._core.structures import blank_like, describe, replace_leaves, split_like
from kgrad._core.tensors import dtype_of, is_float, is_inexact, kind_of
from kgrad._core.types import Structure


@native.untraced
def numpy_function(
    function: Callable[..., Structure], *args: Structure, like: Structure = None
) -> Structure:
    """Call host code on NumPy arrays, the same way on every back end, eager or compiled.

    It has no derivative. To give it one, use it in the forward pass and the rule of a function that
    is decorated with `kgrad.custom_gradient`.

    Args:
        function: It should have no side effects, as it may be called any number of times.
        *args: Tensors, also in lists and dicts, arrive as arrays. Anything else arrives as it is.
        like: The structure, shapes and dtypes of the result, as tensors or `keras.KerasTensor`s; by
            default those of the first argument. `None` stands for the size that the first tensor
            has on that axis. Floats are cast to the dtype.

    Returns:
        Tensors in the structure of `like`.

    Raises:
        ValueError: If the result does not match `like`.
        NotImplementedError: If a derivative is asked for.

    Examples:
        >>> y = kgrad.ops.numpy_function(np.sort, ops.convert_to_tensor([[3.0, 1.0]]))
        >>> ops.convert_to_numpy(y).tolist()
        [[1.0, 3.0]]
    """
    name = f"`{getattr(function, '__name__', function)}`"
    leaves = [_as_tensor(leaf) for leaf in tree.flatten(args)]
    positions = [at for at, leaf in enumerate(leaves) if ops.is_tensor(leaf)]
    tensors = [leaves[at] for at in positions]
    if not callable(function) or not tensors:
        raise TypeError(
            "`numpy_function` takes a function, and then its arguments, of which at least one is a "
            f"tensor. Received: function={function!r:.100}, args={describe(args)}"
        )
    like = tree.pack_sequence_as(args, leaves)[0] if like is None else like
    specs = [_spec(leaf, tensors[0]) for leaf in tree.flatten(like)]
    # The host may run long after tracing, so it must hold no tensor.
    layout, others = blank_like(like), replace_leaves(args, positions, [None] * len(positions))
    dtypes = [dtype for _, dtype in specs]

    def on_host(arrays: list[np.ndarray], shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
        results = _in_order(name, function(*replace_leaves(others, positions, arrays)), layout)
        return [_checked(name, *each) for each in zip(results, shapes, dtypes)]

    def refuse(*_: list[Tensor]) -> list[Tensor | None]:
        raise NotImplementedError(
            f"{name} runs in NumPy, and has no derivative. Give it a rule with "
            "`kgrad.custom_gradient`. For a second derivative, any NumPy call in that rule needs "
            "a rule too."
        )

    for trace in running.traces:
        trace.calls_host = True
    results = native.call_host(on_host, tensors, specs)
    sources, floats = (
        list(filter(is_inexact, tensors)),
        [at for at, y in enumerate(results) if is_inexact(y)],
    )
    if sources and floats:
        results = replace_leaves(
            results, floats, native.attach(sources, [results[at] for at in floats], refuse)
        )
    return tree.pack_sequence_as(layout, results)


def _as_tensor(leaf: Structure) -> Structure:
    if isinstance(leaf, keras.KerasTensor):
        raise TypeError(
            "`numpy_function` needs values. Call it in a layer's `call`, or through "
            "`keras.layers.Lambda`."
        )
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        return ops.convert_to_tensor(leaf, keras.config.floatx() if is_float(leaf) else None)
    return native.read(leaf) if isinstance(leaf, keras.Variable) else leaf


def _spec(like: Structure, first: Tensor) -> tuple[Sequence[Any], str]:
    if not hasattr(like, "shape") or not hasattr(like, "dtype"):
        raise TypeError(
            "`like` must hold tensors, or specs such as `keras.KerasTensor((None, 3))`. "
            f"Received: {like!r:.100}"
        )
    if ops.is_tensor(like):
        return ops.shape(like), dtype_of(like)
    shape = [
        ops.shape(first)[axis] if size is None else size for axis, size in enumerate(like.shape)
    ]
    dtype = dtype_of(like)
    return shape, dtype if native.has_float64() else {
        "float64": "float32",
        "int64": "int32",
        "complex128": "complex64",
    }.get(dtype, dtype)


def _in_order(name: str, result: Structure, layout: Structure) -> list[Structure]:
    parts = split_like(result, layout)
    if parts is None or any(isinstance(part, dict | tuple) for part in parts):
        raise ValueError(
            f"{name} must return the structure of `like`, "
            f"{tree.map_structure(lambda _: 'array', layout)!r}. Received: {describe(result)}"
        )
    return parts


def _checked(name: str, result: Structure, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    array, wanted = np.asarray(result), kind_of(dtype)
    # Nothing may be lost but digits: no fraction, and no imaginary part.
    allowed = {"bool": "b", "int": "biu", "float": "biufV", "complex": "biufc"}[wanted]
    if array.shape != shape or array.dtype.kind not in allowed:
        raise ValueError(
            f"{name} must return what `like` says, by default the first argument: shape {shape} of "
            f"{dtype}. Received: shape {array.shape} of {array.dtype}"
        )
    return array.astype(dtype, order="C")
