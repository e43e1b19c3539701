"""What a query needs to know before it compiles, learnt from passes over a few rows."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Hashable
from typing import Any

import keras
from keras import ops, tree

from kgrad._analysis.behaviour import Behaviour, share_behaviour, try_model
from kgrad._analysis.cache import ModelCache, cache_of
from kgrad._analysis.integers import cast_leaves, data_dtypes
from kgrad._analysis.samples import PROBE_ROWS, finite_rows
from kgrad._backend import Tensor, native
from kgrad._core.linearization import Linearization
from kgrad._core.state import isolated
from kgrad._core.structures import blank_like, floats_of, layout_of, to_tensors
from kgrad._core.taps import call_tap, tapped
from kgrad._core.tensors import dtype_of
from kgrad._core.types import Structure
from kgrad._engine.source import count_rows, resize_rows
from kgrad._function.detours import without_detours
from kgrad._function.model_function import ModelFunction
from kgrad._structure.inputs import check_shapes, declarations
from kgrad._structure.layer_tree import all_layers, channel_axis, places

# Data with more numbers than this is not tried whole after a few of its rows have failed.
_MAX_WHOLE = 2**27


@dataclasses.dataclass(frozen=True)
class RowSpec:
    """The shape of a tensor without its rows."""

    shape: tuple[int, ...]
    dtype: str
    channel_axis: int = -1

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Intake:
    """How a model takes data of one layout, whatever is asked of it."""

    #: The dtype to feed each leaf of `x` in; `None` leaves it as it is.
    dtypes: list[str | None]
    behaviour: Behaviour
    #: The batch size, for a model that accepts only one.
    fixed_rows: int | None = None

    def cast(self, x: Structure) -> Structure:
        return _cast(x, self.dtypes)


@dataclasses.dataclass(frozen=True)
class Survey:
    #: A `RowSpec` for each leaf of what is differentiated, `None` where it has no derivative.
    point: Structure
    output: RowSpec
    #: The kind of that output's head.
    head: str
    selected: RowSpec
    #: Numbers that one row produces on its way through the model.
    activations: int
    #: The model's, and any others that it reads.
    variables: list[keras.Variable]

    @functools.cached_property
    def point_specs(self) -> list[RowSpec]:
        return [spec for spec in tree.flatten(self.point) if spec is not None]

    @functools.cached_property
    def weights(self) -> int:
        return sum(math.prod(variable.shape) for variable in self.variables)

    @property
    def point_size(self) -> int:
        return sum(spec.size for spec in self.point_specs)


def intake_of(
    model: keras.Layer, x: Structure, batch_size: int | None = None, cache: ModelCache | None = None
) -> Intake:
    """Tries the model on a few rows, once. If it takes only whole batches, on one of those."""
    cache, key = cache or cache_of(model), ("intake", layout_of(x))
    return cache.get(key, lambda: _intake(model, x, batch_size, key), _is_general)


def _is_general(intake: Intake) -> bool:
    return intake.behaviour.settled and intake.fixed_rows is None


def _intake(model: keras.Layer, x: Structure, batch_size: int | None, key: Hashable) -> Intake:
    check_shapes(model, x)
    # A declared batch size rarely binds: a Sequential keeps that of the batch that built it.
    declared = [spec.shape[0] for spec in declarations(model, x) if spec is not None]
    states = [
        layer.states
        for layer in all_layers(model)
        if getattr(layer, "stateful", False) and getattr(layer, "states", None)
    ]
    bound = tree.flatten(states)[0].shape[0] if states else None
    rows = bound or next(iter(declared), None) or min(batch_size or sys.maxsize, count_rows(x))

    def attempt(sample: Structure, fixed_rows: int | None) -> Intake:
        dtypes = data_dtypes(model, sample)
        return Intake(
            dtypes, try_model(model, _cast(sample, dtypes), any_rows=not fixed_rows), fixed_rows
        )

    def examine() -> Intake:
        whole_size = rows * sum(
            math.prod(leaf.shape[1:]) for leaf in tree.flatten(x) if leaf is not None
        )
        try:
            if not bound:
                intake = attempt(finite_rows(x, PROBE_ROWS), None)
                if all(output.depends_on != "number" for output in intake.behaviour.outputs):
                    if intake.behaviour.settled:
                        share_behaviour(model, x, intake.behaviour)
                    return intake
        except Exception:  # An error about something else comes again below.
            if whole_size > _MAX_WHOLE:
                raise
        return attempt(tree.map_structure(lambda leaf: resize_rows(leaf, rows), x), rows)

    return cache_of(model).get(
        (key, rows),
        examine,
        lambda intake: intake.fixed_rows is not None and intake.behaviour.settled,
    )


def take_survey(
    function: ModelFunction, x: Structure, intake: Intake, *, of_weights: bool = False
) -> Survey:
    """Raises if a keyword does not fit the model, or nothing has a derivative."""
    rows, layout = intake.fixed_rows or 2, channel_axis(function.model)
    activations: list[int] = []
    found: dict[str, Any] = {}

    def spec(tensor: Tensor) -> RowSpec:
        shape = tuple(tensor.shape[1:])
        # Colour channels are few, which tells more than the layers do: a model may transpose.
        few = [axis for axis in (0, -1) if len(shape) > 2 and shape[axis] <= 4]
        return RowSpec(shape, dtype_of(tensor), few[0] if len(few) == 1 else layout)

    def measure(_: Structure, result: Structure) -> Structure:
        # Layers that are not innermost count too, to stand for what they hold inside.
        activations.extend(
            math.prod(size or 1 for size in leaf.shape) for leaf in floats_of(result)
        )
        return result

    def examine(tensors: Structure) -> None:
        point, run = function.open(tensors)
        if not floats_of(point) and not of_weights:
            raise function.no_derivative(tensors)

        def forward(value: Structure) -> Tensor:
            activations.clear()
            with tapped([call_tap(place.layer, measure) for place in places(function.model)]):
                forward_pass = run(value)
            y, head = function.pick(forward_pass)
            if y.shape[0] != rows:
                raise ValueError(
                    f"The output must have one row per example. For {rows} rows, model "
                    f"'{function.model.name}' gave shape {tuple(y.shape)}. `kgrad.ops.gradient` "
                    "differentiates a batch as a whole."
                )
            selected = function.target.select(y, head, ops.zeros((rows,), "int32"))
            found.update(
                output=spec(y),
                selected=spec(selected),
                head=head.kind,
            )
            return selected

        if of_weights:
            found["point"] = blank_like(forward(point))
            return
        linearized = Linearization(lambda value: (without_detours(forward, value), None), point)
        linearized.pull([ops.ones_like(linearized.y)])
        if not any(linearized.connected):
            raise function.no_derivative(tensors)
        found["point"] = linearized.like_x(
            list(map(spec, linearized.inputs)), drop_unconnected=True
        )
        activations.extend(math.prod(leaf.shape) for leaf in linearized.inputs)

    read = dry_run(examine, x, intake)
    variables = {id(variable): variable for variable in (*function.model.variables, *read)}
    return Survey(
        **found, activations=max(1, sum(activations) // rows), variables=list(variables.values())
    )


def dry_run(
    examine: Callable[[Structure], object], x: Structure, intake: Intake
) -> list[keras.Variable]:
    """Call `examine` on tensors like a few rows of `x`. Return the variables that it read."""
    if intake.fixed_rows:
        sample = tree.map_structure(lambda leaf: resize_rows(leaf, intake.fixed_rows or 0), x)
    else:
        sample = finite_rows(x, 2)
    with isolated() as scope:
        native.dry_run(examine, to_tensors(intake.cast(sample)))
    return list(scope.reads.values())


def _cast(x: Structure, dtypes: list[str | None]) -> Structure:
    if not tree.is_nested(x):
        return cast_leaves([x], dtypes)[0]
    return tree.pack_sequence_as(x, cast_leaves(tree.flatten(x), dtypes))
