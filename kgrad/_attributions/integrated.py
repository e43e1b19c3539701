"""Integrated gradients (Sundararajan, Taly and Yan, 2017)."""

import functools
import warnings
from collections.abc import Iterator

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.cache import remembered
from kgrad._analysis.samples import sample_rows
from kgrad._analysis.verdicts import require_own_rows
from kgrad._attributions.adaptive import (
    Integrals,
    refined,
    to_tolerance,
)
from kgrad._attributions.attribution import Attribution
from kgrad._attributions.baselines import baseline_of
from kgrad._attributions.explaining import prepare_explanation
from kgrad._attributions.paths import MAX_POINTS
from kgrad._attributions.quadrature import gauss_legendre
from kgrad._attributions.sampling import Neighbourhood, Sampling
from kgrad._attributions.text import TokenLog, trimmed, trims_padding
from kgrad._backend import Tensor
from kgrad._core.linearization import Linearization
from kgrad._core.tensors import sum_rows
from kgrad._core.types import Data, Structure, TargetLike, Wrt
from kgrad._data.rows import padded_to
from kgrad._engine.features import check_id_columns
from kgrad._engine.loop import Argument, Kernel, Step
from kgrad._engine.query import Batch, Query
from kgrad._engine.question import Batching, Question
from kgrad._engine.results import collect
from kgrad._engine.shapes import Shapes
from kgrad._function.interception import capture
from kgrad._function.model_function import ModelFunction
from kgrad._function.selection import Selection
from kgrad._settings.arguments import optional_count, require_number
from kgrad._structure.layer_tree import Site

_LARGE_ERROR = 0.05
_FIRST_STEPS = 64


def integrated_gradients(
    model: keras.Model,
    x: Data,
    *,
    baseline: Structure = None,
    baseline_input: Data = None,
    steps: int | str | None = None,
    tolerance: float = 0.01,
    target: TargetLike = None,
    output: str | int | None = None,
    wrt: Wrt = None,
    logits: bool = False,
    preprocess: bool | None = None,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    jit_compile: str | bool = "auto",
) -> Attribution:
    """Share out the change of the target from `baseline` to `x` among the inputs.

    By default each row takes 64 points. If its shares then miss that change by more than 5%, it is
    refined as with `steps="auto"`. A row that cannot be made complete gets a warning, and `.delta`
    has the errors.

    Args:
        model, x: A built model, and whatever `model.predict` takes.
        baseline: A scalar, or a value for each channel, for one example or for every row; shaped
            like `x`, or what `wrt` names. The default is zero; for raw text it is the padding
            token, with the special tokens kept.
        baseline_input: The baseline as data, like `x` or one example of it. The model carries it
            to `wrt`, so this is how to start from a token.
        steps: A fixed number of Gauss-Legendre points on the straight path. Or "auto", which puts
            each row's points where its path needs them, up to 513. `.steps` has their number.
        tolerance: The error to reach when refining, as a share of the target's change.
        batch_size: The points, over all rows, that are evaluated at once.
        target, output, wrt, logits, preprocess: What is differentiated, as in `kgrad.gradient`.
        verbose, jit_compile: As in `kgrad.gradient`. To read part of a data set, slice it.

    Returns:
        An `Attribution`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x * x)])
        >>> kgrad.integrated_gradients(model, [[1.0, 3.0]], target="sum").values.round(4)
        array([[1., 9.]], dtype=float32)
    """
    if isinstance(steps, str) and steps != "auto":
        raise ValueError(f"`steps` must be 'auto' or a number of points. Received: steps={steps!r}")
    count = None if isinstance(steps, str) else optional_count("steps", steps) or _FIRST_STEPS
    tolerance = require_number("tolerance", tolerance, positive=True)
    selection = Selection.of(target, output, wrt, logits, preprocess, per_row=True)
    batching = Batching.of(batch_size, verbose, jit_compile=jit_compile)
    query = prepare_explanation(Question(model, selection, batching), x)
    require_integrable(query)
    (start, is_data), log = baseline_of(query, baseline, baseline_input), TokenLog(query)
    found: Iterator[Integrals]
    if count is None:
        found = to_tolerance(query, _typical_shapes(query), start, is_data, tolerance, log)
        problem = (
            f"are not within `tolerance`, which {MAX_POINTS} points or the model's precision "
            "cannot reach; see `.delta`. Raise `tolerance` if the path is very rough, or if the "
            "target is about the same at both ends. A jump, or a rule that is not the true "
            "gradient, has this effect too."
        )
    else:
        found = _at_fixed_points(query, count, start, is_data, log, None if steps else tolerance)
        remedy = f"Leave `steps` out, or raise it from {steps}. " if steps else ""
        problem = (
            f"miss the change of the target by over {_LARGE_ERROR:.0%}; see `.delta`. {remedy}"
            "A jump, or a rule that is not the true gradient, leaves an error at any count."
        )
    results = ((query.like_point(shares), *rest) for shares, *rest in found)
    name = "integrated gradient"
    values, delta, classes, used, is_inexact = collect(
        query, name, results, query.shapes.point_size
    )
    check_id_columns(query, values)
    if inexact := np.count_nonzero(is_inexact):
        warnings.warn(f"In {inexact} of {len(delta)} rows the {name}s {problem}", stacklevel=2)
    used = used.astype(int)
    return Attribution(values, query, name, delta=delta, steps=used, classes=classes, log=log)


