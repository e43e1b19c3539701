"""The door through which users' data comes in: labels are matched, and text is tokenised."""

import keras
import numpy as np
from keras import tree

from kgrad._backend import NAME
from kgrad._core.protocols import Adds
from kgrad._core.structures import describe
from kgrad._core.types import Data, Structure
from kgrad._data.arrays import as_arrays
from kgrad._data.frames import Labels, is_pandas
from kgrad._data.preprocessing import for_inputs
from kgrad._data.prompts import Prompted
from kgrad._structure.inputs import declarations, declared_inputs
from kgrad._structure.layer_tree import unwrap
from kgrad._structure.tasks import tokenizer_of


def read_batch(
    model: keras.Layer,
    x: Data,
    y: Data = None,
    sample_weight: Data = None,
    *,
    preprocess: bool | None = None,
    lazy: bool = False,
) -> tuple[Structure, Structure, Structure]:
    """`(x, y, sample_weight)` as arrays. If `lazy`, sparse data stays so until it is sliced."""
    if is_pandas(x):
        y, sample_weight = map(Labels.of(x).rows_in_order, (y, sample_weight))
    if tokenizes(model, x, preprocess):
        x, y, sample_weight = _tokenized(model, x, y, sample_weight)
    y, sample_weight = (as_arrays(None, each, lazy=lazy) for each in (y, sample_weight))
    x = as_arrays(model, x, lazy=lazy)
    _require_no_strings(model, x)
    return x, y, sample_weight


def as_in_step(model: keras.Layer, data: Structure, preprocess: bool | None) -> Structure:
    """The arrays `(x, y, sample_weight)` as a step of `fit` gets them, after preprocessing."""
    # A wrapper such as `Regularized` preprocesses them in its own step.
    if unwrap(model) is not model or for_inputs(model, data[0], preprocess) is model:
        return data
    ready = model.preprocess_samples(data[0].astype("float32"), *data[1:])
    return as_arrays(None, keras.utils.unpack_x_y_sample_weight(ready))


def is_text(x: Data) -> bool:
    while isinstance(x, list | tuple) and x:
        x = x[0]
    if is_pandas(x):  # A table is no text, though its first column may be.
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


def _require_no_strings(model: keras.Layer, x: Structure) -> None:
    if NAME == "tensorflow" or not any(map(is_text, tree.flatten(x))):
        return
    if any(spec is None or spec.dtype == "string" for spec in declarations(model, x)):
        raise ValueError(
            f"The {NAME} back end has no tensors of strings, so model '{model.name}' must take "
            "numbers. Look the words up beforehand and pass their ids to a model without that "
            "layer, or use KERAS_BACKEND=tensorflow. Received: strings"
        )


def _tokenized(
    model: keras.Layer, text: Data, y: Data, sample_weight: Data
) -> tuple[Structure, Structure, Structure]:
    """A tuple of texts holds the segments of each row."""
    if isinstance(text, str | bytes):
        raise ValueError(f"`x` must have rows; put one text in a list. Received: x={text!r:.100}")

    def strings(rows: Data) -> list[str]:
        listed = np.asarray(rows, object).reshape(len(rows)).tolist()
        return [each.decode() if isinstance(each, bytes) else each for each in listed]

    x = tuple(map(strings, text)) if isinstance(text, tuple) else strings(text)
    if isinstance(model, Prompted):
        return model.tokenize(x), None, None
    results = unwrap(model, Adds.PREPROCESSING).preprocess_samples(
        x, as_arrays(None, y), as_arrays(None, sample_weight)
    )
    return as_arrays(None, keras.utils.unpack_x_y_sample_weight(results))
