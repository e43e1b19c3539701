"""The functions that an export serves, whatever its format."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import keras
from keras import ops, tree

from kgrad._analysis.analysis import analyse_data, at_present_zeros
from kgrad._analysis.integers import as_tensors
from kgrad._backend import Tensor, native
from kgrad._core.passes import tracing
from kgrad._core.structures import layout_of, replace_leaves, widened
from kgrad._core.types import Structure
from kgrad._data.preprocessing import Preprocessed, for_inputs
from kgrad._engine.shapes import measure_shapes
from kgrad._export.attributions import ATTRIBUTIONS
from kgrad._export.signature import examples_of
from kgrad._function.model_function import ModelFunction
from kgrad._function.selection import Selection
from kgrad._operators.columns import Columns, columns_by_derivative
from kgrad._operators.formulas import Options
from kgrad._operators.function_at_point import FunctionAtPoint
from kgrad._operators.table import OPERATORS, derive
from kgrad._structure.layer_tree import require_layer

DERIVATIVES = [name for name in OPERATORS if name != "value"] + list(ATTRIBUTIONS)


class Endpoint(NamedTuple):
    name: str
    function: Callable[..., Structure]
    #: For each argument, a structure of `keras.InputSpec`s.
    specs: list[Structure]


def endpoints_of(
    model: keras.Model,
    selection: Selection,
    signature: Structure,
    rows: Structure,
    names: Sequence[str],
    columns: Columns,
    steps: int,
) -> list[Endpoint]:
    """`serve`, and then an endpoint for each of the derivatives in `names`.

    The model is examined on `rows`, or if that is `None` on invented ones.
    """
    chosen = columns_by_derivative(columns, names)
    invented = examples_of(signature, 32)
    example = invented if rows is None else rows
    inner = for_inputs(require_layer(model), example, selection.preprocess)
    function = ModelFunction.of(model, at_present_zeros(analyse_data(inner, example)), selection)
    plain = [name for name in names if name in OPERATORS]
    with tracing() as trace:
        shapes = measure_shapes(function, example, of_weights=not plain)
    _require_no_python(function.model, trace.calls_host)
    function.target.check_range((None, *shapes.output.shape))
    point, longer = shapes.point, examples_of(signature, 64)
    if any(OPERATORS[name].direction for name in plain) and layout_of(longer) != layout_of(
        invented
    ):
        both = (measure_shapes(function, each).point for each in (invented, longer))
        point = tree.map_structure(_common_sizes, *both)

    def forward(x: Structure) -> Structure:
        outputs = function.model(x, training=False)
        _require_no_python(function.model, native.calls_host())
        return outputs

    def endpoint(name: str) -> Endpoint:
        if name in OPERATORS:
            return _derivative(name, function, point, signature, chosen)
        attribute = ATTRIBUTIONS[name](model, example, function.selection, steps)
        return Endpoint(
            name, lambda x: _servable(function, attribute(_point(function, x))), [signature]
        )

    return [Endpoint("serve", forward, [signature]), *map(endpoint, names)]


def _point(function: ModelFunction, x: Structure) -> Structure:
    """The value to differentiate in. As in a query, half precision is widened to float32."""
    is_raw = isinstance(function.model, Preprocessed)
    return as_tensors(function.model, widened(x)) if is_raw else widened(x)


def _common_sizes(short: Structure, long: Structure) -> Structure:
    """The shapes seen at two input lengths, with `None` for each size that differs."""
    sizes = short and tuple(a if a == b else None for a, b in zip(short.shape, long.shape))
    return short and dataclasses.replace(short, shape=sizes)


def _with_sizes_of(direction: Tensor, like: Tensor) -> Tensor:
    """Give `direction` the shape of `like`, or NaN if their sizes differ at run time.

    JAX gives each unknown size a symbol of its own, and cannot be told that two are equal.
    """
    for axis, (have, want) in enumerate(zip(direction.shape, like.shape)):
        if have is not None and want is not None and have != want:
            same = ops.sum(ops.ones((have,))) == ops.sum(ops.ones((want,)))
            direction = ops.where(
                same,
                ops.take(direction, ops.cumsum(ops.ones((want,), "int32")) - 1, axis=axis),
                float("nan"),
            )
    return direction


def _derivative(
    name: str,
    function: ModelFunction,
    point: Structure,
    signature: Structure,
    columns: Mapping[str, Sequence[int] | None],
) -> Endpoint:
    specs = tree.flatten(point)
    positions = [position for position, spec in enumerate(specs) if spec is not None]

    def compute(x: Structure, direction: Structure) -> Structure:
        subject = FunctionAtPoint.of_model(function, _point(function, x), sums=OPERATORS[name].sums)
        if direction is not None:
            direction = replace_leaves(
                point,
                positions,
                map(
                    _with_sizes_of,
                    tree.flatten(direction),
                    (tree.flatten(subject.x)[at] for at in positions),
                ),
            )
        return _servable(function, derive(subject, [name], Options(direction, columns))[name])

    if OPERATORS[name].direction is None:
        return Endpoint(name, lambda x: compute(x, None), [signature])
    directions = [
        keras.InputSpec(
            shape=(None, *specs[at].shape), dtype=specs[at].dtype, name=f"direction_{at}"
        )
        for at in positions
    ]
    if len(positions) == len(specs):
        return Endpoint(name, compute, [signature, tree.pack_sequence_as(point, directions)])
    return Endpoint(
        name, compute, [signature, directions[0] if len(directions) == 1 else directions]
    )


def _servable(function: ModelFunction, result: Structure) -> Structure:
    """Flatten a result and drop its `None` leaves, which a signature cannot return."""
    _require_no_python(function.model, native.calls_host())
    pairs = tree.flatten_with_path(result)
    if all(len(path) <= 1 and leaf is not None for path, leaf in pairs):
        return result
    return {"__".join(map(str, path)): leaf for path, leaf in pairs if leaf is not None}


def _require_no_python(model: keras.Layer, calls_host: bool) -> None:
    if calls_host:
        raise ValueError(
            f"Model '{model.name}' calls NumPy or Python, which an export cannot hold: it would "
            "fail in any other process. Write that step in `keras.ops`, or save a `.keras` file."
        )
