"""The progress bar."""

import time

import keras

_SECONDS_BEFORE_PROGRESS = 1.0


class Progress:
    """Keras's progress bar; with `verbose="auto"`, only once the work has proved long."""

    def __init__(self, verbose: str | int, batches: int | None) -> None:
        self._waiting = verbose == "auto"
        self._bar = keras.utils.Progbar(batches, verbose=1 if self._waiting else int(verbose))
        self._done, self._started = 0, 0.0

    def advance(self) -> None:
        self._done += 1
        if self._done == 1:  # The first batch compiles, and says nothing about the rest.
            self._started = time.monotonic()
        self._waiting = (
            self._waiting and time.monotonic() - self._started < _SECONDS_BEFORE_PROGRESS
        )
        if not self._waiting and self._bar.verbose:
            self._bar.update(self._done, finalize=False)

    def finish(self) -> None:
        if not self._waiting and self._bar.verbose:
            self._bar.target = self._done
            self._bar.update(self._done, finalize=True)
