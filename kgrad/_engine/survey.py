"""What a query needs to know before it compiles, learnt from a pass over two rows."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kgrad._backend import Tensor, native
from kgrad._core.linearization import Linearization
from kgrad._core.state import isolated
from kgrad._core.structures import float_positions, floats_of, replace_leaves, to_tensors
from kgrad._core.tensors import dtype_of
from kgrad._core.types import Structure
from kgrad._engine.data import resize_rows
from kgrad._models import inputs
from kgrad._models.function import ModelFunction
from kgrad._models.heads import Head
from kgrad._models.integers import cast_leaves, data_dtypes
from kgrad._models.layer_tree import all_layers, places
from kgrad._models.taps import call_tap, tapped
from kgrad._models.targets import on_simplex


@dataclasses.dataclass(frozen=True)
class RowSpec:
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
    #: A `RowSpec` for each leaf of what is differentiated, `None` where it has no derivative.
    point: Structure = None
    output: RowSpec = RowSpec((), "float32")
    selected: RowSpec = RowSpec((), "float32")
    #: Numbers that one row produces on its way through the model.
    activations: int = 0
    #: What the output's head is found to be, where no layer shows it.
    head: Head = Head("plain")
    #: The batch size, for a model that accepts only one.
    fixed_rows: int | None = None

    @property
    def point_size(self) -> int:
        return sum(spec.size for spec in tree.flatten(self.point) if spec is not None)

    def cast(self, leaves: list[Any]) -> list[Any]:
        return cast_leaves(leaves, self.dtypes)


def take_survey(function: ModelFunction, x: Structure) -> Survey:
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


def _survey(function: ModelFunction, x: Structure, rows: int) -> Survey:
    leaves = [resize_rows(leaf, rows) for leaf in tree.flatten(x)]
    survey = Survey(data_dtypes(function.model, tree.pack_sequence_as(x, leaves)))
    sample = tree.pack_sequence_as(x, survey.cast(leaves))
    heads = []

    def examine(tensors: Structure) -> None:
        point, run = function.open(tensors)
        if not floats_of(point):
            raise function.no_derivative(tensors)

        def forward(value: Structure) -> tuple[Any, None]:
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

        linearized = Linearization(forward, point)
        linearized.pull([ops.ones_like(linearized.y)])
        if not any(linearized.connected):
            raise function.no_derivative(tensors)
        survey.point = linearized.like_x(
            [_spec(leaf) for leaf in linearized.inputs], drop_unconnected=True
        )

    _dry_run(examine, sample)
    survey.activations = survey.activations // rows + survey.point_size
    if heads == ["unknown"] and survey.output.shape[-1:] > (1,) and _sums_to_one(function, sample):
        survey.head = Head("distribution")
    return survey


def running_order(model: keras.Layer, x: Structure) -> list[str]:
    """The paths of the model's layers, in the order in which they finish."""
    leaves = [resize_rows(leaf, 2) for leaf in tree.flatten(x)]
    sample = tree.pack_sequence_as(
        x, cast_leaves(leaves, data_dtypes(model, tree.pack_sequence_as(x, leaves)))
    )
    order: list[str] = []

    def note(path: str, _: Structure, result: Structure) -> Structure:
        order.append(path)
        return result

    with tapped([call_tap(p.layer, functools.partial(note, p.path)) for p in places(model)]):
        _dry_run(lambda tensors: model(tensors, training=False), sample)
    return order


def _meter(survey: Survey, place: Any) -> Structure:
    def measure(_: Structure, result: Structure) -> Structure:
        # Layers that are not innermost count too, to stand for what they hold inside.
        survey.activations += sum(
            math.prod(size or 1 for size in leaf.shape) for leaf in floats_of(result)
        )
        return result

    return call_tap(place.layer, measure)


def _sums_to_one(function: ModelFunction, sample: Structure) -> bool:
    """Whether the output is a softmax in disguise. Moving the rows rules out coincidence."""
    random = np.random.default_rng(0)
    floats = floats_of(sample)
    moved = [leaf + random.uniform(0, 0.1, leaf.shape).astype(leaf.dtype) for leaf in floats]

    def check(tensors: list[Any]) -> Structure:
        x = replace_leaves(sample, float_positions(sample), tensors)
        return on_simplex(function.pick(function.run(to_tensors(x)))[0])

    return bool(native.program(jit=False)(check, function.model.variables, moved))


def _spec(tensor: Tensor) -> RowSpec:
    return RowSpec(tuple(tensor.shape[1:]), dtype_of(tensor))


def _dry_run(examine: Callable[[Structure], object], sample: Structure) -> None:
    with isolated():
        native.dry_run(examine, to_tensors(sample))
