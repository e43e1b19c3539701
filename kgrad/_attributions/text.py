"""Models that read tokens: their embedding, their baseline, and the tokens as text."""

import copy
import functools
import math
from collections.abc import Callable

import keras
import numpy as np
from keras import layers, ops, tree

from kgrad._analysis.analysis import Analysis
from kgrad._analysis.cache import remembered
from kgrad._analysis.probes import attempt
from kgrad._analysis.verdicts import Verdict
from kgrad._attributions.layer_calls import layer_calls
from kgrad._backend import Tensor, native
from kgrad._core.linearization import Linearization
from kgrad._core.protocols import Adds
from kgrad._core.structures import floats_of, map_present, present_leaves
from kgrad._core.taps import call_tap, tapped
from kgrad._core.tensors import is_float
from kgrad._core.types import Structure
from kgrad._data.prompts import NextToken, Prompted
from kgrad._data.reading import is_text
from kgrad._engine.query import Batch, Query
from kgrad._function.model_function import ModelFunction
from kgrad._structure.layer_tree import all_layers, unwrap
from kgrad._structure.tasks import tokenizer_of

#: The shortest length to which a batch of tokens is trimmed.
SHORTEST = 8


@remembered
def token_embedding(analysis: Analysis) -> str | tuple[str, ...] | None:
    """The default `wrt` of a model that takes only tokens, else `None`."""
    if not any(isinstance(layer, layers.Embedding) for layer in all_layers(analysis.model)):
        return None
    calls = [
        call
        for call in layer_calls(analysis)
        if isinstance(call.site.layer, layers.Embedding)
        and call.shape
        and not call.site.repeated_by
    ]
    if not calls or _has_derivative(analysis):
        return None
    model = unwrap(analysis.model, Adds.RULES | Adds.PROMPT)
    declared = getattr(getattr(model, "backbone", model), "token_embedding", None)
    if own := [call for call in calls if call.site.layer is declared]:
        return own[0].site.path
    rows = analysis.fixed_rows or 2

    def ids_of(x: Structure) -> tuple[Structure, list[Tensor]]:
        ids = []

        def note(argument: Tensor, result: Tensor) -> Tensor:
            if is_float(result) and result.shape[:1] == (rows,):
                ids.append(argument)
            return result

        with tapped([call_tap(layer, note) for layer in {call.site.layer for call in calls}]):
            analysis.model(x, training=False)
        return x, ids

    x, read = analysis.probe(ids_of, rows).value
    leaves = [leaf.ravel() for leaf in present_leaves(x)]
    # Skip position embeddings, and a tied embedding that runs in reverse on hidden states.
    pairs = [
        (call, each)
        for call, each in zip(calls, read)
        if each is not None and each.ndim <= len(call.shape)
    ]
    given = [
        call for call, each in pairs if any(np.array_equal(each.ravel(), leaf) for leaf in leaves)
    ]
    chosen = given or [
        call for call, each in pairs if each.size == len(each) or not (np.diff(each) == 1).all()
    ]
    # Only a sequence of ids is text. A table may have columns of ids too.
    if any(math.prod((call.shape)[:-1]) > 1 for call in chosen):
        largest = max((call.site.layer for call in chosen), key=lambda layer: layer.input_dim)
        chosen = [call for call in chosen if call.site.layer is largest]
    names = tuple(call.site.path.removeprefix(f"{analysis.model.name}/") for call in chosen)
    return names if len(names) > 1 else next((call.site.path for call in chosen), None)


def _has_derivative(analysis: Analysis) -> bool:
    found = []

    def examine(x: Structure) -> None:
        # A mask that is given as floats does not make a task's input continuous.
        if floats_of(x) and not (isinstance(x, dict) and "token_ids" in x):
            linearized = Linearization(
                lambda value: (analysis.model(value, training=False), None), x
            )
            linearized.pull([ops.ones_like(output) for output in linearized.outputs])
            found.extend(linearized.connected)

    analysis.dry_run(examine)
    return any(found)


def blanked(model: keras.Layer, x: Structure) -> Structure:
    """The tokenised `x` with the padding token in the place of all but the special tokens."""
    tokenizer, ids = tokenizer_of(model), x["token_ids"]
    names = ("start_token_id", "end_token_id", "cls_token_id", "sep_token_id")
    kept = [each for name in names if (each := getattr(tokenizer, name, None)) is not None]
    return {
        **x,
        "token_ids": np.where(np.isin(ids, kept), ids, tokenizer.pad_token_id).astype(ids.dtype),
    }


