"""How hard training has to work for each example (TracIn; Pruthi and others, 2020)."""

import dataclasses
from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from kgrad._backend.keras_internals import schedule_of, steps_taken
from kgrad._core.types import Data, Logs
from kgrad._data.streams import is_stream
from kgrad._engine.preparing import prepare
from kgrad._engine.question import Batching, Question
from kgrad._function.loss import DataLoss
from kgrad._function.selection import Selection
from kgrad._settings.arguments import require_count
from kgrad._structure.layer_tree import require_known_step
from kgrad._weights.choosing import WeightsLike
from kgrad._weights.per_example import ExampleGradients
from kgrad._weights.queries import norms_of


class SelfInfluence(keras.callbacks.Callback):
    """Sums, over epochs, the learning rate times each example's squared weight gradient.

    The rate is the mean since the last measurement. Wrong labels score high. Training is left as
    it would have been.

    Args:
        x, y: The examples to score, as for `kgrad.weight_gradient_norms`.
        every: Measure after every this many epochs.
        weights, sample_weight, preprocess, batch_size: As in `kgrad.weight_gradients`.

    Examples:
        >>> model = keras.Sequential([keras.layers.Dense(1, None, False, "zeros")])
        >>> model.compile(keras.optimizers.SGD(0.25), "mse")
        >>> x, y = np.ones((2, 1)), np.array([0.0, 4.0])
        >>> influence = kgrad.SelfInfluence(x, y)
        >>> _ = model.fit(x, y, callbacks=[influence], verbose=0)
        >>> influence.scores.tolist()
        [1.0, 9.0]
    """

    def __init__(
        self,
        x: Data,
        y: Data,
        *,
        every: int = 1,
        weights: WeightsLike = None,
        sample_weight: Data = None,
        preprocess: bool | None = None,
        batch_size: int | None = None,
    ) -> None:
        super().__init__()
        if isinstance(x, Iterator) or (y is None and not is_stream(x)):
            raise ValueError(
                "`SelfInfluence` reads its examples after each epoch, so it needs arrays `x` and "
                f"`y`, or a data set of both that keeps its order. Received: x={x!r:.100}, "
                f"y={y!r:.100}"
            )
        self.every = require_count("every", every)
        self._data, self._weights = (x, y, sample_weight), weights
        self._selection = Selection.of(None, None, None, False, preprocess)
        self._batching = Batching.of(batch_size, 0)
        self._scores: np.ndarray | None = None

    @property
    def scores(self) -> np.ndarray:
        """Each row's self-influence, `(rows,)`, summed over the epochs of the last `fit`."""
        if self._scores is None:
            raise RuntimeError(
                "`SelfInfluence` has no scores until it has measured an epoch. Pass it as "
                "`model.fit(..., callbacks=[callback])`."
            )
        return self._scores

    def on_train_begin(self, logs: Logs = None) -> None:
        require_known_step(self.model, "`SelfInfluence`")
        self._scores, self._schedule = None, schedule_of(self.model.optimizer)
        self._rates: list[float] = []
        self._first_step: int | None = None
        # Measure once now, so that data which does not fit the model fails before training.
        if self.model.built:
            self._norms()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._schedule is None:  # Another callback may set the rate at any batch.
            self._rates.append(float(ops.convert_to_numpy(self.model.optimizer.learning_rate)))
        elif self._first_step is None:
            self._first_step = steps_taken(self.model.optimizer)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if (epoch + 1) % self.every == 0:
            added = self._mean_rate() * self._norms() ** 2
            self._scores = added if self._scores is None else self._scores + added
            self._rates, self._first_step = [], None

    def _mean_rate(self) -> float:
        """The mean over the steps since the last measurement."""
        if self._schedule is None or self._first_step is None:
            return float(np.mean(self._rates))
        # Under `minimize` the optimizer takes no step.
        end = max(steps_taken(self.model.optimizer), self._first_step + 1)
        steps = (ops.convert_to_tensor(step) for step in range(self._first_step, end))
        return float(np.mean([ops.convert_to_numpy(self._schedule(step)) for step in steps]))

    def _norms(self) -> np.ndarray:
        loss = dataclasses.replace(DataLoss.of(self.model), is_unclipped=True)
        question = Question(self.model, self._selection, self._batching, loss, of_weights=True)
        return norms_of(ExampleGradients(prepare(question, *self._data), self._weights))
