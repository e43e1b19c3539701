"""What a query needs to know before it compiles, learnt from a pass over two rows."""

import contextlib
import dataclasses
import functools
import math
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.data import resize_rows
from kgrad._backend import native
from kgrad._models import inputs
from kgrad._models.function import ModelFunction
from kgrad._models.layer_tree import all_layers, places
from kgrad._models.state import isolated
from kgrad._models.taps import call_tap, tapped
from kgrad._models.targets import on_simplex
from kgrad._models.tensors import dtype_of, is_float, replace_leaves
from kgrad.ops._linearization import Linearization, float_positions, floats_of


@dataclasses.dataclass(frozen=True)
class Spec:
    """The shape of a tensor without its rows."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass
class Survey:
    #: The dtype to feed each leaf of `x` in; `None` leaves it as it is.
    dtypes: list[str | None]
    #: A `Spec` for each leaf of what is differentiated, `None` where it has no derivative.
    point: Any = None
    output: Spec = Spec((), "float32")
    selected: Spec = Spec((), "float32")
    #: Numbers that one row produces on its way through the model.
    activations: int = 0
    sums_to_one: bool = False
    #: The batch size, for a model that accepts only one.
    fixed_rows: int | None = None

    @property
    def point_size(self) -> int:
        return sum(spec.size for spec in tree.flatten(self.point) if spec is not None)

    def cast(self, leaves: list[Any]) -> list[Any]:
        return [_cast(leaf, dtype) for leaf, dtype in zip(leaves, self.dtypes)]


def take_survey(function: ModelFunction, x: Any) -> Survey:
    """Raises if a keyword does not fit the model, or nothing has a derivative."""
    # A declared batch size rarely binds: a Sequential keeps that of the batch that built it.
    declared = [
        spec.shape[0] for spec in inputs.declarations(function.model, x) if spec is not None
    ]
    if not declared or declared[0] is None:
        return _survey(function, x, 2)
    if not any(getattr(layer, "stateful", False) for layer in all_layers(function.model)):
        with contextlib.suppress(Exception):  # An error about something else comes again below.
            return _survey(function, x, 3 if declared[0] == 2 else 2)
    return dataclasses.replace(_survey(function, x, declared[0]), fixed_rows=declared[0])


def _survey(function: ModelFunction, x: Any, rows: int) -> Survey:
    leaves = [resize_rows(leaf, rows) for leaf in tree.flatten(x)]
    survey = Survey(_dtypes(function.model, x, leaves))
    sample = tree.pack_sequence_as(x, survey.cast(leaves))
    heads = []

    def examine(tensors: Any) -> None:
        point, run = function.open(tensors)
        if not floats_of(point):
            raise function.no_derivative(tensors)

        def forward(value: Any) -> tuple[Any, None]:
            with tapped([_meter(survey, place) for place in places(function.model)]):
                y, head = function.pick(run(value))
            if y.shape[0] != rows:
                raise ValueError(
                    f"The output must have one row per example. For {rows} rows, model "
                    f"'{function.model.name}' gave shape {tuple(y.shape)}."
                )
            heads.append(head.kind)
            survey.output = _spec(y)
            any_index = ops.zeros((rows,), "int32")
            selected = function.target.select(y, head, any_index)
            survey.selected = _spec(selected)
            return selected, None

        first = Linearization(forward, point)
        first.pull([ops.ones_like(first.y)])
        if not any(first.connected):
            raise function.no_derivative(tensors)
        survey.point = first.like_x([_spec(leaf) for leaf in first.inputs], drop_unconnected=True)

    _dry_run(examine, sample)
    survey.activations = survey.activations // rows + survey.point_size
    if heads == ["unknown"] and survey.output.shape[-1:] > (1,):
        survey.sums_to_one = _sums_to_one(function, sample)
    return survey


def running_order(model: keras.Layer, x: Any) -> list[str]:
    """The paths of the model's layers, in the order in which they finish."""
    leaves = [resize_rows(leaf, 2) for leaf in tree.flatten(x)]
    sample = tree.pack_sequence_as(x, Survey(_dtypes(model, x, leaves)).cast(leaves))
    order: list[str] = []

    def note(path: str, _: Any, result: Any) -> Any:
        order.append(path)
        return result

    with tapped([call_tap(p.layer, functools.partial(note, p.path)) for p in places(model)]):
        _dry_run(lambda tensors: model(tensors, training=False), sample)
    return order


