"""What `minimize` shows and tells its callbacks. An iteration is an epoch of one batch."""

import contextlib
from collections.abc import Sequence

import keras

from kgrad._engine.query import Batch
from kgrad._solvers.objective import Objective, Stop


def evaluated(model: keras.Model, chunks: Sequence[Batch]) -> dict[str, float]:
    """The logs of `evaluate`. Seeds and states stay, so that the loss stays the same function."""
    state = [(variable, variable.numpy()) for variable in model.non_trainable_variables]
    model.reset_metrics()
    try:
        for chunk in chunks:
            logs = model.test_on_batch(chunk.x, *chunk.argument, return_dict=True)
    finally:
        for variable, value in state:
            variable.assign(value)
    return logs


class Reporter:
    def __init__(
        self,
        objective: Objective,
        validation: Sequence[Batch],
        callbacks: Sequence[keras.callbacks.Callback] | None,
        max_iterations: int,
        verbose: int,
    ) -> None:
        self._objective, self._validation, self._limit = objective, validation, max_iterations
        self._model, self._done, self._verbose = objective.model, 0, verbose
        self._logs: dict[str, float] = {}
        self._has_metrics = len(self._model.metrics_names) > 1
        self._bar = keras.utils.Progbar(max_iterations, verbose=verbose, unit_name="iteration")
        self._callbacks = keras.callbacks.CallbackList(
            callbacks,
            add_history=True,
            model=self._model,
            verbose=verbose,
            epochs=max_iterations,
            steps=1,
        )

    def begin(self) -> None:
        self._model.stop_training = False
        self._callbacks.on_train_begin()

    def after_iteration(self) -> None:
        """Report the iteration that has ended, and raise `Stop` if it was the last."""
        model, callbacks, objective = self._model, self._callbacks, self._objective
        callbacks.on_epoch_begin(self._done)
        callbacks.on_train_batch_begin(0)
        objective.assign_best()
        logs = evaluated(model, objective.chunks) if self._has_metrics else {}
        self._logs = logs = {**logs, "loss": objective.lowest}
        callbacks.on_train_batch_end(0, logs)
        if self._validation:
            callbacks.on_test_begin()
            found = evaluated(model, self._validation)
            callbacks.on_test_end(found)
            logs |= {f"val_{name}": value for name, value in found.items()}
        callbacks.on_epoch_end(self._done, logs)
        self._done += 1
        self._show(finalize=False)
        if model.stop_training:
            raise Stop("a callback asked for it")
        if self._done == self._limit:
            raise Stop("`max_iterations` was reached")

    def end(self, reason: str) -> keras.callbacks.History:
        # The run began at the minimum. Report one iteration, so that the history has a loss.
        if not self._done:
            with contextlib.suppress(Stop):
                self.after_iteration()
        self._bar.target = self._done
        self._show(finalize=True)
        if self._verbose:
            print(f"Stopped after {self._done} iterations: {reason}.")
        history = self._model.history
        history.stop_reason = reason
        self._callbacks.on_train_end(self._logs)
        return history

    def _show(self, finalize: bool) -> None:
        if self._verbose:
            # Otherwise the progress bar would show the means of these values.
            self._bar.stateful_metrics.update(self._logs)
            self._bar.update(self._done, list(self._logs.items()), finalize)
