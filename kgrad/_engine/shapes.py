"""The shapes of what a query differentiates, from a pass whose values are unused."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops, tree

from kgrad._backend import Tensor, native
from kgrad._core.lazy import lazy
from kgrad._core.linearization import Linearization
from kgrad._core.plain_layers import first_order
from kgrad._core.structures import blank_like, distinct, floats_of, present_leaves
from kgrad._core.taps import call_tap, tapped
from kgrad._core.tensors import dtype_of, is_float
from kgrad._core.types import Structure
from kgrad._function.model_function import ForwardPass, ModelFunction
from kgrad._structure.layer_tree import channel_axis, layer_sites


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
class Shapes:
    #: A `RowSpec` for each leaf of what is differentiated, `None` where it has no derivative.
    point: Structure
    output: RowSpec
    #: The kind of that output's head.
    head: str
    #: What is left of the output after `target`.
    selected: RowSpec
    #: Numbers that one row produces on its way through the model.
    activations: int
    #: The model's, and any others that it reads.
    variables: list[keras.Variable]

    @lazy
    def point_specs(self) -> list[RowSpec]:
        return [spec for spec in tree.flatten(self.point) if spec is not None]

    @lazy
    def weights(self) -> int:
        return sum(math.prod(variable.shape) for variable in self.variables)

    @property
    def point_size(self) -> int:
        return sum(spec.size for spec in self.point_specs)


def measure_shapes(function: ModelFunction, x: Structure, of_weights: bool = False) -> Shapes:
    """Raises if a keyword does not fit the model, or nothing has a derivative."""
    rows, layout = function.analysis.dry_rows, channel_axis(function.model)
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

    def forward(run: Callable[[Structure], ForwardPass], value: Structure) -> tuple[Tensor, Any]:
        """The target, and the value of `wrt` if the pass has noted it."""
        activations.clear()
        with tapped([call_tap(site.layer, measure) for site in layer_sites(function.model)]):
            forward_pass = run(value)
        y, head = function.pick(forward_pass)
        if y.shape[0] != rows:
            raise ValueError(
                f"The output must have one row per example. For {rows} rows, model "
                f"'{function.model.name}' gave shape {tuple(y.shape)}. `kgrad.ops.gradient` "
                "differentiates a batch as a whole."
            )
        selected = function.target.select(y, head, ops.zeros((rows,), "int32"))
        found.update(output=spec(y), selected=spec(selected), head=head.kind)
        return selected, forward_pass.point

    def forward_only(tensors: Structure) -> None:
        if isinstance(function.wrt, str) and not function.starts_at_inputs(tensors):
            point = forward(functools.partial(function.shifted, tensors), 0.0)[1]
        else:
            point, run = function.open(tensors)
            forward(run, point)
        found["point"] = tree.map_structure(lambda x: spec(x) if is_float(x) else None, point)
        activations.extend(math.prod(leaf.shape) for leaf in floats_of(point))

    def examine(tensors: Structure) -> None:
        if not of_weights and function.shows_derivative(tensors):
            with native.not_recording():
                return forward_only(tensors)
        point, run = function.open(tensors)
        if of_weights:
            found["point"] = blank_like(forward(run, point)[0])
            return
        if not floats_of(point):
            raise function.no_derivative(tensors)
        linearized = Linearization(lambda value: (forward(run, value)[0], None), point)
        linearized.pull([ops.ones_like(linearized.y)])
        if not any(linearized.connected):
            raise function.no_derivative(tensors)
        if others := [x.shape for x in linearized.inputs if tuple(x.shape[:1]) != (rows,)]:
            raise ValueError(
                f"`wrt` must name a layer with one row for each example. For {rows} rows it gave "
                f"shape {tuple(others[0])}. Name a layer that the model calls on the batch as it "
                f"is. Received: wrt={function.wrt!r}"
            )
        found["point"] = linearized.like_x(
            list(map(spec, linearized.inputs)), drop_unconnected=True
        )
        activations.extend(math.prod(leaf.shape) for leaf in linearized.inputs)

    with first_order():
        read = function.analysis._replace(x=x).dry_run(examine)
    variables = distinct([*function.model.variables, *read])
    return Shapes(**found, activations=max(1, sum(activations) // rows), variables=variables)


def shapes_of(function: ModelFunction, x: Structure, of_weights: bool) -> Shapes:
    """`measure_shapes`, once for each size of the rows of `x`. Their dtypes are the model's."""
    sizes = tuple(leaf.shape[1:] for leaf in present_leaves(x))
    key = measure_shapes, function.key, sizes, of_weights
    return function.cache.conclusions.get(key, lambda: measure_shapes(function, x, of_weights))