def _typical_shapes(query: Query) -> Shapes:
    """Those of a typical row after its padding is trimmed, by which batches are sized."""
    if not trims_padding(query):
        return query.shapes
    sample = sample_rows(query.source.first, 2)
    return query.shapes_of(trimmed(sample, sample["padding_mask"]))


def _at_fixed_points(
    query: Query, steps: int, start: Argument, is_data: bool, log: TokenLog, tolerance: float | None
) -> Iterator[Integrals]:
    """With a `tolerance`, the rows for which those points were not enough are refined."""
    trims, shapes, (alphas, weights) = (
        trims_padding(query),
        _typical_shapes(query),
        gauss_legendre(steps),
    )
    kernels = Kernel(_at_ends, (is_data,)), Kernel(_along_path, (is_data,))

    def groups_of(step: Step) -> Iterator[tuple[np.ndarray, ...]]:
        spare = 0, -steps % step.copies  # The last group is filled up with points of no weight.
        padded = np.pad(alphas, spare, "edge"), np.pad(weights, spare)
        return zip(*(each.astype(query.dtype).reshape(-1, step.copies) for each in padded))

    def edit(batch: Batch) -> Batch:
        batch = log.note(batch)
        if not trims:
            return batch
        x, argument = trimmed((batch.x, batch.argument), batch.x["padding_mask"])
        return batch._replace(x=x, argument=argument)

    sampling = Sampling(*kernels, skips_affine=True)
    found = sampling.over_data(query, steps, shapes, groups_of, argument=start, edit=edit)
    for step, ((end, begin, classes), (shares, totals)) in found:
        delta = totals[0] - (end - begin)
        # The change of the target is a poor scale for the error if the attributions cancel, or if
        # the target itself is large.
        scale = np.abs(end - begin) + 1e-2 * totals[1] + 1e-4 * np.abs(end)
        is_inexact = np.abs(delta) > _LARGE_ERROR * scale
        result = Integrals(shares, delta, classes, np.full(step.rows, steps), is_inexact)
        if tolerance is not None and is_inexact.any():
            result = refined(step, result, is_data, tolerance)
            result = result._replace(is_inexact=np.abs(result.delta) > _LARGE_ERROR * scale)
        if trims:
            pairs = zip(result.shares, query.shapes.point_specs)
            result = result._replace(shares=[padded_to(a, spec.shape) for a, spec in pairs])
        yield result


def require_integrable(query: Query) -> None:
    require_own_rows(query.rows, "An integrated gradient")
    wrt = query.function.wrt
    if isinstance(wrt, tuple) and (chained := _chained_sites(query.function)):
        raise ValueError(
            f"'{chained[0][1]}' is computed from '{chained[0][0]}', so their shares would count "
            f"one change twice. Keep one of them. Received: wrt={list(wrt)}"
        )


def _at_ends(around: Neighbourhood, is_data: bool) -> Structure:
    """The target at the data and at the baseline, and the class that is explained."""
    begin = around.value_at(around.enter(around.baseline(is_data)))
    return around.value, begin, around.explained_class


def _along_path(around: Neighbourhood, alphas: Tensor, weights: Tensor, is_data: bool) -> Structure:
    """The attributions from one group of points, with each row's sum and sum of magnitudes."""
    shares = around.shares(around.baseline(is_data), alphas, weights)
    return shares, [sum(map(sum_rows, shares)), sum(sum_rows(ops.abs(share)) for share in shares)]


@remembered
def _chained_sites(function: ModelFunction) -> list[tuple[str, str]]:
    """The pairs of names in `wrt` of which the second is computed from the first."""
    chained: list[tuple[str, str]] = []

    def examine(x: Structure) -> None:
        point, run = function.open(x)

        def output_of(site: Site, value: Structure) -> tuple[Structure, None]:
            return capture([site], lambda: run(value))[site.path], None

        for site in (site for site in function.sites(x) if site.layer):
            linearized = Linearization(functools.partial(output_of, site), point)
            linearized.pull([ops.ones_like(y) for y in linearized.outputs])
            reached = linearized.like_x([True] * len(linearized.inputs), drop_unconnected=True)
            earlier = [name for name in reached if any(tree.flatten(reached[name]))]
            chained.extend((name, site.path) for name in earlier if name != site.path)

    function.analysis.dry_run(examine)
    return chained
