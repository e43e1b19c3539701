"""A keras-hub task preprocesses in `predict`, and not in `call`. It is known by its attributes."""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.cache import once_per_structure
from kgrad._core.calling import call_model
from kgrad._core.structures import describe
from kgrad._core.tensors import is_float
from kgrad._core.types import Data, Structure
from kgrad._data.arrays import as_arrays
from kgrad._structure.inputs import declared_inputs
from kgrad._structure.layer_tree import unwrap


class Preprocessed(keras.Layer):
    """A task, with its resizing and scaling as part of the function."""

    def __init__(self, task: keras.Model) -> None:
        super().__init__(name="preprocessed", autocast=False, dtype="float32")
        self.task, self.built = task, True

    @property
    def output_names(self) -> list[str]:
        return self.task.output_names

    def call(self, inputs: Structure, training: bool | None = None) -> Structure:
        # Called on integers, a resizing rounds its result; in `predict` it does not.
        x = keras.utils.unpack_x_y_sample_weight(
            self.task.preprocess_samples(ops.cast(inputs, "float32"))
        )[0]
        return call_model(self.task, x, training)


def task_of(model: keras.Layer) -> keras.Layer:
    return model.task if isinstance(model, Preprocessed) else model


def preprocessor_of(model: keras.Layer) -> Any:
    task = task_of(model)
    return getattr(task, "preprocessor", None) if hasattr(task, "preprocess_samples") else None


def tokenizer_of(model: keras.Layer) -> Any:
    return getattr(preprocessor_of(model), "tokenizer", None)


def setting_for(model: keras.Layer, preprocess: bool | None) -> bool | None:
    """`preprocess`, or else that of a `Regularized` around the model."""
    return (
        getattr(model, "preprocess", None)
        if preprocess is None and unwrap(model) is not model
        else preprocess
    )


def is_text(x: Data) -> bool:
    while isinstance(x, list | tuple) and x:
        x = x[0]
    if hasattr(x, "iloc"):  # A table is no text, though its first column may be.
        return x.shape[1:] in ((), (1,)) and is_text(x.iloc[:1].to_numpy())
    if isinstance(x, np.ndarray):
        return bool(x.size) and isinstance(x.flat[0], str | bytes)
    return isinstance(x, str | bytes) or getattr(getattr(x, "dtype", None), "name", "") == "string"


def tokenizes(model: keras.Layer, x: Data, preprocess: bool | None) -> bool:
    """Whether `x` is text for the task's tokenizer. Raises for text that the model cannot read."""
    if not is_text(x):
        if preprocess and tokenizer_of(model) is not None:
            raise ValueError(
                "With `preprocess=True`, `x` must be what `predict` takes: text. For tokens, leave "
                f"the argument out. Received: x={describe(x)}"
            )
        return False
    if tokenizer_of(model) is not None and preprocess is not False:
        return True
    declared = tree.flatten(declared_inputs(model))
    if declared != [None] and not any(spec.dtype == "string" for spec in declared):
        reason = (
            "`preprocess` is False"
            if tokenizer_of(model)
            else f"model '{model.name}' has no tokenizer"
        )
        raise ValueError(
            f"`x` must hold numbers, because {reason}. Pass arrays such as token ids for the "
            f"input(s) {[spec.name for spec in declared]}, or text to a keras-hub task that has a "
            "`preprocessor`. Received: strings"
        )
    return False


def tokenized(
    model: keras.Layer, text: Data, y: Data = None, sample_weight: Data = None
) -> tuple[Structure, Structure, Structure]:
    """`(x, y, sample_weight)` as arrays. A tuple of texts is the segments of each row."""
    if isinstance(text, str | bytes):
        raise ValueError(f"`x` must have rows; put one text in a list. Received: x={text!r:.100}")

    def strings(rows: Data) -> list[str]:
        listed = np.asarray(rows, object).reshape(len(rows)).tolist()
        return [each.decode() if isinstance(each, bytes) else each for each in listed]

    x = tuple(map(strings, text)) if isinstance(text, tuple) else strings(text)
    results = task_of(model).preprocess_samples(
        x, as_arrays(None, y), as_arrays(None, sample_weight)
    )
    return as_arrays(None, keras.utils.unpack_x_y_sample_weight(results))


def for_inputs(model: keras.Layer, x: Structure, preprocess: bool | None) -> keras.Layer:
    """The function of the arrays or tensors `x`: the model, or the model after its preprocessor."""
    if preprocess is False or preprocessor_of(model) is None or isinstance(model, Preprocessed):
        return model
    # Text is tokenised before it gets here.
    if tokenizer_of(model) is not None or tree.is_nested(x):
        return model
    declared = tree.flatten(declared_inputs(model))[0]
    if preprocess is None and is_float(x):
        message = (
            f"These floats go to '{model.name}' as they are, though its `predict` would preprocess "
            "them. Pass `preprocess=True` for raw pixels, or `preprocess=False` if they are "
            "preprocessed already."
        )
        warnings.warn(message, stacklevel=2)
        return model
    if (
        declared is not None
        and len(declared.shape) == 4
        and (
            len(x.shape) != 4
            or declared.shape[-1] not in (None, x.shape[-1])
            and declared.shape[1] not in (None, x.shape[1])
        )
    ):
        raise ValueError(
            f"Model '{model.name}' takes images with 4 axes, as in {declared.shape}: rows, height, "
            f"width and channels. Pass one image as `x[None]`. Received shape: {tuple(x.shape)}"
        )
    return once_per_structure(model, "preprocessed", lambda: Preprocessed(model))


def targets_for(
    model: keras.Layer, x: Structure, y: Structure, sample_weight: Structure
) -> tuple[Structure, Structure]:
    """The targets as the preprocessor leaves them: it resizes a segmenter's masks."""
    if (
        not isinstance(model, Preprocessed)
        or y is None
        or all(len(leaf.shape) < 3 for leaf in tree.flatten(y))
    ):
        return y, sample_weight
    results = model.task.preprocess_samples(ops.cast(x, "float32"), y, sample_weight)
    return keras.utils.unpack_x_y_sample_weight(results)[1:]


def view_of(model: keras.Layer, size: Sequence[int]) -> list[tuple[float, float]]:
    """For each axis of a raw image, the start and length of what the network sees of it."""
    converter: Any = getattr(preprocessor_of(model), "image_converter", None)
    whole = [(0.0, float(length)) for length in size]
    if (
        not isinstance(model, Preprocessed)
        or getattr(converter, "image_size", None) is None
        or len(size) != 2
    ):
        return whole
    (height, width), (new_height, new_width) = size, converter.image_size
    matched = int(width * new_height / new_width), int(height * new_width / new_height)
    if converter.crop_to_aspect_ratio:
        return [((have - min(have, fit)) // 2, min(have, fit)) for have, fit in zip(size, matched)]
    if converter.pad_to_aspect_ratio:
        return [
            (-((max(have, fit) - have) // 2), max(have, fit)) for have, fit in zip(size, matched)
        ]
    return whole
