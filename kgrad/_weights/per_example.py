"""Each example's weight gradients: by formula where that is seen to hold, else by autodiff."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops, tree

from kgrad._backend import Tensor, native
from kgrad._core.linearization import Linearization
from kgrad._core.passes import tracing
from kgrad._core.state import isolated
from kgrad._core.structures import replace_leaves, widened
from kgrad._core.tensors import ramp
from kgrad._core.types import Data, LossLike, Structure
from kgrad._data.streams import has_targets, is_stream
from kgrad._engine.batching import Batching
from kgrad._engine.loop import Batch, Step
from kgrad._engine.loss_query import LossQuery
from kgrad._engine.query import Query
from kgrad._engine.source import slice_rows
from kgrad._function.selection import Selection
from kgrad._structure.layer_tree import all_layers, require_layer, uses_dtype
from kgrad._weights.choosing import WeightsLike, chosen_weights
from kgrad._weights.formulas import Gradients, gradients_of, point_of
from kgrad._weights.upstreams import upstreams_at

#: Turns the `Gradients` of a weight into what is wanted. It also gets a 1 for each real row.
Reduction: TypeAlias = Callable[[Gradients, Tensor], Tensor]
#: The passes that a row counts for: its upstreams are kept, and a convolution's windows.
WIDTH = 2
# Each use of a weight leaves a gradient of its own, until they are added.
_USES = 4


class Plan(NamedTuple):
    #: The paths of the weights that take a formula, and of those that do not.
    by_formula: tuple[str, ...]
    by_row: tuple[str, ...]
    #: Whether autodiff can take those rows side by side.
    vectorized: bool
    #: Whether the trial's gradients were finite and not zero, and so could tell.
    settled: bool


class ExampleGradients:
    """Of the loss if there are targets, else of the target."""

    def __init__(
        self,
        model: keras.Layer,
        x: Data,
        y: Data,
        weights: WeightsLike,
        loss: LossLike,
        sample_weight: Data,
        selection: Selection,
        batching: Batching,
        *,
        of_loss: bool = False,
    ) -> None:
        of_loss |= y is not None or loss is not None or sample_weight is not None
        if is_stream(x) and not of_loss:
            x, of_loss = has_targets(require_layer(model), x)
            of_loss &= selection.target.kind == "default"
        if of_loss and (selection.target.kind != "default" or selection.logits):
            raise ValueError(
                "With `y` the loss is differentiated, so `target` and `logits` do not apply. Leave "
                "out one or the other."
            )
        self.query = (
            LossQuery(model, x, y, loss, sample_weight, selection, batching, of_weights=True)
            if of_loss
            else Query(model, x, selection, batching, of_weights=True)
        )
        self.query.rows.require_own_rows(self.query.model, "A weight gradient")
        self.weights = chosen_weights(require_layer(model), weights)
        self._key = self.query.key, getattr(self.query, "loss_key", None), tuple(self.weights)
        self.plan = self.query.remember(
            ("plan", self._key), self._make_plan, lambda plan: plan.settled
        )

    def results(
        self, name: str, reduce: Reduction, *, per_row: bool, width: int
    ) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """Each batch's rows, and `reduce` of each reached weight: a sum, unless `per_row`."""
        query, plan = self.query, self.plan
        looped = () if plan.vectorized else plan.by_row

        def together(batch: Batch) -> Structure:
            found = self._by_formula(batch, plan.by_formula) if plan.by_formula else {}
            found |= self._vectorized(batch, plan.by_row) if plan.vectorized else {}
            return {path: reduce(each, batch.shared[0]) for path, each in found.items()}

        def by_row(batch: Batch) -> Structure:
            gradients = self.of_batch(batch, looped, batch.shared[0])
            return {
                path: reduce(Gradients.of(g[None]), ops.ones((1,), g.dtype))
                for path, g in gradients.items()
            }

        if plan.vectorized:
            size = sum(math.prod(self.weights[path].shape) for path in plan.by_row)
            width += _USES * size // query.survey.activations
        key = name, self._key, plan
        for step in query.steps(key, together, query.capacity(width), width=width):
            places, found = np.arange(step.padded_rows), {}
            if plan.by_formula or plan.vectorized:
                whole = step if per_row else dataclasses.replace(step, rows=step.padded_rows)
                found = whole.run((places < step.rows).astype(query.dtype))
            if looped:
                single = dataclasses.replace(
                    step, program=query.program(("by row", key)), kernel=by_row
                )
                parts = (self._one_row(single, row) for row in range(step.rows))
                if per_row:
                    found |= tree.map_structure(lambda *each: np.concatenate(each), *parts)
                else:
                    found |= functools.reduce(functools.partial(tree.map_structure, np.add), parts)
            yield step.rows, found

    def whole(self) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """The `results` that are the gradients themselves."""
        width = WIDTH + self.size // self.query.survey.activations
        return self.results("whole", lambda each, _: each.whole(), per_row=True, width=width)

    @property
    def size(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights.values())

    def values(self, batch: Batch) -> Tensor:
        """What is differentiated, `(rows,)`."""
        function = self.query.function
        run = function.run(batch.x)
        if isinstance(self.query, LossQuery):
            return self.query.losses(batch, run.outputs)
        y, head = function.pick(run)
        function.warn_if_logits_are_summed(y, head)
        return function.target.scalar(y, function.target.choose(y, head, batch.indices))

    def of_batch(self, batch: Batch, paths: Sequence[str], shares: Tensor) -> dict[str, Tensor]:
        """By autodiff, the sum of the rows' gradients times their `shares`, for those reached."""
        variables = [self.weights[path] for path in paths]
        linearized = Linearization(
            lambda _: (self.values(batch), None),
            [],
            variables=variables,
            half=uses_dtype(self.query.model, "float16"),
        )
        gradients = widened(linearized.pull([shares]))
        return dict(itertools.compress(zip(paths, gradients), linearized.connected))

    def _one_row(self, step: Step, row: int) -> dict[str, np.ndarray]:
        dtype = self.query.dtype
        if self.query.is_free:
            return dataclasses.replace(
                step,
                batch=Batch(*slice_rows(tuple(step.batch), row, row + 1)),
                rows=1,
                padded_rows=1,
            ).run(np.ones(1, dtype))
        return dataclasses.replace(step, rows=step.padded_rows).run(
            np.eye(step.padded_rows, dtype=dtype)[row]
        )

    def _vectorized(self, batch: Batch, paths: Sequence[str]) -> dict[str, Gradients]:
        per_row = list(batch[:-1])
        leaves = tree.flatten(per_row)
        given = [position for position, leaf in enumerate(leaves) if leaf is not None]

        def of_row(tensors: list[Tensor]) -> list[Tensor]:
            row = Batch(*replace_leaves(per_row, given, tensors))
            with isolated():
                found = self.of_batch(row, paths, ops.ones((1,)))
            return [found[path] for path in paths]

        stacked = native.map_rows(of_row, [leaves[position] for position in given])
        return dict(zip(paths, map(Gradients.of, stacked)))

    def _by_formula(self, batch: Batch, paths: Collection[str]) -> dict[str, Gradients]:
        wanted = {id(self.weights[path]): path for path in paths}
        owners = [
            layer
            for layer in dict.fromkeys(all_layers(self.query.model))
            if point_of(layer) and wanted.keys() & set(map(id, layer.weights))
        ]
        found: dict[int, Gradients] = {}
        for layer, calls in upstreams_at(
            self.query.model, owners, lambda: self.values(batch), batch.x
        ).items():
            # A layer that does not keep the rows on its first axis has no formula.
            with contextlib.suppress(RuntimeError, TypeError, ValueError):
                found |= gradients_of(layer, calls)
        return {wanted[key]: gradients for key, gradients in found.items() if key in wanted}

    def _make_plan(self) -> Plan:
        sizes, reached = self._compare(self._by_formula, list(self.weights))
        if not reached:
            raise ValueError(
                "The result does not depend differentiably on any of the weights "
                f"{list(self.weights)[:20]}."
            )
        # A gradient that is zero here, as behind a dead ReLU, confirms nothing.
        held = tuple(path for path in _agreeing(sizes) if sizes[path][1] > 0)
        others = tuple(path for path in self.weights if path in reached and path not in held)
        vectorized = False
        if others and self.query.is_free:
            # Each framework has its own ways to fail at this, and the loop needs none of it.
            with contextlib.suppress(Exception):
                vectorized = len(_agreeing(self._compare(self._vectorized, others)[0])) == len(
                    others
                )
        return Plan(held, others, vectorized, bool(_largest(sizes)) or not sizes)

    def _compare(
        self, method: Callable[[Batch, Any], dict[str, Gradients]], paths: Sequence[str]
    ) -> tuple[dict[str, np.ndarray], Collection[str]]:
        """The error and the size of what `method` gives, and the paths that autodiff reaches."""

        def trial(batch: Batch) -> Structure:
            with tracing() as trace:
                shares = ramp(self.values(batch))
            expected, sizes = self.of_batch(batch, paths, shares), {}
            # A model that takes derivatives uses its kernels backward too, which no formula sees.
            hopeless = trace.has_derivatives and method == self._by_formula
            for path, gradients in ({} if hopeless else method(batch, list(expected))).items():
                whole = gradients.whole()
                error = ops.tensordot(shares, whole, 1) - expected[path]
                sizes[path] = ops.stack([ops.max(ops.abs(error)), ops.max(ops.abs(whole))])
            return sizes, {path: ops.zeros(1) for path in expected}

        return self.query.trial_step(trial).run()


def _largest(sizes: dict[str, np.ndarray]) -> float:
    return max((size for _, size in sizes.values() if np.isfinite(size)), default=0)


def _agreeing(sizes: dict[str, np.ndarray]) -> list[str]:
    largest = _largest(sizes)
    return [path for path, (error, size) in sizes.items() if error <= 1e-4 * size + 1e-7 * largest]
