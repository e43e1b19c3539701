"""A callback's view of the batches that `fit` draws. Keras has no public route to them."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kgrad._backend import native
from kgrad._core.types import Logs, Structure
from kgrad._engine.data import count_rows
from kgrad._settings.arguments import optional_count


class SamplingCallback(keras.callbacks.Callback):
    """Keeps the first `max_samples` rows of the first epoch, and measures every `every` epochs."""

    def __init__(self, every: int | None, max_samples: int | None) -> None:
        super().__init__()
        self.every = optional_count("every", every)
        self.max_samples = optional_count("max_samples", max_samples)
        self._watching = False
        self._batches: list[Any] = []

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if not self._watching:
            return
        model = self.model
        original = model.train_function

        def watch_once(*arguments: Any) -> Structure:
            # Undone before anything can fail, so no error leaves the model wrapped.
            model.__dict__["train_function"] = original
            batches, arguments = native.watch_batches(model, arguments)
            for data in batches:
                self._keep(data)
            return original(*arguments)

        model.__dict__["train_function"] = watch_once

    def _start_watching(self, watching: bool) -> None:
        self._watching, self._batches = watching, []

    def _is_due(self, epoch: int) -> bool:
        return self.every is not None and (epoch + 1) % self.every == 0

    def _samples(self) -> Structure:
        """Stop watching, and return the rows that were kept, in the structure of a batch."""
        self._watching = False
        if not self._batches:
            raise RuntimeError(f"`fit` drew no batch, so {type(self).__name__} has no rows to use.")
        if len(self._batches) > 1:
            self._batches = [tree.map_structure(_concatenate, *self._batches)]
        return self._batches[0]

    def _on_first_batch(self, data: Structure) -> None:
        """Called before the first weight update, with `(x, y, sample_weight)`."""

    def _on_cut(self, reason: str) -> None:
        """Called once, if rows are left out."""

    def _wanted(self, data: tuple[Any, Any, Any]) -> Structure:
        return data

    def _keep(self, data: Structure) -> None:
        if not self._watching:
            return
        data = self._wanted(keras.utils.unpack_x_y_sample_weight(data))
        room = (self.max_samples or math.inf) - sum(map(count_rows, self._batches))
        rows = next(leaf.shape[0] for leaf in tree.flatten(data) if leaf is not None)
        arrays = tree.map_structure(
            lambda leaf: None if leaf is None else ops.convert_to_numpy(leaf)[: min(rows, room)],
            data,
        )
        if not self._batches:
            self._on_first_batch(arrays)
        elif _row_shapes(arrays) != _row_shapes(self._batches[0]):
            self._watching = False
            self._on_cut("later batches have another shape")
            return
        self._batches.append(arrays)
        if rows > room:
            self._watching = False
            self._on_cut(f"`max_samples` is {self.max_samples}")


def _row_shapes(arrays: Structure) -> list[Any]:
    return [None if leaf is None else leaf.shape[1:] for leaf in tree.flatten(arrays)]


def _concatenate(*parts: Any) -> Structure:
    return None if parts[0] is None else np.concatenate(parts)
