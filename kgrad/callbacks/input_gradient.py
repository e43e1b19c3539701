"""dy/dx of the trained model, from within `fit`."""

import dataclasses
import math
import warnings
import zlib
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.dry_runs import ensure_built
from kgrad._analysis.integers import as_tensors
from kgrad._core.structures import map_present
from kgrad._core.types import Data, Logs, Structure, TargetLike, Wrt
from kgrad._data.rows import join_rows, slice_rows
from kgrad._data.streams import is_stream
from kgrad._engine.preparing import prepare
from kgrad._engine.question import Batching, Question
from kgrad._engine.source import Source
from kgrad._function.selection import Selection
from kgrad._queries.derivatives import gradient_over_data
from kgrad._structure.layer_tree import require_layer, unwrap
from kgrad._structure.tasks import preprocessor_of, setting_for, tokenizer_of
from kgrad.callbacks._sampling import SamplingCallback

LOG_KEY = "input_gradient_norm"


class InputGradient(SamplingCallback):
    """Computes `kgrad.gradient` when training ends, and leaves training as it would have been.

    Args:
        x: The rows to differentiate at. By default those that `fit` draws in its first epoch,
            which are shuffled: `gradients[i]` then belongs to `inputs[i]`.
        target, output, wrt, logits, preprocess, batch_size, verbose: As in `kgrad.gradient`.
        every: Also compute after every this many epochs, for `history` and for the mean norm,
            logged as "input_gradient_norm".
        max_samples: The most training rows to keep when there is no `x`; `None` keeps all.

    Attributes:
        history: `{epoch: gradients}`, with epochs counted from 0 as in other callbacks.

    Examples:
        >>> model = keras.Sequential([kgrad.Linear(1)])
        >>> model.compile("sgd", "mse")
        >>> dydx = kgrad.InputGradient()
        >>> _ = model.fit(np.ones((8, 3)), np.ones(8), callbacks=[dydx], verbose=0)
        >>> dydx.gradients.shape
        (8, 3)
    """

    def __init__(
        self,
        x: Data = None,
        *,
        target: TargetLike = None,
        output: str | int | None = None,
        wrt: Wrt = None,
        logits: bool = False,
        preprocess: bool | None = None,
        batch_size: int | None = None,
        every: int | None = None,
        max_samples: int | None = 1024,
        verbose: str | int = 0,
    ) -> None:
        super().__init__(every, max_samples)
        # Indices per row need rows that the user can know.
        self._selection = Selection.of(
            target, output, wrt, logits, preprocess, per_row=x is not None
        )
        self._batching = dataclasses.replace(
            Batching.of(batch_size, verbose), compiles_at_once=True
        )
        self._x = x
        self._streamed: list[Structure] = []
        self.history: dict[int, Any] = {}
        self._gradients: Any = None
        self._final_weights: int | None = None
        self._earlier_weights: set[int] = set()

    @property
    def gradients(self) -> Structure:
        """dy/dx at `inputs`, for the weights with which `fit` returned."""
        self._require_finished()
        if self._final_weights is not None:
            # A callback that comes later in the list may have changed the weights since.
            now = _checksum(self.model)
            if now != self._final_weights and now in self._earlier_weights:
                self._gradients = self._compute()
            elif now != self._final_weights:
                warnings.warn(
                    "The model's weights have changed since `InputGradient` computed these "
                    "gradients at the end of `fit`. For the present weights, call "
                    "`kgrad.gradient(model, callback.inputs)`.",
                    stacklevel=2,
                )
            self._final_weights = None
        return self._gradients

    @property
    def inputs(self) -> Structure:
        """The rows that `gradients` belongs to."""
        self._require_finished()
        return map_present(_decoded, join_rows(self._pieces())) if self._pieces() else self._x

    def on_train_begin(self, logs: Logs = None) -> None:
        require_layer(self.model)
        self.history, self._gradients, self._earlier_weights = {}, None, set()
        self._start_watching(self._x is None)
        if self._x is None:
            if self._selection.preprocess and preprocessor_of(self.model) is not None:
                raise ValueError(
                    "A task's `fit` preprocesses its rows before a callback can see them, so "
                    "`preprocess=True` needs the raw ones as `x`."
                )
            return
        model, preprocess = unwrap(self.model), setting_for(self.model, self._selection.preprocess)
        if is_stream(self._x) and not self._streamed:
            # A generator can be read only once, and an endless stream should fail now.
            batches = Source(model, self._x, preprocess=preprocess).read_whole()
            self._streamed = [x for x, _ in batches]
        self._on_first_batch(
            self._streamed[0]
            if self._streamed
            else Source(model, self._x, preprocess=preprocess).first
        )

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._watching = False
        self._earlier_weights.add(_checksum(self.model))
        if self._is_due(epoch):
            self.history[epoch] = self._compute()
        if logs is not None and self.every is not None:
            # NaN in between keeps `History` and `CSVLogger` in step with the epochs.
            logs[LOG_KEY] = _mean_norm(self.history[epoch]) if self._is_due(epoch) else math.nan

    def on_train_end(self, logs: Logs = None) -> None:
        self._gradients = self._compute()
        self._final_weights = _checksum(self.model)

    def _wanted(self, data: tuple[Any, Any, Any]) -> Structure:
        return data[0]

    def _on_first_batch(self, data: Structure) -> None:
        model = unwrap(self.model)
        rows = slice_rows(data, 0, 32)
        # TensorFlow's `fit` builds in the first step, which is too late.
        ensure_built(
            model, lambda: model(as_tensors(model, rows, differentiated=False), training=False)
        )
        x = iter([(data,)]) if self._streamed else data
        # Keywords that do not fit the model fail here, before any training.
        prepare(Question(self.model, self._for_arrays(), self._batching), x)

    def _on_cut(self, reason: str) -> None:
        warnings.warn(
            f"`InputGradient` uses only the first training rows, because {reason}. Pass `x` to "
            "choose the rows, or `max_samples=None` for all.",
            stacklevel=2,
        )

    def _pieces(self) -> list[Structure]:
        return self._samples() if self._x is None else self._streamed

    def _for_arrays(self) -> Selection:
        """The selection for rows that have been read, and so are tokenised or preprocessed."""
        seen_in_task = self._x is None and preprocessor_of(self.model) is not None
        if seen_in_task or tokenizer_of(unwrap(self.model)) is not None:
            return dataclasses.replace(self._selection, preprocess=False)
        return self._selection

    def _compute(self) -> Structure:
        pieces = self._pieces()
        x = ((piece,) for piece in pieces) if pieces else self._x
        selection = self._for_arrays() if pieces else self._selection
        return gradient_over_data(prepare(Question(self.model, selection, self._batching), x))

    def _require_finished(self) -> None:
        if self._gradients is None:
            raise RuntimeError(
                "`InputGradient` has no results until `fit` has finished. Pass it as "
                "`model.fit(..., callbacks=[callback])`; with `every=`, `history` fills on the way."
            )


def _decoded(array: np.ndarray) -> Structure:
    """TensorFlow hands strings over as bytes. `predict` takes a vector of `str`, or a tensor."""
    if not (array.dtype.hasobject and array.size and isinstance(array.flat[0], bytes)):
        return array
    if array.ndim > 1:
        return ops.convert_to_tensor(array.tolist(), "string")
    return np.array([each.decode(errors="replace") for each in array], object)


def _checksum(model: keras.Model) -> int:
    checksum = 0
    for weight in model.weights:
        checksum = zlib.crc32(np.asarray(weight.numpy()).tobytes(), checksum)
    return checksum


def _mean_norm(gradients: Structure) -> float:
    leaves = [leaf.reshape(len(leaf), -1) for leaf in tree.flatten(gradients) if leaf is not None]
    return float(np.sqrt(sum(np.square(leaf, dtype="float64").sum(1) for leaf in leaves)).mean())
