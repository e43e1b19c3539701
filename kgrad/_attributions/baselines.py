"""Where the path of integrated gradients begins."""

import numbers
import warnings

import numpy as np
from keras import layers, tree

from kgrad._attributions.text import blanked
from kgrad._core.structures import describe, is_list_of_numbers, split_like
from kgrad._core.types import Data, Structure
from kgrad._data.reading import is_text, read_batch
from kgrad._data.rows import padded_to
from kgrad._engine.arguments import PerRow
from kgrad._engine.loop import Argument
from kgrad._engine.query import Query
from kgrad._engine.shapes import RowSpec
from kgrad._structure.tasks import tokenizer_of


def baseline_of(query: Query, baseline: Structure, baseline_input: Data) -> tuple[Argument, bool]:
    """Each row's baseline, and whether it is a model input that must still be run up to `wrt`."""
    if baseline_input is not None:
        if baseline is not None:
            raise ValueError(
                "Pass `baseline`, a value of `wrt`, or `baseline_input`, which is like `x`; not "
                "both."
            )
        return _from_data(query, baseline_input), True
    if baseline is None and query.source.is_text:
        return lambda x, _: blanked(query.model, x), True
    if any(map(_is_token, tree.flatten(baseline))) and any(
        site.layer and isinstance(site.layer, layers.Embedding)
        for site in query.function.sites(query.source.first)
    ):
        warnings.warn(
            "`baseline` is a value of the embedding's output, so this integer fills every entry of "
            "it. To start from a token, pass its ids as `baseline_input`.",
            stacklevel=3,
        )
    return query.per_row("baseline", 0.0 if baseline is None else baseline), False


def _is_token(value: Structure) -> bool:
    array = np.asarray(value if isinstance(value, numbers.Integral | np.ndarray) else 0)
    return array.dtype.kind in "iu" and bool(array.any())


def _from_data(query: Query, data: Data) -> Argument:
    first, rows, name = query.source.first, query.source.rows, "baseline_input"
    if tokenizer_of(query.model) is not None and is_text(data):
        data = read_batch(query.model, [data] if isinstance(data, str) else data)[0]
        # A prompt comes with no more padding than it needs.
        data = {
            name: padded_to(leaf, first[name].shape[1:])
            if leaf.shape[1] < first[name].shape[1]
            else leaf
            for name, leaf in data.items()
        }
    data = query.source.labels.align(name, data, first)
    leaves = split_like(data, first, extra_keys=True)
    if leaves is None or any(tree.is_nested(x) and not is_list_of_numbers(x) for x in leaves):
        raise ValueError(
            f"`baseline_input` must have the structure of `x`, {describe(first)}, with every row "
            f"or with one example. Received: baseline_input={describe(data)}"
        )
    given = [
        leaf
        if leaf is None
        else PerRow.of(name, part, RowSpec(leaf.shape[1:], "float32"), "`x`", rows)
        for part, leaf in zip(leaves, tree.flatten(first))
    ]

    def take(x: Structure, start: int) -> Structure:
        parts = [
            each and each.take(start, len(leaf), leaf.dtype, [leaf.shape[1:]])[0]
            for each, leaf in zip(given, tree.flatten(x))
        ]
        return tree.pack_sequence_as(x, parts)

    return take
