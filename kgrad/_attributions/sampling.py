"""Weighted means of the gradient over many points per row, in groups that fit in memory."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from keras import ops, tree

from kgrad._backend import Tensor, devices
from kgrad._core.linearization import Linearization
from kgrad._core.structures import replace_leaves
from kgrad._core.taps import tapped
from kgrad._core.tensors import as_matrix, at_least_float32, tile_rows
from kgrad._core.types import Structure
from kgrad._data.rows import resize_rows
from kgrad._engine.loop import Kernel, Step, steps_of
from kgrad._engine.memory import rows_within_budget
from kgrad._engine.query import Batch, Query
from kgrad._engine.scheduling import ahead, outcomes
from kgrad._engine.shapes import Shapes
from kgrad._function.model_function import ForwardPass
from kgrad._function.padding import Padding
from kgrad._function.targets import class_of
from kgrad._operators.leading_affine import LeadingAffine
from kgrad._structure.layer_tree import uses_dtype

#: Gives the arrays of each group of a step's points. A group has `step.copies` of them.
Groups = Callable[[Step], Iterable[Sequence[np.ndarray]]]


def _group_sizes(query: Query, points_per_row: int, shapes: Shapes) -> tuple[int, int]:
    """How many rows, and how many points of each, go into one batch."""
    capacity = query.batching.batch_size or rows_within_budget(shapes.activations, shapes.weights)
    if not query.is_free:
        return capacity, 1
    count = devices.count()  # Devices share rows, so each must have room for a whole group.
    groups = -(-points_per_row // max(1, capacity // count))
    group = -(-points_per_row // groups)
    return max(count, capacity // group), group


class Sampling(NamedTuple):
    """What a method computes for a batch. Both kernels take a `Neighbourhood` first."""

    #: Computes what is needed once for each row.
    at_data: Kernel
    #: Also takes the arrays of one group of points. Its results are summed over the groups.
    at_points: Kernel
    skips_affine: bool = False

    def over_data(
        self, query: Query, points: int, shapes: Shapes, groups_of: Groups, **options: Any
    ) -> Iterator[tuple[Step, tuple[Structure, Structure]]]:
        """Each batch with the results of both kernels. The `options` are those of `steps_of`."""
        rows, copies = _group_sizes(query, points, shapes)
        both, at_points = (Kernel(f, (self,), is_one_pass=True) for f in (_at_both, _at_points))

        def in_groups(step: Step) -> tuple[Structure, Structure]:
            found, chosen = step.run(Kernel(_at_data, (self,), is_one_pass=True))
            chosen = resize_rows(chosen, step.padded_rows)
            started = (step.start(at_points, chosen, *group) for group in groups_of(step))
            parts = (fetch() for fetch in ahead(started))
            return found, functools.reduce(functools.partial(tree.map_structure, np.add), parts)

        def start(step: Step) -> Callable[[], tuple[Structure, Structure]]:
            if step.copies < points:
                return functools.partial(in_groups, step)
            (group,) = groups_of(step)
            return step.start(both, *group)

        kernel = both if copies == points else at_points
        batches = steps_of(query, kernel, rows, width=points, **options)
        return outcomes((step._replace(copies=copies) for step in batches), start)


def _at_both(query: Query, batch: Batch, sampling: Sampling) -> Structure:
    around = Neighbourhood(query, batch, sampling.skips_affine).settle()
    return sampling.at_data(around), sampling.at_points(around, *batch.shared)


def _at_data(query: Query, batch: Batch, sampling: Sampling) -> Structure:
    around = Neighbourhood(query, batch, sampling.skips_affine).settle()
    return sampling.at_data(around), around.chosen


def _at_points(query: Query, batch: Batch, sampling: Sampling) -> Structure:
    chosen, *group = batch.shared
    return sampling.at_points(Neighbourhood(query, batch, sampling.skips_affine, chosen), *group)


class Neighbourhood:
    """The target of one batch as a function of the leaves that have a derivative.

    With `skip_affine`, and a model that begins with an affine layer, the function starts after
    that layer: `enter` maps leaves there, and `leave` maps gradients back.
    """

    def __init__(
        self, query: Query, batch: Batch, skip_affine: bool, chosen: Tensor | None = None
    ) -> None:
        self._function, self.batch, self.chosen = query.function, batch, chosen
        specs = tree.flatten(query.shapes.point)
        self._positions = [position for position, spec in enumerate(specs) if spec is not None]
        self._split = None
        if skip_affine and query.function.wrt is None:
            self._split = LeadingAffine.of(query.model, batch.x)
        self._point = point = batch.x if self._split else self._function.open(batch.x)[0]
        #: The value of each leaf at the data.
        self.leaves = [at_least_float32(tree.flatten(point)[at]) for at in self._positions]
        self.center, self._padding = self.leaves, Padding(query.function, batch.x)
        if self._split:
            split = self._split
            self._affine = Linearization(lambda x: (split.affine(x), None), batch.x)
            self.center = [self._affine.y]

    def settle(self) -> Self:
        """Run the model at the data, to fix the class that "predicted" means at all points."""
        y, head = self._function.pick(self._runner(1)(self.center))
        self.chosen = self._function.target.choose(y, head, self.batch.indices)
        self.explained_class = class_of(y, head, self.chosen)
        self.value = self._function.target.scalar(y, self.chosen)
        return self

    def enter(self, leaves: list[Tensor]) -> list[Tensor]:
        return [self._split.affine(leaves[0])] if self._split else leaves

    def baseline(self, is_data: bool) -> list[Tensor]:
        """The value of each leaf at the batch's argument, which `is_data` or is those values."""
        if not is_data:
            return self.batch.argument
        point = tree.flatten(self._function.open(self.batch.argument)[0])
        return [at_least_float32(point[at]) for at in self._positions]

    def value_at(self, point: list[Tensor]) -> Tensor:
        return self._function.target.scalar(
            self._function.pick(self._runner(1)(point))[0], self.chosen
        )

    def shares(self, begins: list[Tensor], alphas: Tensor, weights: Tensor) -> list[Tensor]:
        """One group's part of the integrated gradients along the path from `begins`.

        `alphas` are the group's positions on that path, and `weights` their quadrature weights.
        """
        path = [
            begin + ops.reshape(alphas, (-1, *[1] * len(end.shape))) * (end - begin)
            for begin, end in zip(self.enter(begins), self.center)
        ]
        gradients = self._leave(self.mean_gradient(path, weights))
        return list(map(_share, gradients, begins, self.leaves))

    def value_and_shares(self, begins: list[Tensor], alphas: Tensor) -> tuple[Tensor, Tensor]:
        """At one position for each row: the target, and the rate of its shares as a matrix."""
        point = [
            begin + ops.reshape(alphas, (-1, *[1] * (len(end.shape) - 1))) * (end - begin)
            for begin, end in zip(begins, self.leaves)
        ]
        value, gradients = self._value_and_gradient(point, 1)
        return value, as_matrix(list(map(_share, gradients, begins, self.leaves)))

    def mean_gradient(self, points: list[Tensor], weights: Tensor) -> list[Tensor]:
        """The gradients at `points`, `(group, rows, ...)`, summed with `weights`, `(group,)`."""
        group = weights.shape[0]
        rows = [ops.reshape(point, (-1, *ops.shape(point)[2:])) for point in points]
        gradients = self._value_and_gradient(rows, group)[1]
        return [
            ops.reshape(
                ops.matmul(weights[None], ops.reshape(gradient, (group, -1))), ops.shape(point)[1:]
            )
            for gradient, point in zip(gradients, points)
        ]

    def _value_and_gradient(self, point: list[Tensor], copies: int) -> tuple[Tensor, list[Tensor]]:
        function, run, chosen = self._function, self._runner(copies), tile_rows(self.chosen, copies)
        linearized = Linearization(
            lambda leaves: (function.target.scalar(function.pick(run(leaves))[0], chosen), None),
            point,
            half=uses_dtype(function.model, "float16"),
        )
        return linearized.y, linearized.pull([ops.ones_like(linearized.y)])

    def _leave(self, gradients: list[Tensor]) -> list[Tensor]:
        return self._affine.pull(gradients) if self._split else gradients

    def _runner(self, copies: int) -> Callable[[list[Tensor]], ForwardPass]:
        run = self._plain_runner(copies)

        def with_padding(leaves: list[Tensor]) -> ForwardPass:
            with tapped(self._padding.taps(copies)):
                return run(leaves)

        return with_padding

    def _plain_runner(self, copies: int) -> Callable[[list[Tensor]], ForwardPass]:
        if split := self._split:
            return lambda z: self._function.watch(functools.partial(split.rest, z[0], False))
        x, known = tree.map_structure(
            lambda each: tile_rows(each, copies), (self.batch.x, self._point)
        )
        point, run = self._function.open(x, known=known)
        return lambda leaves: run(replace_leaves(point, self._positions, leaves))


def _share(gradient: Tensor, begin: Tensor, end: Tensor) -> Tensor:
    """An entry that does not move has no share, even where its gradient is infinite."""
    return ops.where(ops.equal(end, begin), ops.zeros_like(gradient), gradient) * (end - begin)
