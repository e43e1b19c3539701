"""`fit`, `evaluate` and `predict` on data that must be read before it becomes tensors."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from kgrad._core.types import Data
from kgrad._data.reading import read_batch, tokenizes
from kgrad._function.wrapper import Wrapper
from kgrad._structure.layer_tree import unwrap
from kgrad._structure.tasks import tokenizer_of


def _reading(method: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def read_first(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(self, *args, **kwargs)
        given = bound.arguments
        names = [name for name in ("x", "y", "sample_weight") if name in signature.parameters]
        with contextlib.ExitStack() as stack:
            for penalty in self.regularizers:
                penalty._note_columns(given.get("x"))
            given.update(zip(names, self._tokenized(*map(given.get, names))))
            if (held_out := given.get("validation_data")) is not None:
                listed = isinstance(held_out, tuple | list)
                read = self._tokenized(*held_out) if listed else self._tokenized(held_out)
                given["validation_data"] = (
                    keras.utils.pack_x_y_sample_weight(*read) if listed else read[0]
                )
            # In `fit`, the evaluation gets what was tokenised above.
            before, vars(self)["_is_reading"] = self._is_reading, True
            stack.callback(vars(self).__setitem__, "_is_reading", before)
            return method(*bound.args, **bound.kwargs)

    return read_first


class ReadsRawData(Wrapper):
    """Tokenises text for the keras-hub task in `self.model`, as the task's own methods do."""

    _is_reading = False

    fit = _reading(keras.Model.fit)
    evaluate = _reading(keras.Model.evaluate)
    predict = _reading(keras.Model.predict)
    train_on_batch = _reading(keras.Model.train_on_batch)
    test_on_batch = _reading(keras.Model.test_on_batch)
    predict_on_batch = _reading(keras.Model.predict_on_batch)

    def _tokenized(
        self, x: Data, y: Data = None, sample_weight: Data = None
    ) -> tuple[Data, Data, Data]:
        task = unwrap(self.model)
        if tokenizer_of(task) is None or self._is_reading:
            return x, y, sample_weight
        if hasattr(x, "element_spec"):  # tf.data
            first = x.element_spec[0] if isinstance(x.element_spec, tuple) else x.element_spec
            return (
                x.map(task.preprocess_samples) if tokenizes(task, first, self.preprocess) else x,
                y,
                sample_weight,
            )
        if not tokenizes(task, x, self.preprocess):
            return x, y, sample_weight
        return read_batch(task, x, y, sample_weight)
