"""A callback's view of the batches that `fit` draws. Keras has no public route to them."""

import copy
import sys
from typing import Any

import keras

from kgrad._backend import native
from kgrad._core.protocols import WatchesBatches
from kgrad._core.types import Logs, Structure
from kgrad._data.arrays import as_arrays
from kgrad._data.rows import count_rows, has_rows, slice_rows
from kgrad._settings.arguments import optional_count


class SamplingCallback(keras.callbacks.Callback, WatchesBatches):
    """Keeps the first `max_samples` rows of the first epoch, and measures every `every` epochs."""

    def __init__(self, every: int | None, max_samples: int | None) -> None:
        super().__init__()
        self.every = optional_count("every", every)
        self.max_samples = optional_count("max_samples", max_samples)
        self._watching = False
        self._batches: list[Any] = []
        self._run, self._kept_rows = object(), 0

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        # Outside `fit`, the model may have no function to wrap.
        if not self._watching or getattr(self.model, "train_function", None) is None:
            return
        model, run = self.model, self._run
        original = model.train_function

        def watch_once(*arguments: Any) -> Structure:
            # Unwrap the model before anything can fail, so that no error leaves it wrapped.
            model.__dict__["train_function"] = original
            # An interrupted `fit` may have left the wrapper behind.
            if run is self._run:
                batches, arguments = native.watch_batches(model, arguments)
                for data in batches:
                    self._keep(data)
            return original(*arguments)

        model.__dict__["train_function"] = watch_once

    def _see_epoch(self, batches: list[Structure]) -> None:
        for data in batches:
            self._keep(data)
        self._watching = False

    def _start_watching(self, watching: bool) -> None:
        self._watching, self._batches = watching, []
        self._run, self._kept_rows = object(), 0

    def _is_due(self, epoch: int) -> bool:
        return self.every is not None and (epoch + 1) % self.every == 0

    def _samples(self) -> list[Structure]:
        """Stop watching, and return the batches that were kept."""
        self._watching = False
        if not self._batches:
            raise RuntimeError(
                f"`fit` drew no batch, so {type(self).__name__} has no rows to use. Pass it `x`."
            )
        return self._batches

    def _on_first_batch(self, data: Structure) -> None:
        """Called before the first weight update, with `(x, y, sample_weight)`."""

    def _on_cut(self, reason: str) -> None:
        """Called once, if rows are left out."""

    def _wanted(self, data: tuple[Any, Any, Any]) -> Structure:
        return data

    def _keep(self, data: Structure) -> None:
        if not self._watching:
            return
        arrays = as_arrays(None, self._wanted(keras.utils.unpack_x_y_sample_weight(data)))
        room = (self.max_samples or sys.maxsize) - self._kept_rows
        rows = count_rows(arrays)
        # Where the inputs differ in their number of rows, no row can be taken from the others.
        arrays = copy.deepcopy(
            slice_rows(arrays, 0, min(rows, room)) if has_rows(arrays) else arrays
        )
        if not self._batches:
            self._on_first_batch(arrays)
        self._batches.append(arrays)
        self._kept_rows += rows
        if rows > room:
            self._watching = False
            if not room:
                self._batches.pop()
            self._on_cut(f"`max_samples` is {self.max_samples}")
