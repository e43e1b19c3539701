"""A keras-hub task resizes and scales images in `predict`, and not in `call`. This adds that."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops, tree

from kgrad._core.attachments import attachments
from kgrad._core.calling import call_model
from kgrad._core.protocols import Adds, Readable, Wraps
from kgrad._core.types import Structure
from kgrad._structure.inputs import declared_inputs
from kgrad._structure.tasks import preprocessor_of, tokenizer_of


class Preprocessed(keras.Layer, Wraps, Readable):
    """A task, with its resizing and scaling as part of the function."""

    _adds = Adds.PREPROCESSING

    def __init__(self, task: keras.Model) -> None:
        super().__init__(name="preprocessed", autocast=False, dtype="float32")
        self.model, self.built = task, True

    @property
    def output_names(self) -> list[str]:
        return self.model.output_names

    def _keeps_rows(self) -> bool:
        """keras-hub's converters resize and scale each image on its own."""
        converter = getattr(preprocessor_of(self), "image_converter", None)
        return type(converter).__module__.startswith("keras_hub.")

    def call(self, inputs: Structure, training: bool | None = None) -> Structure:
        # Called on integers, a resizing rounds its result; in `predict` it does not.
        x = keras.utils.unpack_x_y_sample_weight(
            self.model.preprocess_samples(ops.cast(inputs, "float32"))
        )[0]
        return call_model(self.model, x, training)


def for_inputs(model: keras.Layer, x: Structure, preprocess: bool | None) -> keras.Layer:
    """The function of the arrays or tensors `x`: the model, or the model after its preprocessor."""
    if preprocess is False or preprocessor_of(model) is None or isinstance(model, Preprocessed):
        return model
    # Text is tokenised before it gets here.
    if tokenizer_of(model) is not None or tree.is_nested(x):
        return model
    declared = tree.flatten(declared_inputs(model))[0]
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
    kept = attachments(model)  # What is compiled from this layer is found again through it.
    if Preprocessed not in kept:
        kept[Preprocessed] = Preprocessed(model)
    return kept[Preprocessed]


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
    results = model.model.preprocess_samples(ops.cast(x, "float32"), y, sample_weight)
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
