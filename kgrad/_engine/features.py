"""Names for the entries of an example."""

import itertools
import warnings
from collections.abc import Sequence

import numpy as np
from keras import layers, tree

from kgrad._core.structures import leaf_names, present_leaves
from kgrad._core.types import Structure
from kgrad._engine.query import Query
from kgrad._operators.columns import require_feature_names
from kgrad._structure.layer_tree import all_layers

_LOOKUPS = (layers.Embedding, layers.CategoryEncoding, layers.IntegerLookup, layers.Hashing)


def feature_names(query: Query) -> list[list[str]]:
    """For each leaf of the differentiated point, a name for each entry of one example.

    A leaf with no derivative gets one name.
    """
    specs, columns = tree.flatten(query.shapes.point), query.source.labels.names
    leaves = query.function.point_names(query.source.first)
    if (
        columns
        and isinstance(query.function.wrt, str)
        and query.function.starts_at_inputs(query.source.first)
        and not tree.is_nested(query.source.first)
    ):
        return [columns]
    if len(leaves) != len(specs):
        leaves = leaf_names(query.shapes.point, leaves[0])
    elif (
        len(specs) == 1 and query.function.wrt is None and not isinstance(query.shapes.point, dict)
    ):
        if columns and len(columns) == specs[0].size:
            return [columns]
        leaves = ["x"]
    return [_entries(name, () if spec is None else spec.shape) for name, spec in zip(leaves, specs)]


def entry_names(query: Query, given: Sequence[str] | None) -> list[str]:
    """A name for each entry that has a derivative: the `given` ones, or else their own."""
    pairs = zip(tree.flatten(query.shapes.point), feature_names(query))
    own = [name for spec, group in pairs if spec is not None for name in group]
    return require_feature_names(given, len(own)) or own


def _entries(name: str, shape: Sequence[int]) -> list[str]:
    indices = list(itertools.product(*map(range, shape)))
    return [name] if len(indices) == 1 else [f"{name}{list(index)}" for index in indices]


def warn_of_id_columns(
    query: Query, moved: Sequence[np.ndarray], *, given: Sequence[str] = (), any_model: bool = False
) -> None:
    """Name the columns of whole numbers that have no gradient, beside columns that do.

    `moved` says, for each leaf that has a derivative, which entries had a gradient in any row.
    Rounding is a deliberate zero, so unless `any_model`, the model must look ids up somewhere.
    """
    if not query.function.starts_at_inputs(query.source.first) or not any(map(np.any, moved)):
        return
    looks_up = any(isinstance(layer, _LOOKUPS) for layer in all_layers(query.model))
    if not (looks_up or any_model) or all(map(np.all, moved)):
        return
    position = query.function.input_position(query.source.first)
    leaves = tree.flatten(query.source.first)
    leaves = leaves if position is None else [leaves[position]]
    triples = zip(leaves, feature_names(query), tree.flatten(query.shapes.point))
    found: list[str] = []
    start = 0
    for (leaf, names, _), flags in zip((each for each in triples if each[2] is not None), moved):
        names, start = list(given[start : start + flags.size]) or names, start + flags.size
        if leaf.ndim == 2 and flags.shape == leaf.shape[1:]:
            rows = leaf[: max(2, min(256, 2**20 // leaf.shape[1]))].astype("float64")
            suspect = (
                ~flags
                & (rows == rows.round()).all(axis=0)
                & (looks_up | (np.ptp(rows, axis=0) > 0))
            )
            found += itertools.compress(names, suspect)
    if found:
        warnings.warn(
            f"The column(s) {found[:10]} hold whole numbers and get a gradient of exactly zero. If "
            "they are ids, that means no derivative, not no effect: pass their embedding as `wrt`.",
            stacklevel=3,
        )


def check_id_columns(query: Query, gradients: Structure) -> None:
    """`warn_of_id_columns` for a result that is shaped like the point."""
    leaves = present_leaves(gradients)
    if any(leaf.ndim == 2 and not leaf[0].all() for leaf in leaves):
        warn_of_id_columns(query, [leaf.any(axis=0) for leaf in leaves])