def _meter(survey: Survey, place: Any) -> Any:
    def measure(_: Any, result: Any) -> Any:
        # Layers that are not innermost count too, to stand for what they hold inside.
        survey.activations += sum(
            math.prod(size or 1 for size in leaf.shape) for leaf in floats_of(result)
        )
        return result

    return call_tap(place.layer, measure)


def _sums_to_one(function: ModelFunction, sample: Any) -> bool:
    """Whether the output is a softmax in disguise. Moving the rows rules out coincidence."""
    random = np.random.default_rng(0)
    floats = floats_of(sample)
    moved = [leaf + random.uniform(0, 0.1, leaf.shape).astype(leaf.dtype) for leaf in floats]

    def check(tensors: list[Any]) -> Any:
        x = replace_leaves(sample, float_positions(sample), tensors)
        return on_simplex(function.pick(function.run(_tensors(x)))[0])

    return bool(native.program(jit=False)(check, function.model.variables, moved))


def _dtypes(model: keras.Layer, x: Any, leaves: list[Any]) -> list[str | None]:
    floatx = inputs.float_dtype(model)
    dtypes: list[str | None] = []
    undecided = []
    for position, (leaf, spec) in enumerate(zip(leaves, inputs.declarations(model, x))):
        if leaf is None or (spec is not None and spec.dtype == "string"):
            dtypes.append(None)
        elif spec is not None:
            dtypes.append(floatx if is_float(spec) else spec.dtype)
        else:
            # A DataFrame of mixed columns is an array of objects.
            mixed = leaf.dtype.kind == "O" and not isinstance(leaf.flat[0], str | bytes)
            dtypes.append(floatx if is_float(leaf) or mixed else None)
            undecided += [position] * (leaf.dtype.kind in "iu")
    # A subclassed model declares nothing: integers are numbers if, as floats, they have a path.
    for position in undecided:
        trial = [floatx if at == position else dtype for at, dtype in enumerate(dtypes)]
        sample = tree.pack_sequence_as(x, list(map(_cast, leaves, trial)))
        all_floats = [floatx if at in undecided else dtype for at, dtype in enumerate(dtypes)]
        fallback = tree.pack_sequence_as(x, list(map(_cast, leaves, all_floats)))
        if _has_path(model, sample, position) or _has_path(model, fallback, position):
            dtypes[position] = floatx
    return dtypes


def _has_path(model: keras.Layer, sample: Any, position: int) -> bool:
    found = []

    def examine(tensors: Any) -> None:
        first = Linearization(lambda value: (model(value, training=False), None), tensors)
        first.pull([ops.ones_like(output) for output in first.outputs])
        found.append(first.connected[float_positions(tensors).index(position)])

    try:
        _dry_run(examine, sample)
    except Exception:  # Each framework has its own way to refuse floats as indices.
        return False
    return found[0]


def _dry_run(examine: Any, sample: Any) -> None:
    with isolated():
        native.dry_run(examine, _tensors(sample))


def _tensors(arrays: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray):
            return leaf
        return ops.convert_to_tensor(leaf, leaf.dtype.name if is_float(leaf) else None)

    return tree.map_structure(convert, arrays)


def _cast(leaf: Any, dtype: str | None) -> Any:
    try:
        return leaf if dtype is None else leaf.astype(dtype, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`x` must hold numbers, to be read as {dtype}; encode text and fill in missing "
            f"values first. Received an array of {leaf.dtype}: {error}"
        ) from None


def _spec(tensor: Any) -> Spec:
    return Spec(tuple(tensor.shape[1:]), dtype_of(tensor))
