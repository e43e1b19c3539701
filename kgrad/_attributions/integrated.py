"""Integrated gradients (Sundararajan, Taly and Yan, 2017)."""

import functools
import warnings

import keras
import numpy as np
from keras import ops, tree

from kgrad._attributions.attribution import Attribution
from kgrad._attributions.sampling import Neighbourhood, plan
from kgrad._core.tensors import sum_rows
from kgrad._core.types import Data, Structure, TargetLike
from kgrad._engine.batching import Batching
from kgrad._engine.loop import Batch, Step
from kgrad._engine.query import Query
from kgrad._models.inputs import float_dtype
from kgrad._models.selection import Selection
from kgrad._settings.arguments import require_count

_LARGE_ERROR = 0.05


def integrated_gradients(
    model: keras.Model,
    x: Data,
    *,
    baseline: Structure = 0.0,
    steps: int = 64,
    target: TargetLike = None,
    output: str | int | None = None,
    wrt: str | None = None,
    logits: bool = False,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    jit_compile: str | bool = "auto",
) -> Attribution:
    """Share out the change of the target from `baseline` to `x` among the inputs.

    It warns when the shares of a row miss that change by more than 5%; `.delta` has the errors.

    Args:
        model, x: A built model, and whatever `model.predict` takes.
        baseline: A scalar, one example, or one per row; shaped like `x`, or what `wrt` names.
        steps: The number of Gauss-Legendre points on the straight path.
        batch_size: The points, over all rows, that are evaluated at once.
        target, output, wrt, logits: What is differentiated, as in `kgrad.gradient`.
        verbose, jit_compile: As in `kgrad.gradient`. To read part of a data set, slice it.

    Returns:
        An `Attribution`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x * x)])
        >>> kgrad.integrated_gradients(model, [[1.0, 3.0]]).values.round(4)
        array([[1., 9.]], dtype=float32)
    """
    steps = require_count("steps", steps)
    selection = Selection.of(target, output, wrt, logits, per_row=True)
    query = Query(model, x, selection, Batching.of(batch_size, verbose, None, jit_compile))
    start = query.per_row("baseline", baseline)
    rows, group = plan(query, steps)
    # The last group is filled up with points of no weight.
    alphas, weights = _quadrature(steps)
    spare, dtype = -steps % group, float_dtype(query.model)
    alphas = np.pad(alphas, (0, spare), "edge").astype(dtype).reshape(-1, group)
    weights = np.pad(weights, (0, spare)).astype(dtype).reshape(-1, group)

    def kernel(batch: Batch) -> Structure:
        alphas, weights = batch.shared
        around = Neighbourhood(query, batch, skip_affine=True)
        origin = around.enter(batch.argument)
        path = [
            begin + ops.reshape(alphas, (-1, *[1] * len(end.shape))) * (end - begin)
            for begin, end in zip(origin, around.center)
        ]
        gradients = around.leave(around.mean_gradient(path, weights))
        shares = [
            g * (end - begin) for g, end, begin in zip(gradients, around.leaves, batch.argument)
        ]
        totals = [sum(sum_rows(f(share)) for share in shares) for f in (lambda s: s, ops.abs)]
        return shares, totals, (around.value, around.value_at(origin))

    errors: list[np.ndarray] = []

    def integrate(step: Step) -> Structure:
        shares, totals, (end, begin) = step.run(alphas[0], weights[0])
        for pair in zip(alphas[1:], weights[1:]):
            shares, totals = tree.map_structure(np.add, (shares, totals), step.run(*pair)[:2])
        delta = totals[0] - (end - begin)
        # Where the shares cancel, or the target is large, a small change is no yardstick.
        scale = np.abs(end - begin) + 1e-2 * totals[1] + 1e-4 * np.abs(end)
        errors.append(np.sum(np.abs(delta) > _LARGE_ERROR * scale))
        return query.like_point(shares), delta

    results = map(integrate, query.steps("integrated_gradients", kernel, rows, start))
    values, delta = query.collect("integrated gradient", results, query.survey.point_size)
    if inexact := sum(errors):
        warnings.warn(
            f"In {inexact} of {len(delta)} rows the integrated gradients miss the change of the "
            f"target by over {_LARGE_ERROR:.0%}; see `.delta`. Raise `steps` from {steps}. A jump, "
            "or a rule that is not the true gradient, leaves an error at any number of steps.",
            stacklevel=2,
        )
    return Attribution(values, query, "integrated gradient", delta=delta)


@functools.lru_cache(8)
def _quadrature(steps: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(steps)
    return (nodes + 1) / 2, weights / 2
