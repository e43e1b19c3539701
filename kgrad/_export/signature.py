"""The inputs that an exported model takes."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import tree

from kgrad._analysis.integers import data_dtypes
from kgrad._analysis.samples import PROBE_ROWS, rows_like
from kgrad._core.structures import describe
from kgrad._core.tensors import dtype_of, shapes_agree
from kgrad._core.types import Data, Structure
from kgrad._data.arrays import cast_inputs
from kgrad._data.rows import join_rows, slice_rows
from kgrad._engine.source import Source
from kgrad._structure.inputs import check_shapes, declared_inputs, float_dtype
from kgrad._structure.tasks import preprocessor_of, tokenizer_of


def read_example(model: keras.Model, example: Data, preprocess: bool | None) -> Structure:
    """The rows of `example` as arrays, in the dtypes that the model takes."""
    # Text is tokenised. Raw images stay as they are, for the export to preprocess.
    source = Source(model, example, preprocess=preprocess if tokenizer_of(model) else False)
    rows = join_rows([x for x, _ in source.read_whole()])
    if preprocess and preprocessor_of(model) is not None:
        return rows
    check_shapes(model, rows)
    return cast_inputs(rows, data_dtypes(model, slice_rows(rows, 0, 2)))


def fitted(rows: Structure, signature: Structure) -> Structure:
    """The arrays `rows` in the structure and dtypes of the signature."""
    specs, leaves = tree.flatten(signature), tree.flatten(rows)
    if len(specs) != len(leaves) or not all(
        shapes_agree(spec.shape[1:], leaf.shape[1:]) for spec, leaf in zip(specs, leaves)
    ):
        raise ValueError(
            f"`example` must have the inputs and row shapes of the export, {describe(signature)}. "
            f"Received: example={describe(rows)}"
        )
    dtypes = [None if spec.dtype == "string" else spec.dtype for spec in specs]
    return tree.pack_sequence_as(signature, cast_inputs(leaves, dtypes))


def input_specs(
    model: keras.Model, input_signature: Any, rows: Structure, *, raw: bool = False
) -> Structure:
    """The specs of the inputs. With `raw`, a keras-hub task takes images before preprocessing.

    `rows` is an example, or `None`. It serves where the model declares no inputs.
    """
    if (
        raw
        and preprocessor_of(model) is not None
        and (tokenizer_of(model) or input_signature is None)
    ):
        raise ValueError(
            "An export can preprocess only images, and needs their size: pass `input_signature="
            "[keras.InputSpec(shape=(None, height, width, 3), dtype=...)]`, or `preprocess=False`."
        )

    def spec(like: Structure) -> keras.InputSpec:
        dtype = keras.backend.standardize_dtype(like.dtype)
        return keras.InputSpec(
            shape=tuple(like.shape), dtype=dtype, name=getattr(like, "name", None)
        )

    if input_signature is not None:
        if not isinstance(input_signature, list | tuple) or len(input_signature) != 1:
            raise ValueError(
                "`input_signature` must be a list of one item, the spec or structure of specs of "
                f"the model's input. Received: input_signature={input_signature!r}"
            )
        return tree.map_structure(spec, input_signature[0])
    if (declared := declared_inputs(model)) is not None:
        return tree.map_structure(
            lambda like: _any_rows(like.shape, like.dtype, like.name), declared
        )
    if rows is not None:
        return tree.map_structure(lambda x: _any_rows(x.shape, dtype_of(x)), rows)
    shapes = (model.get_build_config() or {}).get("input_shape")
    if shapes is None:
        raise ValueError(
            f"The input shape of model '{model.name}' is not known. Call the model once, or pass "
            "`input_signature=[keras.InputSpec(shape=(None, ...), dtype=...)]`."
        )
    return tree.map_shape_structure(lambda s: _any_rows(s, float_dtype(model)), shapes)


def _any_rows(shape: Sequence[Any], dtype: str, name: str | None = None) -> keras.InputSpec:
    return keras.InputSpec(shape=(None, *shape[1:]), dtype=dtype, name=name)


def examples_of(signature: Structure, unknown: int, rows: int = PROBE_ROWS) -> Structure:
    """A few rows that fit the signature, with `unknown` for each size that it leaves open."""
    return rows_like(
        tree.map_structure(lambda s: keras.KerasTensor(s.shape, s.dtype), signature),
        rows,
        unknown,
    )
