"""A keras-hub task, which is recognised by its attributes, without importing keras-hub."""

from typing import Any

import keras

from kgrad._core.protocols import Adds
from kgrad._structure.layer_tree import unwrap


def preprocessor_of(model: keras.Layer) -> Any:
    task = unwrap(model, Adds.PREPROCESSING | Adds.PROMPT)
    return getattr(task, "preprocessor", None) if hasattr(task, "preprocess_samples") else None


def tokenizer_of(model: keras.Layer) -> Any:
    return getattr(preprocessor_of(model), "tokenizer", None)


def is_causal(model: keras.Layer) -> bool:
    """Whether it is a language model that continues one sequence of tokens."""
    task = unwrap(model, Adds.SAME_OUTPUTS)
    kinds = (each for each in type(task).__mro__ if each.__module__.startswith("keras_hub."))
    return any(kind.__name__ == "CausalLM" for kind in kinds) and {
        "token_ids",
        "padding_mask",
    } <= set(getattr(task, "input", ()))


def setting_for(model: keras.Layer, preprocess: bool | None) -> bool | None:
    """`preprocess`, or else that of a `Regularized` around the model."""
    return (
        getattr(model, "preprocess", None)
        if preprocess is None and unwrap(model) is not model
        else preprocess
    )
