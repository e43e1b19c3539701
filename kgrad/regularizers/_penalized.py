"""A model around another, whose loss has the penalties of `self.regularizers` in it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from kgrad._analysis.dry_runs import ensure_built
from kgrad._analysis.training import mixer_in_training
from kgrad._backend import Tensor, native
from kgrad._backend.keras_internals import compiled_loss
from kgrad._core.calling import call_model, trains_in_fit
from kgrad._core.passes import running
from kgrad._core.protocols import Adds, SharesPass, TakesSteps
from kgrad._core.replicas import unless_empty
from kgrad._core.state import isolated, present_state
from kgrad._core.structures import present_leaves
from kgrad._core.types import Structure
from kgrad._data.preprocessing import for_inputs, targets_for
from kgrad._function.loss import DataLoss
from kgrad._function.model_function import ModelFunction
from kgrad._structure.layer_tree import unwrap
from kgrad.regularizers._raw_data import ReadsRawData
from kgrad.regularizers._shared_pass import SharedPass

_BYPASSED = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")


class Penalized(ReadsRawData, SharesPass):
    """A subclass provides `regularizers`, their `penalty_trackers` and `preprocess`."""

    _adds = Adds.TRAINING

    @native.untraced
    def call(self, inputs: Structure, training: bool | None = None) -> Structure:
        kept = running.kept_passes.get(id(self))
        training = bool(training) and trains_in_fit(self._net)
        model = for_inputs(self._net, inputs, self.preprocess)
        if kept is None or not self.regularizers:
            return call_model(model, inputs, training)
        ensure_built(self._net, lambda: call_model(self._net, inputs, False))
        if training and mixer_in_training(self.regularizers[0]._prepare(self, inputs)[0].analysis):
            kept.update(self._passes(inputs, training=False))
            return call_model(model, inputs, training)
        kept.update(self._passes(inputs, training, keep_effects=True))
        return kept[0][0].run.outputs

    @native.untraced
    def compute_loss(
        self,
        x: Structure = None,
        y: Structure = None,
        y_pred: Structure = None,
        sample_weight: Structure = None,
        training: bool = True,
    ) -> Tensor:
        y, sample_weight = self._targets(x, y, sample_weight)
        total = super().compute_loss(x, y, y_pred, sample_weight, training=training)
        if training and not isinstance(self, TakesSteps):
            # Under a linear loss, Keras's step on TensorFlow may update a weight before reading it.
            total = native.finish_first(total)
        return sum(
            (
                ops.cast(term, total.dtype)
                for term in self._penalties(x, y, y_pred, sample_weight, training)
            ),
            total,
        )

    def compute_metrics(
        self, x: Structure, y: Structure, y_pred: Structure, sample_weight: Structure = None
    ) -> dict[str, Tensor]:
        y, sample_weight = self._targets(x, y, sample_weight)
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def export(self, *args: Any, **kwargs: Any) -> None:
        """Export the inner model."""
        self._net.export(*args, **kwargs)

    @property
    def _net(self) -> keras.Model:
        return unwrap(self.model)

    def _penalties(
        self,
        x: Structure,
        y: Structure,
        y_pred: Structure,
        sample_weight: Structure,
        training: bool,
    ) -> list[Tensor]:
        """The value of each penalty, which is also logged."""
        if not self.regularizers:
            return []
        # Outside a step, `call` has left no pass to share.
        passes = self._kept_passes(y_pred) or self._passes(x, training=False)
        loss, values = DataLoss(compiled=compiled_loss(self), y=y), []
        rows = ops.shape(present_leaves(x)[0])[0]
        for index, (penalty, tracker) in enumerate(zip(self.regularizers, self.penalty_trackers)):
            # Evaluation draws probes without using them up, so it cannot change training.
            with contextlib.nullcontext() if training else isolated():
                value = penalty._value(*passes[index], loss, sample_weight)
            tracker.update_state(unless_empty(ops.stop_gradient(value), rows), sample_weight=rows)
            values.append(value / native.replica_count())
        return values

    def _kept_passes(self, y_pred: Structure) -> dict[int, Any] | None:
        return running.kept_passes.get(id(self))

    def _targets(
        self, x: Structure, y: Structure, sample_weight: Structure
    ) -> tuple[Structure, Structure]:
        return targets_for(for_inputs(self._net, x, self.preprocess), x, y, sample_weight)

    @contextlib.contextmanager
    def _sharing_pass(self) -> Iterator[None]:
        running.kept_passes[id(self)] = {}
        try:
            yield
        finally:
            del running.kept_passes[id(self)]

    def _passes(
        self, x: Structure, training: bool, keep_effects: bool = False
    ) -> dict[int, tuple[SharedPass, ModelFunction]]:
        """A pass for each penalty, by index. Only the first can `keep_effects`."""
        makers: dict[Any, Any] = {}
        points, functions = [], []
        for penalty in self.regularizers:
            function, tensors = penalty._prepare(self, x)
            functions.append(function)
            points.append(None if function.starts_at_inputs(tensors) else function.wrt)
            makers.setdefault(
                points[-1], functools.partial(SharedPass, function, tensors, training)
            )
        # The real pass goes last, so that all start from the same seeds and moving statistics.
        made = {}
        for point, make in reversed(makers.items()):
            is_real = keep_effects and point == points[0]
            with contextlib.nullcontext() if is_real else isolated(present_state(self._net)):
                made[point] = make()
        return {index: (made[point], functions[index]) for index, point in enumerate(points)}


def require_stock_steps(model: Any, wrapper: str, remedy: str) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(
            "`model` must be a `keras.Model`; put a layer in a `keras.Sequential`. "
            f"Received: model={model!r}"
        )
    for name in _BYPASSED:
        if getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name):
            raise TypeError(
                f"Model '{model.name}' has its own `{name}`, which `{wrapper}` would bypass. "
                + remedy
            )
