"""The health of the weights' gradients during `fit`."""

import itertools
import math
import os
import warnings
from collections.abc import Iterator

import keras
import numpy as np

from kgrad._analysis.dry_runs import ensure_built
from kgrad._analysis.integers import as_tensors
from kgrad._backend.summaries import SummaryWriter
from kgrad._core.protocols import TakesSteps
from kgrad._core.structures import layout_of
from kgrad._core.types import Data, Logs, Structure
from kgrad._data.reading import as_in_step, read_batch
from kgrad._data.rows import count_rows, has_rows, join_rows, require_same_rows, slice_rows
from kgrad._data.streams import elements, is_stream, unpacked
from kgrad._display import plots
from kgrad._display.plots import Axes
from kgrad._function.selection import require_preprocess
from kgrad._settings.arguments import optional_count, require_count
from kgrad._structure.inputs import check_shapes
from kgrad._structure.layer_tree import unwrap, weight_paths
from kgrad._structure.tasks import preprocessor_of, setting_for
from kgrad._weights.batch_gradient import BatchGradient, StepGradient
from kgrad.callbacks._diagnosis import diagnose, layer_norms
from kgrad.callbacks._sampling import SamplingCallback

LOG_KEY = "gradient_norm"
_DEFAULT_BATCH_SIZE = 256


