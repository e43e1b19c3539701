"""Whether each term of a loss is a sum or a mean over rows, so that batches can be added up."""

import functools
from collections.abc import Sequence

import keras
import numpy as np

from kgrad._analysis.draws import draws
from kgrad._analysis.probes import Probe, attempt
from kgrad._analysis.verdicts import Verdict
from kgrad._core.structures import map_present, present_leaves
from kgrad._core.tensors import is_float
from kgrad._core.types import Structure, TensorFunction

# A term such as a cap is zero on most rows, so the data is also tried with this much noise.
_NOISE = (0, 10, 1000, -1000)


def term_kinds(
    terms: TensorFunction, variables: Sequence[keras.Variable], whole: Structure, parts: int
) -> np.ndarray | None:
    """For each term, which of the `share_candidates` it takes; `None` if one takes none.

    `terms(batch)` gives their values, and what each is divided by. They are computed for two small
    batches and for both together. An array with fewer rows than there are `parts` is never cut.
    A term that is zero in every probe would fit any kind, and gets -1.
    """
    probe, kinds = Probe(terms, variables), np.array(-1)
    for noise in _NOISE:
        samples = _samples(whole, parts, noise)
        found = _first_finite(probe, variables, samples)
        if found is None or not np.isfinite(found.value).all():
            # Noise may take the data out of the model's domain.
            return kinds if noise else None
        values, counts = np.array(found.value, "float64").swapaxes(0, 1)
        totals = (share_candidates(whole, samples[:2], counts[:2]) * values[:2]).sum(axis=1)
        errors, size = np.abs(totals - values[2]), np.abs(values[2])
        fits = errors <= 1e-4 * size + 1e-6 * size.sum()
        is_open = (kinds < 0) & values.any(axis=0)
        if (is_open & ~fits.any(axis=0)).any():
            return None
        kinds = np.where(is_open, errors.argmin(axis=0), kinds)
    return kinds


def share_candidates(
    whole: Structure, batches: Sequence[Structure], counts: np.ndarray
) -> np.ndarray:
    """`(kinds, batches, terms)`: what a batch's term would count for, were it of each kind.

    It may be a mean over its own count, a mean over the rows of one of the arrays, or a sum.
    """
    arrays = {len(leaf): at for at, leaf in enumerate(present_leaves(whole))}.values()
    rows = [[len(present_leaves(batch)[at]) for batch in batches] for at in arrays]
    sizes = np.array([counts, *(np.outer(each, np.ones(counts.shape[1])) for each in rows)])
    means = sizes / np.maximum(sizes.sum(axis=1, keepdims=True), 1e-30)
    return np.array([*means, np.ones_like(counts)])


def _first_finite(
    probe: Probe, variables: Sequence[keras.Variable], batches: list[Structure]
) -> Verdict[Structure] | None:
    return attempt(lambda: probe.first_finite(draws(variables, np.zeros(1)), lambda _: batches))


def _samples(whole: Structure, parts: int, noise: float) -> list[Structure]:
    """Two small batches, and both together. `whole` is a `Batch`, and its `x` gets the noise."""
    sizes = list(dict.fromkeys(map(len, present_leaves(whole))))

    def take(which: slice, noise: float, leaf: np.ndarray) -> np.ndarray:
        if len(leaf) < parts:
            return leaf
        group = sizes.index(len(leaf))  # Each size is cut at its own ratio, to tell them apart.
        random = np.random.default_rng(0)
        rows = leaf[np.resize(random.permutation(len(leaf)), 5 + 4 * group)]
        if noise and is_float(leaf):
            rows = (rows + noise * random.standard_normal(rows.shape)).astype(leaf.dtype)
        return np.concatenate(np.split(rows, [2 + group])[which])

    return [
        map_present(functools.partial(take, which, 0), whole)._replace(
            x=map_present(functools.partial(take, which, noise), whole.x)
        )
        for which in (slice(1), slice(1, 2), slice(2))
    ]
