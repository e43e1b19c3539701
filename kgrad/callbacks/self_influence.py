"""How hard training has to work for each example (TracIn; Pruthi and others, 2020)."""

import functools
from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from kgrad._core.types import Data, Logs
from kgrad._data.streams import is_stream
from kgrad._function.selection import require_preprocess
from kgrad._settings.arguments import optional_count, require_count
from kgrad._weights.choosing import WeightsLike
from kgrad._weights.queries import weight_gradient_norms


class SelfInfluence(keras.callbacks.Callback):
    """Sums, over epochs, the learning rate times each example's squared weight gradient.

    Wrong labels score high. Training is left as it would have been.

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
        self._norms = functools.partial(
            weight_gradient_norms,
            x=x,
            y=y,
            weights=weights,
            sample_weight=sample_weight,
            preprocess=require_preprocess(preprocess),
            batch_size=optional_count("batch_size", batch_size),
            verbose=0,
        )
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
        self._scores = None
        # Measure once now, so that data which does not fit the model fails before training.
        if self.model.built:
            self._norms(self.model)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        # At the end of the epoch, another callback may have set the rate for the next.
        if not batch:
            self._rate = self._present_rate()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if (epoch + 1) % self.every == 0:
            optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
            scheduled = not isinstance(optimizer.get_config()["learning_rate"], float)
            added = (self._present_rate() if scheduled else self._rate) * self._norms(
                self.model
            ) ** 2
            self._scores = added if self._scores is None else self._scores + added

    def _present_rate(self) -> float:
        return float(ops.convert_to_numpy(self.model.optimizer.learning_rate))
