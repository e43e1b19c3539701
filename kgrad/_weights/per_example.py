"""Each example's weight gradients: by formula where the analysis allows one, else by autodiff."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.cache import remembered
from kgrad._analysis.probes import attempt
from kgrad._analysis.samples import sample_rows
from kgrad._analysis.verdicts import Until, Verdict, require_own_rows
from kgrad._analysis.weight_uses import WeightUses, weight_uses
from kgrad._backend import Tensor, native
from kgrad._core.plain_layers import first_order
from kgrad._core.state import isolated
from kgrad._core.structures import replace_leaves, to_tensors, widened
from kgrad._core.tensors import ramp
from kgrad._core.types import Structure
from kgrad._data.arrays import narrowed
from kgrad._data.rows import count_rows, slice_rows
from kgrad._engine.loop import Kernel, Step, steps_of
from kgrad._engine.query import Batch, Query
from kgrad._engine.scheduling import outcomes
from kgrad._operators.weight_pass import WeightPass
from kgrad._structure.layer_tree import require_layer, uses_dtype, weight_paths
from kgrad._weights.choosing import WeightsLike, chosen_weights
from kgrad._weights.formulas import Gradients, formula_gradients

#: Turns the `Gradients` of a weight into what is wanted. It also gets a 1 for each real row.
Reduction: TypeAlias = Callable[[Gradients, Tensor], Tensor]
Paths: TypeAlias = tuple[str, ...]
#: The passes that a row counts for: its upstreams are kept, and a convolution's windows.
WIDTH = 2
# Each use of a weight leaves a gradient of its own, until they are added.
_USES = 4
# A squared norm this far below its terms has lost half of its digits.
_CANCELLED = 1e-3
# No weight has this path. Under it, the kernel reports that a batch does not fit the plan.
_STALE = ""


class Plan(NamedTuple):
    """The way in which each weight gets its gradients. The weights go by their paths."""

    by_formula: Paths = ()
    #: By autodiff, with the rows side by side.
    vectorized: Paths = ()
    #: By autodiff, one row after another. This is the general path.
    looped: Paths = ()
    #: The result did not depend on these when the plan was made.
    unreached: Paths = ()


class ExampleGradients:
    """The gradients of each example's loss if the query has one, and else of its target."""

    def __init__(self, query: Query, weights: WeightsLike = None) -> None:
        require_own_rows(query.rows, "A weight gradient")
        self.query = query
        self.weights = chosen_weights(require_layer(query.question.model), weights)
        self.size = sum(math.prod(weight.shape) for weight in self.weights.values())
        self.plan = _make_plan(query, tuple(self.weights)).value

    def whole(self) -> Iterator[tuple[Step, dict[str, np.ndarray]]]:
        """For each batch, the gradients themselves."""
        return self._results(_whole, WIDTH + self.size // self.query.shapes.activations)

    def squared_norms(self) -> Iterator[np.ndarray]:
        for step, found in self._results(_squared_norms, WIDTH):
            squares, terms = sum(found.values(), np.zeros((step.rows, 2), self.query.dtype)).T
            for row in np.flatnonzero(squares < _CANCELLED * terms).tolist():
                again = self._one_row(step, row, tuple(self.weights), _squared_norms)
                squares[row] = sum(each[0, 0] for each in again.values())
            yield squares

    def summed_squares(self, width: int) -> Iterator[tuple[Step, dict[str, np.ndarray]]]:
        """For each batch, the squares of the gradients summed over its rows."""
        return self._results(_summed_squares, width)

    def _results(self, reduce: Reduction, width: int) -> Iterator[tuple[Step, dict[str, Any]]]:
        """For each batch, `reduce` of each weight that it reaches."""
        query, plan, per_row = self.query, self.plan, reduce is not _summed_squares
        size = sum(math.prod(self.weights[path].shape) for path in plan.vectorized)
        width += _USES * size // query.shapes.activations
        kernel = Kernel(_together, (plan, reduce))

        def start(step: Step) -> Callable[[], dict[str, Any]]:
            fetch = (step.start if per_row else step.start_whole)(kernel, step.real_rows())
            return lambda: completed(step, fetch())

        def completed(step: Step, found: dict[str, Any]) -> dict[str, Any]:
            is_stale = found.pop(_STALE, None) is not None
            for row in range(step.rows if is_stale or plan.looped else 0):
                paths = tuple(self.weights) if is_stale else plan.looped
                for path, part in self._one_row(step, row, paths, reduce).items():
                    if per_row and path not in found:
                        found[path] = np.zeros((step.rows, *part.shape[1:]), part.dtype)
                    if per_row:
                        found[path][row] = part[0]
                    else:
                        found[path] = found.get(path, 0) + part
            return found

        return outcomes(steps_of(query, kernel, query.capacity(width), width=width), start)

    def _one_row(self, step: Step, row: int, paths: Paths, reduce: Reduction) -> dict[str, Any]:
        """The result for one row, by autodiff.

        If a row's position in its batch matters, the whole batch runs and the other rows get a
        weight of zero.
        """
        shares = (np.arange(step.padded_rows) == row).astype(self.query.dtype)
        if self.query.is_free:
            alone = Batch(*slice_rows(tuple(step.batch), row, row + 1))
            step, shares = step._replace(batch=alone, rows=1), shares[row : row + 1]
        return step.start_whole(Kernel(_of_weighted_rows, (paths, reduce)), shares)()


@remembered
def reached_weights(query: Query, paths: Paths) -> Paths:
    """The `paths` of the weights on which the result depends differentiably."""
    found: list[str] = []

    def examine(x: Structure) -> None:
        found.extend(_by_autodiff(query, _sample_batch(query, x), paths, ops.ones(count_rows(x))))

    query.analysis.dry_run(examine)
    return tuple(found)


@remembered
def weights_by_path(query: Query) -> dict[str, keras.Variable]:
    model = require_layer(query.question.model)
    paths = weight_paths(model)
    return {paths[id(weight)]: weight for weight in model.weights}


@remembered
def _make_plan(query: Query, paths: Paths) -> Verdict[Plan]:
    if not (reached := reached_weights(query, paths)):
        raise ValueError(
            f"The result does not depend differentiably on any of the weights {list(paths)[:20]}."
        )
    owners: dict[int, keras.Layer] = {}
    query.analysis.dry_run(lambda x: owners.update(_uses(query, _sample_batch(query, x)).owners))
    by_formula = tuple(path for path in reached if id(weights_by_path(query)[path]) in owners)
    checks = []
    if by_formula and not query.is_stock:
        # The user's code can hide a use from the count, as with a tape of its own.
        checks.append(_agreeing(query, _by_formula, by_formula))
        by_formula = checks[-1].value
    others = tuple(path for path in reached if path not in by_formula)
    if others and query.is_free:
        # Each framework has its own ways to fail at vectorising, and the loop needs none of it.
        checks.append(_agreeing(query, _vectorized, others))
    vectorized = others if others and query.is_free and checks[-1].value == others else ()
    unreached = tuple(path for path in paths if path not in reached)
    plan = Plan(by_formula, vectorized, () if vectorized else others, unreached)
    until = next((each.until for each in checks if each.until is Until.NEXT_CALL), Until.CHANGED)
    return Verdict(plan, "the reads of each weight were counted", until)


def _agreeing(query: Query, method: Callable[..., Any], paths: Paths) -> Verdict[Paths]:
    """The `paths` for which `method` agrees with plain autodiff in a probe.

    This can veto a shortcut that the analysis allowed, but never allows one by itself.
    """

    def errors(x: Structure) -> dict[str, Tensor]:
        batch, shares = _sample_batch(query, x), ramp(ops.ones(count_rows(x), query.dtype))
        expected, sizes = _by_autodiff(query, batch, paths, shares), {}
        for path, gradients in method(query, batch, paths).items():
            error = ops.tensordot(shares, whole := gradients.whole(), 1) - expected[path]
            sizes[path] = ops.stack([ops.max(ops.abs(error)), ops.max(ops.abs(whole))])
        return sizes

    if (found := attempt(lambda: query.analysis.probe(errors, 3))) is None:
        return Verdict((), "it failed in a probe")
    floor = 1e-7 * max((size for _, size in found.value.values() if np.isfinite(size)), default=0)
    kept = {path for path, (error, size) in found.value.items() if error <= 1e-4 * size + floor}
    return Verdict(tuple(path for path in paths if path in kept), found.reason, found.until)


def _sample_batch(query: Query, x: Structure) -> Batch:
    """A batch for a probe, from the rows `x` and some targets.

    It has no sample weights, since a weight of zero could hide a fault.
    """
    rows, targets = count_rows(x), query.source.first_targets
    if targets is not None:
        targets = to_tensors(narrowed(sample_rows(targets[0], rows), query.dtype)), None
    return Batch(x, query.indices and ops.zeros(rows, "int32"), targets)


def _together(query: Query, batch: Batch, plan: Plan, reduce: Reduction) -> dict[str, Tensor]:
    """The kernel for the weights that need no loop. It says if the plan does not fit this batch.

    The user's code may take another branch here than it did for the plan.
    """
    found = _by_formula(query, batch, plan.by_formula) if plan.by_formula else {}
    watched = () if query.is_stock else plan.unreached
    if len(found) < len(plan.by_formula) or _by_autodiff(query, batch, watched, batch.shared[0]):
        return {_STALE: batch.shared[0]}
    found |= _vectorized(query, batch, plan.vectorized) if plan.vectorized else {}
    return {path: reduce(each, batch.shared[0]) for path, each in found.items()}


def _of_weighted_rows(query: Query, batch: Batch, paths: Paths, reduce: Reduction) -> Structure:
    """The kernel of the loop over rows. `batch.shared` has a 1 for the row that is wanted."""
    gradients = _by_autodiff(query, batch, paths, batch.shared[0]).items()
    return {path: reduce(Gradients.of(g[None]), ops.ones(1, g.dtype)) for path, g in gradients}


def _values(query: Query, batch: Batch) -> Tensor:
    """What is differentiated, `(rows,)`."""
    function, run = query.function, query.function.run(batch.x)
    if query.question.loss is not None:
        return query.loss(batch).per_example(function, run.outputs, run.heads)
    y, head = function.pick(run)
    function.warn_if_logits_are_summed(y, head)
    return function.target.scalar(y, function.target.choose(y, head, batch.indices))


def _uses(query: Query, batch: Batch) -> WeightUses:
    return weight_uses(query.model, lambda: _values(query, batch), count_rows(batch.x))


def _by_formula(query: Query, batch: Batch, paths: Paths) -> dict[str, Gradients]:
    """The gradients of the weights that have a formula in the pass that is being traced."""
    weights, uses = weights_by_path(query), _uses(query, batch)
    owners = {
        path: uses.owners[id(weights[path])] for path in paths if id(weights[path]) in uses.owners
    }
    if not owners:
        return {}
    calls = [call for call in uses.calls if call[0] in owners.values()]
    with first_order():
        found = formula_gradients(
            query.model, uses._replace(calls=calls), lambda: _values(query, batch)
        )
    return {path: found[id(weights[path])] for path in owners}


def _vectorized(query: Query, batch: Batch, paths: Paths) -> dict[str, Gradients]:
    per_row = list(batch[:-1])
    leaves = tree.flatten(per_row)
    given = [position for position, leaf in enumerate(leaves) if leaf is not None]
    reached: list[str] = []

    def of_row(tensors: list[Tensor]) -> list[Tensor]:
        row = Batch(*replace_leaves(per_row, given, tensors))
        with isolated():
            found = _by_autodiff(query, row, paths, ops.ones((1,)), is_vectorized=True)
        reached[:] = found
        return list(found.values())

    stacked = native.map_rows(of_row, [leaves[position] for position in given])
    return dict(zip(reached, map(Gradients.of, stacked)))


def _by_autodiff(
    query: Query, batch: Batch, paths: Paths, shares: Tensor, is_vectorized: bool = False
) -> dict[str, Tensor]:
    """For each weight that is reached, the sum of the rows' gradients times their `shares`."""
    if not paths:
        return {}
    with first_order(not is_vectorized):
        run = WeightPass(
            lambda: ([_values(query, batch)], None),
            [weights_by_path(query)[path] for path in paths],
            half=uses_dtype(query.model, "float16"),
            finds_detours=False,
        )
    pairs = zip(paths, run.pull([shares], is_last=True))
    return {path: widened(gradient) for path, gradient in pairs if gradient is not None}


def _whole(gradients: Gradients, _: Tensor) -> Tensor:
    return gradients.whole()


def _squared_norms(gradients: Gradients, _: Tensor) -> Tensor:
    return ops.stack(gradients.squared_norms(), axis=1)


def _summed_squares(gradients: Gradients, counted: Tensor) -> Tensor:
    return gradients.summed_squares(counted)
