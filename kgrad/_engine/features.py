"""Names for the entries of an example."""

import itertools
from collections.abc import Sequence

from keras import tree

from kgrad._core.structures import leaf_names
from kgrad._engine.query import Query


def feature_names(query: Query) -> list[list[str]]:
    """For each leaf of the differentiated point, a name for each entry of one example.

    A leaf with no derivative gets one name.
    """
    specs, columns = tree.flatten(query.survey.point), query.source.columns
    leaves = query.function.point_names(query.source.first)
    if len(leaves) != len(specs):
        leaves = leaf_names(query.survey.point, leaves[0])
    elif (
        len(specs) == 1 and query.function.wrt is None and not isinstance(query.survey.point, dict)
    ):
        if columns and len(columns) == specs[0].size:
            return [columns]
        leaves = ["x"]
    return [_entries(name, () if spec is None else spec.shape) for name, spec in zip(leaves, specs)]


def _entries(name: str, shape: Sequence[int]) -> list[str]:
    indices = list(itertools.product(*map(range, shape)))
    return [name] if len(indices) == 1 else [f"{name}{list(index)}" for index in indices]
