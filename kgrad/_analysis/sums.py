"""Whether each term of a loss is a sum or a mean over rows, so that batches can be added up."""

from collections.abc import Sequence

import keras
import numpy as np

from kgrad._analysis.probes import Probe, attempt
from kgrad._analysis.samples import draws
from kgrad._core.structures import map_present, present_leaves
from kgrad._core.types import Structure, TensorFunction


def term_kinds(
    terms: TensorFunction, variables: Sequence[keras.Variable], whole: Structure, parts: int
) -> np.ndarray | None:
    """For each term, which of the `share_candidates` it takes; `None` if one takes none.

    `terms(batch)` gives their values, and what each is divided by. They are computed for two small
    batches and for both together. An array with fewer rows than there are `parts` is never cut.
    """
    sizes = list(dict.fromkeys(map(len, present_leaves(whole))))

    def sample(which: slice) -> Structure:
        def take(leaf: np.ndarray) -> np.ndarray:
            group = sizes.index(len(leaf))  # Each size is cut at its own ratio, to tell them apart.
            rows = np.resize(np.random.default_rng(0).permutation(len(leaf)), 5 + 4 * group)
            pieces = np.split(rows, [2 + group])
            return leaf if len(leaf) < parts else leaf[np.concatenate(pieces[which])]

        return map_present(take, whole)

    samples, probe = (
        [sample(each) for each in (slice(1), slice(1, 2), slice(2))],
        Probe(terms, variables),
    )
    found = attempt(lambda: probe.first_finite(draws(variables, np.zeros(1)), lambda _: samples))
    if found is None:
        return None
    values, counts = np.array(found.value, "float64").swapaxes(0, 1)
    totals = (share_candidates(whole, samples[:2], counts[:2]) * values[:2]).sum(axis=1)
    errors, size = np.abs(totals - values[2]), np.abs(values[2])
    return (
        errors.argmin(axis=0)
        if (errors.min(axis=0) <= 1e-4 * size + 1e-6 * size.sum()).all()
        else None
    )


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