class GradientMonitor(SamplingCallback):
    """Measures the weights' gradients after each epoch, and warns of what is wrong.

    It logs the total norm as "gradient_norm", and leaves training as it would have been. For a
    `Trainer` with a step of your own, it measures what that step would first hand to each
    optimizer.

    Args:
        x, y: The data to measure on, as for `fit`. By default the first training rows.
        every: Measure after every this many epochs.
        log_dir: Where to write scalars and histograms for TensorBoard.
        batch_size: Rows per pass; by default that of `fit`, or 256 for arrays given as `x`.
        max_samples: The most rows to keep from `fit` or from a data set; `None` keeps all.
        preprocess: For a keras-hub task, whether `x` is raw, as in `kgrad.gradient`.

    Attributes:
        history: `{epoch: {weight path: {"norm": ..., "ratio": ..., "zeros": ...}}}`: the norm of
            the gradient, that norm over the weight's, and the share of entries that are zero.
        findings: `{epoch: [sentences]}` on gradients that vanish, are not finite or are missing.

    Examples:
        >>> model = keras.Sequential([keras.layers.Dense(1, None, False, "ones")])
        >>> model.compile(keras.optimizers.SGD(0.0), "mse")
        >>> monitor = kgrad.GradientMonitor()
        >>> logs = model.fit(np.ones((4, 1)), np.zeros(4), callbacks=[monitor], verbose=0)
        >>> logs.history["gradient_norm"]
        [2.0]
    """

    def __init__(
        self,
        x: Data = None,
        y: Data = None,
        *,
        every: int = 1,
        log_dir: str | os.PathLike[str] | None = None,
        batch_size: int | None = None,
        max_samples: int | None = 1024,
        preprocess: bool | None = None,
    ) -> None:
        super().__init__(require_count("every", every), max_samples)
        if y is not None and (x is None or is_stream(x)):
            raise ValueError(
                "`y` goes with arrays given as `x`; a data set brings its own targets. "
                f"Received: x={x!r:.100}"
            )
        self._x, self._y, self.log_dir = x, y, log_dir
        self.batch_size = optional_count("batch_size", batch_size)
        self.preprocess = require_preprocess(preprocess)
        self.history: dict[int, dict[str, dict[str, float]]] = {}
        self.findings: dict[int, list[str]] = {}

    def on_train_begin(self, logs: Logs = None) -> None:
        self.history, self.findings = {}, {}
        self._warned: set[str] = set()
        self._writer = None if self.log_dir is None else SummaryWriter(self.log_dir)
        if self._x is not None and self._batches:
            self._on_first_batch(self._samples()[0])  # A generator would not give its rows again.
            return
        self._start_watching(self._x is None or is_stream(self._x))
        if self._x is None:
            return
        if not is_stream(self._x):
            data = self._read(self._x, self._y, None)
            require_same_rows(data)
            self._fit_batch_size = _DEFAULT_BATCH_SIZE
            self._on_first_batch(data)
            self._batches = [data]
            return
        for data in elements(self._x, self.max_samples)[0]:
            self._keep(self._read(*unpacked(unwrap(self.model), self._x, data)))
            if not self._watching:
                break
        self._samples()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._watching = False
        total = self._measure(epoch) if self._is_due(epoch) else math.nan
        if logs is not None:
            logs[LOG_KEY] = total

    def on_train_end(self, logs: Logs = None) -> None:
        if self._writer is not None:
            self._writer.close()

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Draw the gradient norm by layer and epoch, and return the matplotlib axes."""
        if not self.history:
            raise RuntimeError(
                "`GradientMonitor` has nothing to plot until it has measured an epoch. Pass it as "
                "`model.fit(..., callbacks=[monitor])`."
            )
        by_epoch = {
            epoch: layer_norms({path: row["norm"] for path, row in rows.items()})
            for epoch, rows in self.history.items()
        }
        return plots.norms_by_epoch(by_epoch, ax)

    def _read(
        self, x: Data, y: Data, sample_weight: Data
    ) -> tuple[Structure, Structure, Structure]:
        """The data as arrays, in the form in which a training step gets it."""
        model, preprocess = unwrap(self.model), setting_for(self.model, self.preprocess)
        data = read_batch(model, x, y, sample_weight, preprocess=preprocess, lazy=True)
        return as_in_step(self.model, data, preprocess)

    def _on_first_batch(self, data: Structure) -> None:
        model, rows = self.model, count_rows(data)
        if not rows:
            raise ValueError("`x` is empty; pass at least one row.")
        if preprocessor_of(unwrap(model)) is None:
            check_shapes(unwrap(model), data[0])
        if self._watching:
            self._fit_batch_size = rows
        first = next(self._split([data]))
        for layer in (model, unwrap(model)):  # TensorFlow's `fit` would build them too late.
            ensure_built(
                layer,
                lambda: model(as_tensors(model, first[0], differentiated=False), training=False),
            )
        has_own_step = isinstance(model, TakesSteps) and model._measures_by_step
        if data[1] is None and self._x is not None and model.loss is not None and not has_own_step:
            raise ValueError("The model is compiled with a loss, so `x` needs its targets `y`.")
        # Measure once now, so that data which does not fit the model fails before training.
        self._gradients = StepGradient() if has_own_step else BatchGradient(model)
        self._gradients(model, [first])

    def _split(self, batches: list[Structure]) -> Iterator[Structure]:
        size = self.batch_size or self._fit_batch_size
        for _, alike in itertools.groupby(batches, lambda data: (layout_of(data), has_rows(data))):
            group = list(alike)
            if not has_rows(group[0]):
                yield from group
                continue
            data = join_rows(group)
            yield from (
                slice_rows(data, start, start + size) for start in range(0, count_rows(data), size)
            )

    def _measure(self, epoch: int) -> float:
        model = self.model
        by_id, paths = self._gradients(model, self._split(self._samples())), weight_paths(model)
        groups = [{paths[id(weight)]: weight for weight in each} for each in self._gradients.groups]
        weights = {path: weight for group in groups for path, weight in group.items()}
        gradients = {path: by_id[id(weight)] for path, weight in weights.items()}
        rows = {path: _statistics(gradients[path], weight) for path, weight in weights.items()}
        norms = {path: row["norm"] for path, row in rows.items()}
        total = float(np.linalg.norm(list(norms.values())))
        self.history[epoch] = rows

        found: dict[str, str] = {}
        for group in groups:  # The gradients of two networks say nothing about each other.
            unreached = [path for path, w in group.items() if id(w) in self._gradients.unreached]
            for kind, sentence in diagnose({path: norms[path] for path in group}, unreached):
                found[kind] = f"{found[kind]} {sentence}" if kind in found else sentence
        self.findings[epoch] = list(found.values())
        for kind in sorted(found.keys() - self._warned):
            self._warned.add(kind)
            warnings.warn(f"Epoch {epoch + 1}: {found[kind]}", RuntimeWarning, stacklevel=2)
        if self._writer is not None:
            scalars = {f"gradient_{k}/{p}": v for p, row in rows.items() for k, v in row.items()}
            histograms = {f"gradient/{path}": gradient for path, gradient in gradients.items()}
            self._writer.write(epoch, {LOG_KEY: total, **scalars}, histograms)
        return total


def _statistics(gradient: np.ndarray, weight: keras.Variable) -> dict[str, float]:
    norm, size = np.linalg.norm(gradient), np.linalg.norm(weight.numpy().astype("float64"))
    with np.errstate(all="ignore"):
        ratio = norm / size if norm else 0.0
    return {"norm": float(norm), "ratio": float(ratio), "zeros": float(np.mean(gradient == 0))}
