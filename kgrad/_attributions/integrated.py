"""Integrated gradients (Sundararajan, Taly and Yan, 2017)."""

import functools
import itertools
import warnings

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.samples import finite_rows
from kgrad._attributions.attribution import Attribution
from kgrad._attributions.baselines import NO_BASELINE, baseline_of
from kgrad._attributions.explaining import Explanation
from kgrad._attributions.quadrature import gauss_legendre
from kgrad._attributions.sampling import Neighbourhood, over_groups, plan
from kgrad._attributions.text import trimmer
from kgrad._backend import Tensor
from kgrad._core.linearization import Linearization
from kgrad._core.tensors import sum_rows
from kgrad._core.types import Data, Structure, TargetLike, Wrt
from kgrad._data.arrays import padded_to
from kgrad._engine.batching import Batching
from kgrad._engine.features import check_id_columns
from kgrad._engine.loop import Batch
from kgrad._engine.query import Query
from kgrad._engine.shapes import dry_run
from kgrad._function.selection import Selection
from kgrad._settings.arguments import require_count
from kgrad._structure.sites import Site, intercepted

_LARGE_ERROR = 0.05


def integrated_gradients(
    model: keras.Model,
    x: Data,
    *,
    baseline: Structure = NO_BASELINE,
    baseline_input: Data = None,
    steps: int = 64,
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

    It warns when the shares of a row miss that change by more than 5%; `.delta` has the errors.

    Args:
        model, x: A built model, and whatever `model.predict` takes.
        baseline: A scalar, or a value for each channel, for one example or for every row; shaped
            like `x`, or what `wrt` names. For raw text the default is the padding token, with
            the special tokens kept.
        baseline_input: The baseline as data, like `x` or one example of it. The model carries it
            to `wrt`, so this is how to start from a token.
        steps: The number of Gauss-Legendre points on the straight path.
        batch_size: The points, over all rows, that are evaluated at once.
        target, output, wrt, logits, preprocess: What is differentiated, as in `kgrad.gradient`.
        verbose, jit_compile: As in `kgrad.gradient`. To read part of a data set, slice it.

    Returns:
        An `Attribution`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x * x)])
        >>> kgrad.integrated_gradients(model, [[1.0, 3.0]]).values.round(4)
        array([[1., 9.]], dtype=float32)
    """
    steps = require_count("steps", steps)
    selection = Selection.of(target, output, wrt, logits, preprocess, per_row=True)
    query = Explanation(model, x, selection, Batching.of(batch_size, verbose, None, jit_compile))
    require_integrable(query)
    start, is_data = baseline_of(query, baseline, baseline_input)
    trim = trimmer(query)
    survey = query.survey
    if trim:  # The batches are sized for what is left of the first rows.
        survey = query.survey_of(trim(Batch(finite_rows(query.source.first, 2), argument=[])).x)
    rows, group = plan(query, steps, survey)
    # The last group is filled up with points of no weight.
    alphas, weights = gauss_legendre(steps)
    spare, dtype = -steps % group, query.dtype
    alphas = np.pad(alphas, (0, spare), "edge").astype(dtype).reshape(-1, group)
    weights = np.pad(weights, (0, spare)).astype(dtype).reshape(-1, group)

    def begins_of(around: Neighbourhood) -> list[Tensor]:
        return around.leaves_at(around.batch.argument) if is_data else around.batch.argument

    def at_ends(around: Neighbourhood) -> Structure:
        begin = around.value_at(around.enter(begins_of(around)))
        return around.value, begin, around.explained_class

    def along_path(around: Neighbourhood, alphas: Tensor, weights: Tensor) -> Structure:
        shares = around.shares(begins_of(around), alphas, weights)
        return shares, [sum(sum_rows(f(share)) for share in shares) for f in (lambda s: s, ops.abs)]

    errors: list[np.ndarray] = []

    def integrate(ends: Structure, sums: Structure) -> Structure:
        (end, begin, classes), (shares, totals) = ends, sums
        delta = totals[0] - (end - begin)
        # Where the shares cancel, or the target is large, a small change is no yardstick.
        scale = np.abs(end - begin) + 1e-2 * totals[1] + 1e-4 * np.abs(end)
        errors.append(np.sum(np.abs(delta) > _LARGE_ERROR * scale))
        if trim:
            shares = [
                padded_to(share, spec.shape)
                for share, spec in zip(shares, query.survey.point_specs)
            ]
        return query.like_point(shares), delta, classes

    def edit(batch: Batch) -> Batch:
        return trim(query.noting(batch)) if trim else query.noting(batch)

    found = over_groups(
        query,
        ("integrated", is_data),
        at_ends,
        along_path,
        lambda _: zip(alphas, weights),
        functools.partial(query.steps, rows=rows, argument=start, width=steps, edit=edit),
        one_group=group == steps,
        skip_affine=True,
    )
    results = itertools.starmap(integrate, found)
    values, delta, classes = query.collect("integrated gradient", results, query.survey.point_size)
    check_id_columns(query, values)
    if inexact := sum(errors):
        warnings.warn(
            f"In {inexact} of {len(delta)} rows the integrated gradients miss the change of the "
            f"target by over {_LARGE_ERROR:.0%}; see `.delta`. Raise `steps` from {steps}. A jump, "
            "or a rule that is not the true gradient, leaves an error at any number of steps.",
            stacklevel=2,
        )
    return Attribution(values, query, "integrated gradient", delta=delta, classes=classes)


def require_integrable(query: Query) -> None:
    query.rows.require_own_rows(query.model, "An integrated gradient")
    _require_unchained(query)


def _require_unchained(query: Query) -> None:
    """Shares of two places on one way through the model would count the same change twice."""
    function = query.function
    chained: list[tuple[str, str]] = []

    def examine(x: Structure) -> None:
        point, run = function.open(x)
        inner = [site for site in function.sites(x) if site.place]

        def output_of(site: Site, value: Structure) -> tuple[Structure, None]:
            results = []
            with intercepted([site], lambda _, result: results.append(result) or result):  # type: ignore[func-returns-value]
                run(value)
            return results[0], None

        for site in inner:
            linearized = Linearization(functools.partial(output_of, site), point)
            linearized.pull([ops.ones_like(y) for y in linearized.outputs])
            reached = linearized.like_x([True] * len(linearized.inputs), drop_unconnected=True)
            chained.extend(
                (name, site.name)
                for name in reached
                if name != site.name and any(tree.flatten(reached[name]))
            )

    def find() -> list[tuple[str, str]]:
        dry_run(examine, query.source.first, query.intake)
        return chained

    if isinstance(function.wrt, tuple) and (
        found := query.remember(("chained", function.wrt), find)
    ):
        raise ValueError(
            f"'{found[0][1]}' is computed from '{found[0][0]}', so their shares would count one "
            f"change twice. Keep one of them. Received: wrt={list(function.wrt)}"
        )
