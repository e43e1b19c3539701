"""Whether an output is a distribution, where no softmax was seen to make it.

It is one if the derivative of its sum is zero. Its values decide only where that cannot be seen,
because spikes and other outputs may add up to one by chance.
"""

import functools

import numpy as np
from keras import layers, ops, tree

from kgrad._analysis.analysis import Analysis
from kgrad._analysis.cache import remembered
from kgrad._analysis.draws import draws
from kgrad._analysis.graph import read_outputs
from kgrad._analysis.probes import Probe, attempt, attempts
from kgrad._analysis.verdicts import Head, Verdict
from kgrad._backend import Tensor
from kgrad._backend.keras_internals import outside_any_trace
from kgrad._core.linearization import Linearization
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.plain_layers import first_order, without_cudnn
from kgrad._core.structures import widened
from kgrad._core.taps import call_tap, tapped
from kgrad._core.tensors import at_least_float32, ramp
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import all_layers, half_dtype

# By the half type that takes part: how far a constant sum may be off, and how small its drift
# must be beside that of the entries.
_TOLERANCES = {None: (2e-5, 0.03), "float16": (3e-3, 0.1), "bfloat16": (2e-2, 0.1)}
# By the same: the share of a derivative that rounding may leave where it cancels.
_ZERO_SLOPE = {None: 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_SCALES = (0.7, 1.3)


@remembered
def head_of(analysis: Analysis, position: int) -> Verdict[Head]:
    """The head of the output at `position`. A probe's verdict carries a `total` to check."""
    model, readings = analysis.model, read_outputs(analysis.model)
    if readings and readings[position].head.kind != "unknown":
        return Verdict(readings[position].head, "the graph shows it")

    def outputs() -> list[Structure]:
        # The second keeps the frozen weights, since a fixed matrix may be part of the head.
        x, parts = analysis.sample(), (_output_and_slopes, _output_alone)
        probes = (
            Probe(functools.partial(f, analysis, position), analysis.variables) for f in parts
        )

        def run(probe: Probe) -> list[Structure]:
            both = (draws(analysis.variables, x, keep_frozen=keep) for keep in (False, True))
            return [probe.first_finite(each).value for each in both]

        return next(attempts(run, probes))[1]

    if (found := outside_any_trace(lambda: attempt(outputs))) is None:
        return Verdict(Head(), "the model failed on the rows of every probe")
    half = half_dtype(model)
    head = _head_of_draws([y for y, _ in found], half)
    flat = [_flat_axes(slopes, _axes_of(y), half) for y, slopes in found]
    if head.kind == "distribution" and flat[1].get(head.axis) is False:
        head = Head("plain")
    elif head.kind in ("plain", "unknown") and flat[0]:
        axes = [axis for axis, is_flat in flat[0].items() if is_flat and flat[1].get(axis)]
        head = Head("distribution", axis=axes[0]) if axes else Head("plain")
    return Verdict(head, "a probe showed it")


def _axes_of(y: Tensor) -> list[int | None]:
    """The axes along which it may be a distribution. `None` stands for all of them together."""
    rank = len(y.shape)
    return [a for a in (-1, *range(1, rank - 1)) if rank > 1 and y.shape[a] > 1] + [None] * (
        rank > 2
    )


def _output_alone(analysis: Analysis, position: int, x: Structure) -> tuple[Tensor, None]:
    return at_least_float32(tree.flatten(analysis.forward(x))[position]), None


def _output_and_slopes(analysis: Analysis, position: int, x: Structure) -> tuple[Tensor, Tensor]:
    """The output, and for several upstreams the gradient in the inputs and embeddings.

    The first upstream differs from entry to entry. The others give the sums along each axis, once
    at each of the `_SCALES`.
    """
    tables = [each for each in all_layers(analysis.model) if isinstance(each, layers.Embedding)]

    def output(point: Structure) -> tuple[Tensor, None]:
        def shifted(ids: Tensor, vectors: Tensor) -> Tensor:
            # A tied table is also called on vectors, for the logits.
            if len(ids.shape) == len(vectors.shape):
                return vectors
            change = ops.cast(point[1], vectors.dtype) * ramp(vectors)
            return with_mask(vectors + change, get_mask(vectors))

        with tapped([call_tap(table, shifted) for table in tables]):
            return _output_alone(analysis, position, point[0])

    with first_order(), without_cudnn(all_layers(analysis.model)):
        linearized = Linearization(output, [x, ops.zeros((), "float32")])
    y = linearized.y
    upstreams = [ramp(y)] + [
        ops.ones_like(y) * scale * (2 + ramp(ops.sum(y, _summed(y, axis), keepdims=True)))
        for axis in _axes_of(y)
        for scale in _SCALES
    ]
    pulled = (widened(linearized.plain_pull([upstream])) for upstream in upstreams)
    return y, ops.stack([ops.concatenate(list(map(ops.ravel, each))) for each in pulled])


def _summed(y: Tensor, axis: int | None) -> int | tuple[int, ...]:
    return tuple(range(1, len(y.shape))) if axis is None else axis


def _flat_axes(
    slopes: np.ndarray | None, axes: list[int | None], half: str | None
) -> dict[int | None, bool]:
    """By axis, whether the sum along it has no derivative. An axis that is in doubt is left out."""
    if slopes is None or not np.isfinite(slopes).all() or not slopes[0].any():
        return {}
    found, limit = {}, _ZERO_SLOPE[half] * np.abs(slopes[0]).max()
    for axis, first, second in zip(axes, slopes[1::2] / _SCALES[0], slopes[2::2] / _SCALES[1]):
        if (size := np.abs([first, second]).max()) <= limit:
            found[axis] = True
        # What rounding leaves of a zero does not follow the scale of the upstream.
        elif np.abs(first - second).max() <= _ZERO_SLOPE[half] * size:
            found[axis] = False
    return found


def _head_of_draws(outputs: list[np.ndarray], half: str | None) -> Head:
    heads = [head for y in outputs if (head := _head_from_values(y, half)).kind != "unknown"]
    # If the rows do not move the output, the weights may.
    head = heads[-1] if heads else _head_from_values(np.concatenate(outputs), half)
    if head.total and heads and (other := heads[0].total) and not _overlap(head.total, other):
        return head._replace(total=None)  # The factor in front of the distribution is a weight.
    return head


def _overlap(first: tuple[float, float], second: tuple[float, float]) -> bool:
    return max(first[0], second[0]) <= min(first[1], second[1])


def _head_from_values(y: np.ndarray, half: str | None) -> Head:
    """The head that these rows show. It is unknown if they differ too little to tell."""
    flat = y.reshape(len(y), -1)
    y = y[np.isfinite(flat).all(axis=1) & flat.any(axis=1)]
    if y.ndim < 2 or y.min(initial=0) < 0 < y.max(initial=0):
        return Head("plain")
    if len(y) < 2 or not np.ptp(y, axis=0).any():
        return Head()
    with np.errstate(over="ignore"):  # A cast inside the model shows in the last bits.
        if not (y.astype("float32").view("uint32") & 0xFFFF).any():
            half = "bfloat16"
        elif (y.astype("float16") == y).all():
            half = half or "float16"
    y, (tolerance, share) = y.astype("float64"), _TOLERANCES[half]
    if y.shape[-1] > 1 and y.max() <= 0 and np.abs(np.exp(y).sum(axis=-1) - 1).max() < tolerance:
        return Head("logits")
    for axis in (-1, *range(1, y.ndim - 1), None):
        axes = tuple(range(1, y.ndim)) if axis is None else axis
        sums = np.abs(y).sum(axis=axes)
        total = float(sums.mean())
        if sums.size == y.size or not np.abs(sums - total).max() < tolerance * total:
            continue
        # This is how far the sums would drift if the entries moved on their own.
        loose = np.sqrt(y.var(axis=0, keepdims=True).sum(axis=axes).mean())
        if loose < tolerance * total:
            return Head()
        if sums.std() < share * loose or abs(total - 1) < tolerance:
            bounds = total * (1 - 5 * tolerance), total * (1 + 5 * tolerance)
            return Head("distribution", axis=axis, total=bounds)
    return Head("plain")