def next_tokens(model: keras.Layer, classes: np.ndarray | None) -> list[str] | None:
    """As text, the token whose logit is explained in each row, if the model continues prompts."""
    tokenizer = tokenizer_of(model)
    if not isinstance(model, NextToken) or tokenizer is None or classes is None:
        return None
    # A model may have more logits than its tokenizer has tokens.
    known = tokenizer.vocabulary_size()
    return [tokenizer.id_to_token(at) if at < known else f"<{at}>" for at in map(int, classes)]


class TokenLog:
    """Keeps the batches that go by, if the model has a tokenizer to spell them with."""

    def __init__(self, query: Query) -> None:
        self._read, self._batches = _token_reader(query.analysis), list[Structure]()

    def note(self, batch: Batch) -> Batch:
        if self._read is not None:
            self._batches.append(copy.deepcopy(batch.x))
        return batch

    def tokens(self) -> list[list[str]] | None:
        read = self._read
        return None if read is None else [row for batch in self._batches for row in read(batch)]


@remembered
def _token_reader(analysis: Analysis) -> Callable[[Structure], list[list[str]]] | None:
    """A function from a batch of the model's input to its tokens as text, if it has a tokenizer."""
    model = analysis.model
    if (tokenizer := tokenizer_of(model)) is not None:
        spell = functools.cache(tokenizer.id_to_token)
        if isinstance(model, Prompted):  # Its padding may be spelt like a word.
            return lambda x: [
                list(map(spell, row[: used_length(mask[None])]))
                for row, mask in zip(x["token_ids"].tolist(), x["padding_mask"])
            ]
        return lambda x: [list(map(spell, row)) for row in x["token_ids"].tolist()]
    for layer in all_layers(model):
        if (
            isinstance(layer, layers.TextVectorization)
            and layer.get_config()["output_mode"] == "int"
        ):
            return functools.partial(_vectorized_tokens, layer)
    return None


def _vectorized_tokens(layer: keras.Layer, x: Structure) -> list[list[str]]:
    words, text = layer.get_vocabulary(), next(filter(is_text, tree.flatten(x)))
    return [[str(words[at]) for at in row] for row in native.to_numpy(layer(text))]


def trims_padding(query: Query) -> bool:
    """Whether the batches are tokens, and the model gives the same without their padding."""
    first, specs = query.source.first, query.shapes.point_specs
    if not isinstance(first, dict) or "padding_mask" not in first or not query.is_free:
        return False
    length = first["padding_mask"].shape[-1]
    lengths = {leaf.shape[1:] for leaf in tree.flatten(first)} | {spec.shape[:-1] for spec in specs}
    return lengths == {(length,)} and length > SHORTEST and _ignores_padding(query.function).value


def trimmed(arrays: Structure, padding_mask: np.ndarray) -> Structure:
    """The arrays without most of their padding."""
    return cut(arrays, trimmed_length(padding_mask))


def cut(arrays: Structure, length: int) -> Structure:
    return map_present(lambda leaf: leaf[:, :length], arrays)


def trimmed_length(padding_mask: np.ndarray) -> int:
    """A power of two, since each length is a compilation."""
    return max(SHORTEST, 2 ** (used_length(padding_mask) - 1).bit_length())


def used_length(padding_mask: np.ndarray) -> int:
    return int(np.flatnonzero(padding_mask.any(axis=0)).max(initial=0)) + 1


@remembered
def _ignores_padding(function: ModelFunction) -> Verdict[bool]:
    def long_and_short(x: Structure) -> list[Structure]:
        mask = np.zeros_like(x["padding_mask"])
        mask[:, : SHORTEST - 1] = 1
        padded = {**x, "padding_mask": mask}
        return [padded, trimmed(padded, mask)]

    def output(x: Structure) -> Tensor:
        return function.pick(function.run(x))[0]

    if (found := attempt(lambda: function.analysis.probe(output, 2, long_and_short))) is None:
        return Verdict(False, "the model takes only its own length")
    whole, short = found.value
    # The two must agree far better than the rows do, so that an offset cannot hide a difference.
    allowed = min(1e-5 * np.abs(whole).max(), 1e-2 * np.ptp(whole, axis=0).max())
    is_same = whole.shape == short.shape and bool(np.abs(whole - short).max() < allowed)
    return Verdict(is_same, found.reason, found.until)
