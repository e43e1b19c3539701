"""TensorBoard logs, written with TensorFlow on every back end, as Keras does."""

import importlib.util
import os

import numpy as np


class SummaryWriter:
    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise ImportError(
                "`log_dir` needs TensorBoard. Install it with `pip install tensorboard`, or leave "
                "`log_dir` out."
            )
        import tensorflow as tf

        self._summary = tf.summary
        self._writer = tf.summary.create_file_writer(os.fspath(log_dir))

    def write(
        self, step: int, scalars: dict[str, float], histograms: dict[str, np.ndarray]
    ) -> None:
        with self._writer.as_default():
            for name, value in scalars.items():
                self._summary.scalar(name, value, step=step)
            for name, values in histograms.items():
                self._summary.histogram(name, values[np.isfinite(values)], step=step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
