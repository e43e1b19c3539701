"""Weighted means of the gradient over many points per row, in groups that fit in memory."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from keras import ops, tree

from kgrad._backend import Tensor
from kgrad._core.linearization import Linearization
from kgrad._core.structures import replace_leaves
from kgrad._core.tensors import at_least_float32
from kgrad._core.types import Structure
from kgrad._engine.loop import Batch, Kernel, Step
from kgrad._engine.memory import rows_within_budget
from kgrad._engine.query import Query
from kgrad._engine.shapes import Survey
from kgrad._engine.source import resize_rows
from kgrad._function.model_function import ForwardPass
from kgrad._function.targets import class_of
from kgrad._operators.leading_affine import LeadingAffine
from kgrad._structure.layer_tree import uses_dtype


def plan(query: Query, points_per_row: int, survey: Survey | None = None) -> tuple[int, int]:
    """How many rows, and how many points of each, go into one batch."""
    survey = survey or query.survey
    capacity = query.batching.batch_size or rows_within_budget(survey.activations, survey.weights)
    if not query.is_free:
        return capacity, 1
    groups = -(-points_per_row // capacity)
    group = -(-points_per_row // groups)
    return max(1, capacity // group), group


def over_groups(
    query: Query,
    key: Hashable,
    at_data: Callable[["Neighbourhood"], Structure],
    at_points: Callable[..., Structure],
    groups: Callable[[Step], Iterable[Sequence[np.ndarray]]],
    steps: Callable[[Hashable, Kernel], Iterator[Step]],
    *,
    one_group: bool,
    skip_affine: bool = False,
) -> Iterator[tuple[Structure, Structure]]:
    """For each batch, `at_data(around)`, and `at_points(around, *group)` summed over `groups`."""

    def together(batch: Batch) -> Structure:
        around = Neighbourhood(query, batch, skip_affine).settle()
        return at_data(around), at_points(around, *batch.shared)

    def once(batch: Batch) -> Structure:
        around = Neighbourhood(query, batch, skip_affine).settle()
        return at_data(around), around.chosen

    def each(batch: Batch) -> Structure:
        chosen, *group = batch.shared
        return at_points(Neighbourhood(query, batch, skip_affine, chosen), *group)

    for step in steps((key, one_group), together if one_group else each):
        if one_group:
            (group,) = groups(step)
            yield step.run(*group)
            continue
        found, chosen = dataclasses.replace(
            step, program=query.program((key, "once")), kernel=once
        ).run()
        parts = (step.run(resize_rows(chosen, step.padded_rows), *group) for group in groups(step))
        yield found, functools.reduce(functools.partial(tree.map_structure, np.add), parts)


class Neighbourhood:
    """The target of one batch as a function of the leaves that have a derivative.

    With `skip_affine`, and a model that begins with an affine layer, the function starts after
    that layer: `enter` maps leaves there, and `leave` maps gradients back.
    """

    def __init__(
        self, query: Query, batch: Batch, skip_affine: bool, chosen: Tensor | None = None
    ) -> None:
        self._function, self.batch, self.chosen = query.function, batch, chosen
        specs = tree.flatten(query.survey.point)
        self._positions = [position for position, spec in enumerate(specs) if spec is not None]
        self._split = None
        if skip_affine and query.function.wrt is None:
            self._split = LeadingAffine.of(query.model, batch.x)
        self._point = point = batch.x if self._split else self._function.open(batch.x)[0]
        #: The value of each leaf at the data.
        self.leaves = [at_least_float32(tree.flatten(point)[at]) for at in self._positions]
        self.center = self.leaves
        if self._split:
            split = self._split
            self._affine = Linearization(lambda x: (split.affine(x), None), batch.x)
            self.center = [self._affine.y]

    def settle(self) -> Self:
        """Run the model at the data. What is "predicted" there holds for every other point."""
        y, head = self._function.pick(self._runner(1)(self.center))
        self.chosen = self._function.target.choose(y, head, self.batch.indices)
        self.explained_class = class_of(y, head, self.chosen)
        self.value = self._function.target.scalar(y, self.chosen)
        return self

    def enter(self, leaves: list[Tensor]) -> list[Tensor]:
        return [self._split.affine(leaves[0])] if self._split else leaves

    def leaves_at(self, x: Structure) -> list[Tensor]:
        """The value of each leaf at other data."""
        point = tree.flatten(self._function.open(x)[0])
        return [at_least_float32(point[at]) for at in self._positions]

    def value_at(self, point: list[Tensor]) -> Tensor:
        return self._function.target.scalar(
            self._function.pick(self._runner(1)(point))[0], self.chosen
        )

    def shares(self, begins: list[Tensor], alphas: Tensor, weights: Tensor) -> list[Tensor]:
        """Integrated gradients: of the way from `begins`, the points `alphas`, with `weights`."""
        path = [
            begin + ops.reshape(alphas, (-1, *[1] * len(end.shape))) * (end - begin)
            for begin, end in zip(self.enter(begins), self.center)
        ]
        gradients = self._leave(self.mean_gradient(path, weights))
        return [g * (end - begin) for g, end, begin in zip(gradients, self.leaves, begins)]

    def mean_gradient(self, points: list[Tensor], weights: Tensor) -> list[Tensor]:
        """`points` are `(group, rows, ...)`, and `weights` `(group,)`."""
        group = weights.shape[0]
        run, chosen = self._runner(group), _tile(self.chosen, group)
        linearized = Linearization(
            lambda leaves: (
                self._function.target.scalar(self._function.pick(run(leaves))[0], chosen),
                None,
            ),
            [ops.reshape(point, (-1, *ops.shape(point)[2:])) for point in points],
            half=uses_dtype(self._function.model, "float16"),
        )
        gradients = linearized.pull([ops.ones_like(linearized.y)])
        return [
            ops.reshape(
                ops.matmul(weights[None], ops.reshape(gradient, (group, -1))), ops.shape(point)[1:]
            )
            for gradient, point in zip(gradients, points)
        ]

    def _leave(self, gradients: list[Tensor]) -> list[Tensor]:
        return self._affine.pull(gradients) if self._split else gradients

    def _runner(self, copies: int) -> Callable[[list[Tensor]], ForwardPass]:
        if split := self._split:
            return lambda z: self._function.watch(functools.partial(split.rest, z[0], False))
        x, known = tree.map_structure(lambda each: _tile(each, copies), (self.batch.x, self._point))
        point, run = self._function.open(x, known=known)
        return lambda leaves: run(replace_leaves(point, self._positions, leaves))


def _tile(tensor: Tensor | None, copies: int) -> Structure:
    if tensor is None or copies == 1:
        return tensor
    return ops.tile(tensor, (copies, *[1] * (len(tensor.shape) - 1)))
