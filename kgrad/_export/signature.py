"""The inputs that an exported model takes."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import tree

from kgrad._analysis.samples import PROBE_ROWS, rows_like
from kgrad._core.types import Structure
from kgrad._structure.inputs import declared_inputs, float_dtype
from kgrad._structure.tasks import preprocessor_of, tokenizer_of


def input_specs(model: keras.Model, input_signature: Any, *, raw: bool = False) -> Structure:
    """The specs of the inputs. With `raw`, a keras-hub task takes images before preprocessing."""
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
