"""What `minimize` shows and tells its callbacks. An iteration is an epoch of one batch."""

import warnings
from collections.abc import Callable, Sequence

import keras

from kgrad._core.protocols import WatchesBatches
from kgrad._engine.query import Batch
from kgrad._solvers.changes import Change, Watch

_OF_THE_RATE = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)


def require_suitable(callbacks: Sequence[keras.callbacks.Callback] | None) -> None:
    for callback in keras.tree.flatten(callbacks or []):
        name = type(callback).__name__
        if isinstance(callback, keras.callbacks.SwapEMAWeights):
            raise ValueError(
                f"`minimize` uses no optimizer, so `{name}` has no averages to swap in. Take it "
                "out of `callbacks`."
            )
        if isinstance(callback, _OF_THE_RATE):
            warnings.warn(
                f"`minimize` has no learning rate, so `{name}` affects only a later `fit`.",
                stacklevel=3,
            )


class Reporter:
    """Each method that calls the callbacks returns what they changed."""

    def __init__(
        self,
        model: keras.Model,
        callbacks: Sequence[keras.callbacks.Callback] | None,
        max_iterations: int,
        verbose: int,
    ) -> None:
        self._model, self._verbose = model, verbose
        self._watch = Watch(model) if callbacks else None
        self._logs: dict[str, float] = {}
        self._bar = keras.utils.Progbar(max_iterations, verbose=verbose, unit_name="iteration")
        self._callbacks = keras.callbacks.CallbackList(
            callbacks,
            add_history=True,
            model=model,
            verbose=verbose,
            epochs=max_iterations,
            steps=1,
        )

    def begin(self) -> Change:
        self._model.stop_training = False
        return self._watched(self._callbacks.on_train_begin)

    def begin_iteration(self, number: int, chunks: Sequence[Batch]) -> Change:
        def call() -> None:
            self._callbacks.on_epoch_begin(number)
            for callback in self._callbacks.callbacks:
                if isinstance(callback, WatchesBatches):
                    callback._see_epoch([(chunk.x, *chunk.argument) for chunk in chunks])
            self._callbacks.on_train_batch_begin(0)

        return self._watched(call)

    def end_iteration(
        self, number: int, logs: dict[str, float], validate: Callable[[], dict[str, float]] | None
    ) -> Change:
        callbacks = self._callbacks

        def begin_test() -> None:
            callbacks.on_test_begin()
            callbacks.on_test_batch_begin(0)

        def end_epoch() -> None:
            if validate is not None:
                callbacks.on_test_batch_end(0, found)
                callbacks.on_test_end(found)
            callbacks.on_epoch_end(number, self._logs)

        self._logs = dict(logs)
        change = self._watched(lambda: callbacks.on_train_batch_end(0, logs))
        if validate is not None:
            change |= self._watched(begin_test)
            found = validate()
            self._logs |= {f"val_{name}": value for name, value in found.items()}
        change |= self._watched(end_epoch)
        self._show(number + 1, finalize=False)
        return change

    def end(self, done: int, reason: str) -> keras.callbacks.History:
        self._bar.target = done
        self._show(done, finalize=True)
        if self._verbose:
            print(f"Stopped after {done} iterations: {reason}.")
        history = self._model.history
        history.stop_reason = reason
        self._callbacks.on_train_end(self._logs)
        return history

    def _watched(self, call: Callable[[], None]) -> Change:
        if self._watch is not None:
            return self._watch.around(call)
        call()
        return Change.NONE

    def _show(self, done: int, finalize: bool) -> None:
        if self._verbose:
            # Otherwise the progress bar would show the means of these values.
            self._bar.stateful_metrics.update(self._logs)
            self._bar.update(done, list(self._logs.items()), finalize)
