"""Data as users hold it, turned into arrays."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kgrad._backend import native
from kgrad._backend.keras_internals import float64_advice
from kgrad._core.structures import floats_of, is_list_of_numbers, map_present
from kgrad._core.types import Data, Structure
from kgrad._data.frames import is_frame, is_pandas
from kgrad._data.sparse import SparseRows, sparse_rows
from kgrad._structure.inputs import declarations, declared_inputs, inputs_by_name


def as_arrays(model: Any, x: Data, *, lazy: bool = False) -> Structure:
    """`x` as a structure of NumPy arrays, one per input, copying nothing that is an array.

    If `lazy`, sparse data stays so until its rows are sliced.
    """
    declared = declared_inputs(model)
    several = isinstance(declared, dict) or len(tree.flatten(declared)) > 1
    if is_frame(x) and several:
        x = {name: x[name] for name in x.columns}
    if isinstance(x, Mapping):
        wanted = inputs_by_name(declared) if declared is not None else x
        if not all(name in x for name in wanted):
            declarations(model, dict.fromkeys(x))
        return {name: _leaves_as_arrays(x[name], lazy) for name in x if name in wanted}
    if several and isinstance(x, list | tuple):
        return type(x)(_leaves_as_arrays(item, lazy) for item in x)
    return _leaves_as_arrays(x, lazy)


def _leaves_as_arrays(value: Data, lazy: bool) -> Structure:
    if value is None or isinstance(value, np.ndarray):
        return value
    if isinstance(value, keras.KerasTensor):
        raise TypeError(
            "`x` is symbolic, and has no values. Pass data; or, for derivatives inside a "
            "Functional model, use `kgrad.Derivatives`."
        )
    if isinstance(value, Mapping):
        return {key: _leaves_as_arrays(item, lazy) for key, item in value.items()}
    if isinstance(value, list | tuple) and not is_list_of_numbers(list(value)):
        return type(value)(_leaves_as_arrays(item, lazy) for item in value)
    if hasattr(value, "to_numpy"):  # Keras gives a pandas Series a column axis.
        return value.to_numpy().reshape(len(value), *(value.shape[1:] or (1,)))
    if (rows := value if isinstance(value, SparseRows) else sparse_rows(value)) is not None:
        return rows if lazy else rows[:]
    return native.to_numpy(value) if ops.is_tensor(value) else np.asarray(value)


def warn_if_rounded(x: Structure) -> None:
    """Warn that float64 data will be rounded, because Keras computes this model in float32."""
    for leaf in floats_of(x):
        rows = leaf[:1024]
        error, spread = np.abs(rows - rows.astype("float32")).max(axis=0), np.ptp(rows, axis=0)
        if (error > 1e-3 * np.where(spread > 0, spread, 1)).any():
            warnings.warn(
                f"The model's input asks for float64, but on {keras.config.backend()} Keras may "
                "round it to float32, which is too coarse for this data. For float64, "
                f"{float64_advice()}.",
                stacklevel=4,
            )


def narrowed(arrays: Structure, dtype: str) -> Structure:
    """The arrays with their floats in `dtype`, as `fit` would have them."""
    return map_present(
        lambda array: array.astype(dtype, copy=False) if array.dtype.kind in "fO" else array, arrays
    )


def cast_inputs(x: Structure, dtypes: Sequence[str | None]) -> Structure:
    """The arrays `x`, each in its dtype. A dtype of `None` leaves that one as it is."""

    def cast(leaf: np.ndarray, dtype: str | None) -> np.ndarray:
        try:
            return leaf if leaf is None or dtype is None else leaf.astype(dtype, copy=False)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"`x` must hold numbers, to be read as {dtype}; encode text and fill in missing "
                f"values first. Received an array of {leaf.dtype}: {error}"
            ) from None

    if not tree.is_nested(x):
        return cast(x, dtypes[0])
    return tree.pack_sequence_as(x, list(map(cast, tree.flatten(x), dtypes)))


def as_numbers(name: str, value: Data) -> np.ndarray:
    """An argument as one array of numbers. A Series keeps its single axis."""
    array = np.asarray(value) if is_pandas(value) else as_arrays(None, value)
    # A DataFrame whose columns differ in type gives an array of objects.
    if is_pandas(value) and array.dtype.hasobject:
        with contextlib.suppress(TypeError, ValueError):
            array = array.astype("float64")
    if array is None or (array.dtype.kind not in "biuf" and "float" not in str(array.dtype)):
        raise TypeError(f"`{name}` must hold numbers. Received: {name}={value!r:.100}")
    return array
