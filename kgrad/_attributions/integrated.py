"""Integrated gradients (Sundararajan, Taly and Yan, 2017)."""

import functools
import warnings

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.cache import remembered
from kgrad._analysis.samples import sample_rows
from kgrad._analysis.verdicts import require_own_rows
from kgrad._attributions.attribution import Attribution
from kgrad._attributions.baselines import NO_BASELINE, baseline_of
from kgrad._attributions.explaining import prepare_explanation
from kgrad._attributions.quadrature import gauss_legendre
from kgrad._attributions.sampling import Neighbourhood, Sampling, group_sizes
from kgrad._attributions.text import TokenLog, trimmed, trims_padding
from kgrad._backend import Tensor
from kgrad._core.linearization import Linearization
from kgrad._core.tensors import sum_rows
from kgrad._core.types import Data, Structure, TargetLike, Wrt
from kgrad._data.rows import padded_to
from kgrad._engine.features import check_id_columns
from kgrad._engine.loop import Kernel, Step, steps_of
from kgrad._engine.query import Batch, Query
from kgrad._engine.question import Batching, Question
from kgrad._engine.results import collect
from kgrad._function.interception import capture
from kgrad._function.model_function import ModelFunction
from kgrad._function.selection import Selection
from kgrad._settings.arguments import require_count
from kgrad._structure.layer_tree import Site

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
    batching = Batching.of(batch_size, verbose, jit_compile=jit_compile)
    query = prepare_explanation(Question(model, selection, batching), x)
    require_integrable(query)
    start, is_data = baseline_of(query, baseline, baseline_input)
    trims, log, shapes = trims_padding(query), TokenLog(query), query.shapes
    # Size the batches for a typical row after its padding is trimmed.
    if trims:
        sample = sample_rows(query.source.first, 2)
        shapes = query.shapes_of(trimmed(sample, sample["padding_mask"]))
    rows, group = group_sizes(query, steps, shapes)
    # The last group is filled up with points of no weight.
    alphas, weights = gauss_legendre(steps)
    spare, dtype = -steps % group, query.dtype
    alphas = np.pad(alphas, (0, spare), "edge").astype(dtype).reshape(-1, group)
    weights = np.pad(weights, (0, spare)).astype(dtype).reshape(-1, group)

    kernels = Kernel(_at_ends, (is_data,)), Kernel(_along_path, (is_data,))
    sampling = Sampling(*kernels, is_one_group=group == steps, skips_affine=True)
    errors: list[np.ndarray] = []

    def integrate(step: Step) -> Structure:
        (end, begin, classes), (shares, totals) = sampling.run(step, zip(alphas, weights))
        delta = totals[0] - (end - begin)
        # The change of the target is a poor scale for the error if the attributions cancel, or if
        # the target itself is large.
        scale = np.abs(end - begin) + 1e-2 * totals[1] + 1e-4 * np.abs(end)
        errors.append(np.sum(np.abs(delta) > _LARGE_ERROR * scale))
        if trims:
            shares = [
                padded_to(share, spec.shape)
                for share, spec in zip(shares, query.shapes.point_specs)
            ]
        return query.like_point(shares), delta, classes

    def edit(batch: Batch) -> Batch:
        batch = log.note(batch)
        if not trims:
            return batch
        x, argument = trimmed((batch.x, batch.argument), batch.x["padding_mask"])
        return batch._replace(x=x, argument=argument)

    results = map(integrate, steps_of(query, sampling.kernel, rows, start, width=steps, edit=edit))
    values, delta, classes = collect(query, "integrated gradient", results, query.shapes.point_size)
    check_id_columns(query, values)
    if inexact := sum(errors):
        warnings.warn(
            f"In {inexact} of {len(delta)} rows the integrated gradients miss the change of the "
            f"target by over {_LARGE_ERROR:.0%}; see `.delta`. Raise `steps` from {steps}. A jump, "
            "or a rule that is not the true gradient, leaves an error at any number of steps.",
            stacklevel=2,
        )
    return Attribution(values, query, "integrated gradient", delta=delta, classes=classes, log=log)


def require_integrable(query: Query) -> None:
    require_own_rows(query.rows, "An integrated gradient")
    wrt = query.function.wrt
    if isinstance(wrt, tuple) and (chained := _chained_sites(query.function)):
        raise ValueError(
            f"'{chained[0][1]}' is computed from '{chained[0][0]}', so their shares would count "
            f"one change twice. Keep one of them. Received: wrt={list(wrt)}"
        )


def _baseline(around: Neighbourhood, is_data: bool) -> list[Tensor]:
    return around.leaves_at(around.batch.argument) if is_data else around.batch.argument


def _at_ends(around: Neighbourhood, is_data: bool) -> Structure:
    """The target at the data and at the baseline, and the class that is explained."""
    begin = around.value_at(around.enter(_baseline(around, is_data)))
    return around.value, begin, around.explained_class


def _along_path(around: Neighbourhood, alphas: Tensor, weights: Tensor, is_data: bool) -> Structure:
    """The attributions from one group of points, with each row's sum and sum of magnitudes."""
    shares = around.shares(_baseline(around, is_data), alphas, weights)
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
