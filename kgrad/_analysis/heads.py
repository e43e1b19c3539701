"""Whether an output is a distribution, where no softmax was seen to make it."""

import numpy as np
from keras import tree

from kgrad._analysis.analysis import Analysis
from kgrad._analysis.cache import remembered
from kgrad._analysis.graph import read_outputs
from kgrad._analysis.probes import Probe, attempt
from kgrad._analysis.samples import draws
from kgrad._analysis.verdicts import Head, Verdict
from kgrad._backend import Tensor
from kgrad._backend.keras_internals import outside_any_trace
from kgrad._core.tensors import at_least_float32
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import half_dtype

# By the half type that takes part: how far a constant sum may be off, and how small its drift
# must be beside that of the entries.
_TOLERANCES = {None: (2e-5, 0.03), "float16": (3e-3, 0.1), "bfloat16": (2e-2, 0.1)}


@remembered
def head_of(analysis: Analysis, position: int) -> Verdict[Head]:
    """The head of the output at `position`. A probe's verdict carries a `total` to check."""
    model, readings = analysis.model, read_outputs(analysis.model)
    if readings and readings[position].head.kind != "unknown":
        return Verdict(readings[position].head, "the graph shows it")

    def output(x: Structure) -> Tensor:
        return at_least_float32(tree.flatten(analysis.forward(x))[position])

    def outputs() -> list[np.ndarray]:
        # The second keeps the frozen weights, since a fixed matrix may be part of the head.
        probe, x = Probe(output, analysis.variables), analysis.sample()
        return [
            probe.first_finite(draws(analysis.variables, x, keep_frozen=keep)).value
            for keep in (False, True)
        ]

    if (found := outside_any_trace(lambda: attempt(outputs))) is None:
        return Verdict(Head(), "the model failed on the rows of every probe")
    half = half_dtype(model)
    heads = [head for y in found if (head := _head_from_values(y, half)).kind != "unknown"]
    # If the rows do not move the output, the weights may.
    head = heads[-1] if heads else _head_from_values(np.concatenate(found), half)
    if head.total and heads and (other := heads[0].total) and not _overlap(head.total, other):
        head = head._replace(total=None)  # The factor in front of the distribution is a weight.
    return Verdict(head, "a probe showed it")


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
