"""Whether an integer input is a number, which has a derivative, or an id, which has none.

A `keras.Input` settles it. Where none is declared, data and tensors differ on purpose:

- Data has whatever dtype its file had, so it is cast wherever floats have a derivative.
- A tensor's dtype is its author's choice. Beside floats, integers stay. Alone, they are the only
  thing that can have been meant, and are cast. Layers, penalties and the checker have no `None` to
  show for an integer that stays, so they warn if it is used as a number.
"""

import functools
import itertools
import warnings
from collections.abc import Callable

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.draws import stand_in_values
from kgrad._analysis.dry_runs import dry_run
from kgrad._analysis.probes import attempt
from kgrad._backend import Tensor, native
from kgrad._backend.keras_scopes import Scope
from kgrad._core.linearization import Linearization
from kgrad._core.structures import floats_of, is_leaf, is_list_of_numbers, replace_leaves
from kgrad._core.tensors import is_float
from kgrad._core.types import Structure, TensorFunction
from kgrad._data.arrays import cast_inputs
from kgrad._data.preprocessing import Preprocessed
from kgrad._structure.inputs import declarations, float_dtype, input_names


def data_dtypes(model: keras.Layer, x: Structure) -> list[str | None]:
    """The dtype to feed each leaf of the arrays `x` in; `None` leaves it as it is."""
    floatx, leaves = float_dtype(model), tree.flatten(x)
    if isinstance(model, Preprocessed):  # Pixels are numbers.
        return [floatx] * len(leaves)
    dtypes: list[str | None] = []
    undecided = []
    for position, (leaf, spec) in enumerate(zip(leaves, declarations(model, x))):
        if leaf is None or (spec is not None and spec.dtype == "string"):
            dtypes.append(None)
        elif spec is not None:
            dtypes.append(floatx if is_float(spec) else spec.dtype)
        else:
            # A DataFrame of mixed columns is an array of objects.
            mixed = leaf.dtype.kind == "O" and not isinstance(leaf.flat[0], str | bytes)
            dtypes.append(floatx if is_float(leaf) or mixed else None)
            undecided += [position] * (leaf.dtype.kind in "iu")
    if undecided:
        call = functools.partial(model, training=False)
        for position in _used_as_numbers(call, cast_inputs(x, dtypes), undecided, floatx):
            dtypes[position] = floatx
    return dtypes


def as_tensors(
    model: keras.Layer | None, x: Structure, *, differentiated: bool = True
) -> Structure:
    """`x` as tensors for `model`. Unless it is `differentiated`, only declared floats are cast."""

    if is_leaf(x) and is_float(x) and ops.is_tensor(x):  # This is what each step of `fit` brings.
        declarations(model, x)
        return x

    def gather(value: Structure) -> np.ndarray | None:
        return np.asarray(value) if is_list_of_numbers(value) else None

    x = tree.traverse(gather, x)
    leaves = [np.asarray(float(v)) if type(v) in (int, float) else v for v in tree.flatten(x)]
    alone = differentiated and not any(map(is_float, leaves))

    def convert(leaf: Tensor, spec: keras.KerasTensor | None) -> Tensor:
        if leaf is None or isinstance(leaf, keras.KerasTensor):
            return leaf
        if isinstance(leaf, keras.Variable):
            leaf = native.read(leaf)
        if is_float(leaf) and ops.is_tensor(leaf):
            return leaf
        numeric = is_float(spec) if spec is not None else alone and _is_integer(leaf)
        if numeric or is_float(leaf):
            dtype = float_dtype(model)  # NumPy's float64 must not reach a device that has none.
            is_array = isinstance(leaf, np.ndarray)
            return ops.convert_to_tensor(
                leaf.astype(dtype, copy=False) if is_array else leaf, dtype
            )
        return ops.convert_to_tensor(leaf)

    return tree.pack_sequence_as(x, list(map(convert, leaves, declarations(model, x))))


def as_tested_tensors(
    model: keras.Layer | None,
    x: Structure,
    call: TensorFunction,
    names: Callable[[Structure], list[str]],
) -> Structure:
    """`as_tensors` for the checker, which accepts a model of ids alone since it has weights too."""
    unchanged = as_tensors(model, x, differentiated=False)
    positions = _integer_positions(unchanged)
    numbers = positions and _used_as_numbers(call, unchanged, positions, float_dtype(model))
    if floats_of(unchanged):
        warn_left_out("`check_gradients`", [names(unchanged)[at] for at in numbers])
        return unchanged
    return as_tensors(model, x) if numbers else unchanged


def integers_used_as_numbers(model: keras.Layer, x: Structure) -> list[str]:
    """The names of the undeclared integer inputs among the arrays `x` that could be floats."""
    specs, names = declarations(model, x), input_names(model, x)
    positions = [at for at in _integer_positions(x) if specs[at] is None]
    if not positions or not floats_of(x):
        return []
    with Scope(stand_in_values(model.variables)):
        call = functools.partial(model, training=False)
        return [names[at] for at in _used_as_numbers(call, x, positions, float_dtype(model))]


def warn_left_out(owner: str, names: list[str]) -> None:
    if names:
        warnings.warn(
            f"{owner} leaves out the integer input(s) {names}, though they are used as numbers. "
            "To differentiate with respect to them too, pass them as floats.",
            stacklevel=2,
        )


def _used_as_numbers(
    call: TensorFunction, x: Structure, positions: list[int], dtype: str
) -> list[int]:
    """The `positions` of the leaves that have a derivative once they are cast to floats.

    The leaves are cast one at a time, and also together.
    """
    together = _with_paths(call, x, positions, dtype)
    if len(positions) == 1:
        return together
    return [at for at in positions if at in together or _with_paths(call, x, [at], dtype)]


def _with_paths(call: TensorFunction, x: Structure, positions: list[int], dtype: str) -> list[int]:
    found: list[int] = []

    def examine(tensors: Structure) -> None:
        leaves = tree.flatten(tensors)
        linearized = Linearization(
            lambda floats: (call(replace_leaves(tensors, positions, floats)), None),
            [ops.cast(leaves[position], dtype) for position in positions],
        )
        linearized.pull([ops.ones_like(output) for output in linearized.outputs])
        found.extend(itertools.compress(positions, linearized.connected))

    # Each framework has its own way to refuse floats as indices. The integers then stay.
    attempt(lambda: dry_run(examine, x))
    return found


def _is_integer(leaf: Tensor) -> bool:
    return "int" in str(getattr(leaf, "dtype", ""))


def _integer_positions(x: Structure) -> list[int]:
    return [position for position, leaf in enumerate(tree.flatten(x)) if _is_integer(leaf)]
