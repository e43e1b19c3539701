"""Models that read tokens: their embedding, their baseline, and the tokens as text."""

import functools
import math
from collections.abc import Callable

import keras
import numpy as np
from keras import layers, ops, tree

from kgrad._analysis.samples import finite_rows
from kgrad._attributions.layer_calls import layer_calls, on_sample
from kgrad._backend import Tensor, native
from kgrad._core.linearization import Linearization
from kgrad._core.structures import floats_of
from kgrad._core.taps import call_tap, tapped
from kgrad._core.tensors import is_float
from kgrad._core.types import Structure
from kgrad._data.preprocessing import is_text, tokenizer_of
from kgrad._engine.loop import Batch
from kgrad._engine.query import Query
from kgrad._engine.shapes import dry_run
from kgrad._structure.layer_tree import all_layers, forward_model


def token_embedding(query: Query) -> str | tuple[str, ...] | None:
    """The default `wrt` of a model that takes only tokens, else `None`."""
    return query.remember("embedding", lambda: _token_embedding(query))


def _token_embedding(query: Query) -> str | tuple[str, ...] | None:
    if not any(isinstance(layer, layers.Embedding) for layer in all_layers(query.model)):
        return None
    calls = [
        call
        for call in layer_calls(query)
        if isinstance(call.place.layer, layers.Embedding)
        and call.shape
        and not call.place.repeated_by
    ]
    if not calls or _has_derivative(query):
        return None
    model = forward_model(query.model)
    declared = getattr(getattr(model, "backbone", model), "token_embedding", None)
    if own := [call for call in calls if call.place.layer is declared]:
        return own[0].name
    ids: list[Tensor] = []

    def note(argument: Tensor, result: Tensor) -> Tensor:
        if is_float(result) and result.shape[:1] == ((query.intake.fixed_rows or 2),):
            ids.append(argument)
        return result

    def compute(x: Structure) -> list[Tensor]:
        with tapped([call_tap(layer, note) for layer in {call.place.layer for call in calls}]):
            query.model(x, training=False)
        return ids

    x, read = on_sample(query, compute)
    leaves = [leaf.ravel() for leaf in tree.flatten(x) if leaf is not None]
    # Positions are embedded too, and a tied embedding is run backward on what is not ids.
    pairs = [
        (call, each)
        for call, each in zip(calls, read)
        if each is not None and each.ndim <= len(call.shape or ())
    ]
    given = [
        call for call, each in pairs if any(np.array_equal(each.ravel(), leaf) for leaf in leaves)
    ]
    chosen = given or [
        call for call, each in pairs if each.size == len(each) or not (np.diff(each) == 1).all()
    ]
    if any(math.prod((call.shape or ())[:-1]) > 1 for call in chosen):  # Text, and not a table.
        largest = max((call.place.layer for call in chosen), key=lambda layer: layer.input_dim)
        chosen = [call for call in chosen if call.place.layer is largest]
    names = tuple(call.name.removeprefix(f"{query.model.name}/") for call in chosen)
    return names if len(names) > 1 else next((call.name for call in chosen), None)


def _has_derivative(query: Query) -> bool:
    found = []

    def examine(x: Structure) -> None:
        # A mask that is given as floats does not make a task's input continuous.
        if floats_of(x) and not (isinstance(x, dict) and "token_ids" in x):
            linearized = Linearization(lambda value: (query.model(value, training=False), None), x)
            linearized.pull([ops.ones_like(output) for output in linearized.outputs])
            found.extend(linearized.connected)

    dry_run(examine, query.source.first, query.intake)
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


def token_reader(model: keras.Layer) -> Callable[[Structure], list[list[str]]] | None:
    """A function from a batch of the model's input to its tokens as text, if it has a tokenizer."""
    if (tokenizer := tokenizer_of(model)) is not None:
        spell = functools.cache(tokenizer.id_to_token)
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


def trimmer(query: Query) -> Callable[[Batch], Batch] | None:
    """Cuts the padding off batches of tokens, if the model is found to give the same without it."""
    first, specs = query.source.first, query.survey.point_specs
    if not isinstance(first, dict) or "padding_mask" not in first or not query.is_free:
        return None
    length = first["padding_mask"].shape[-1]
    if any(leaf.shape[1:] != (length,) for leaf in tree.flatten(first)) or any(
        spec.shape[:-1] != (length,) for spec in specs
    ):
        return None

    def trim(batch: Batch) -> Batch:
        used = int(np.flatnonzero(batch.x["padding_mask"].any(axis=0)).max(initial=0)) + 1
        kept = max(8, 2 ** (used - 1).bit_length())
        x, argument = tree.map_structure(lambda leaf: leaf[:, :kept], (batch.x, batch.argument))
        return batch._replace(x=x, argument=argument)

    def is_exact() -> bool | None:
        def outputs(x: Structure) -> list[Tensor]:
            parts = (x, tree.map_structure(lambda leaf: leaf[:, :kept], x))
            return [query.function.pick(query.function.run(part))[0] for part in parts]

        kept = trim(Batch(finite_rows(first, 2), argument=[])).x["padding_mask"].shape[1]
        if kept == length:
            return None
        try:
            whole, short = on_sample(query, outputs)[1]
        except Exception:  # It takes only its own length.
            return False
        return whole.shape == short.shape and bool(
            np.abs(whole - short).max() < 1e-5 * np.abs(whole).max()
        )

    key = "trims", query.function.selection.output, query.function.selection.logits
    return trim if query.remember(key, is_exact, lambda verdict: verdict is not None) else None
