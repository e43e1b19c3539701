"""The model that adds gradient penalties to stock `fit` and `evaluate`."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import keras
from keras import ops

from kgrad._backend import Tensor, native
from kgrad._backend.keras_internals import compiled_loss, serialize_shared
from kgrad._core.calling import call_model, trains_in_fit
from kgrad._core.lasting import KeepsWeights, load_seeds, save_seeds
from kgrad._core.passes import running
from kgrad._core.state import isolated, on_the_side
from kgrad._core.structures import present_leaves
from kgrad._core.types import Config, Structure
from kgrad._data.preprocessing import for_inputs, targets_for
from kgrad._function.loss import DataLoss
from kgrad._function.model_function import ModelFunction
from kgrad._function.selection import require_preprocess
from kgrad._settings.configs import deserialize_settings
from kgrad._structure.layer_tree import row_coupling_layers
from kgrad.regularizers._raw_data import ReadsRawData
from kgrad.regularizers._shared_pass import SharedPass
from kgrad.regularizers.gradient_regularizer import GradientRegularizer

_BYPASSED = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")


@keras.saving.register_keras_serializable(package="kgrad")
class Regularized(ReadsRawData, KeepsWeights):
    """`model`, with `regularizers` added to its loss in `fit` and `evaluate`.

    Compile and fit the wrapper. Each penalty is logged under its name, and `predict` and `export`
    do not compute it. `.model` is the model that was given, with the same weights.

    Args:
        model: The model to train.
        regularizers: A `GradientRegularizer`, or a list of them.
        preprocess: For a keras-hub task, whether the data is raw, as in `kgrad.gradient`.

    Raises:
        TypeError: If `model` has its own `train_step` or `compute_loss`, which would be bypassed.

    Examples:
        >>> net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
        >>> model = kgrad.Regularized(net, [kgrad.CrossLipschitz(1e-3)])
        >>> model.compile("adam", "mse")
        >>> sorted(model.fit(np.ones((8, 4)), np.ones((8, 3)), verbose=0).history)
        ['cross_lipschitz', 'loss']
    """

    def __init__(
        self,
        model: keras.Model,
        regularizers: GradientRegularizer | Sequence[GradientRegularizer],
        *,
        preprocess: bool | None = None,
        **kwargs: Any,
    ) -> None:
        listed = isinstance(regularizers, list | tuple)
        penalties: list[Any] = list(regularizers) if listed else [regularizers]
        _check(model, penalties)
        super().__init__(model, **kwargs)
        self.preprocess = _agreed(
            [require_preprocess(preprocess), *(each.preprocess for each in penalties)]
        )
        self.regularizers = penalties
        self.penalty_trackers = [keras.metrics.Mean(name=name) for name in _log_names(penalties)]
        self.built = model.built

    @native.untraced
    def call(self, inputs: Structure, training: bool | None = None) -> Structure:
        kept = running.kept_passes.get(id(self))
        training = bool(training) and trains_in_fit(self.model)
        model = for_inputs(self.model, inputs, self.preprocess)
        if kept is None or not self.regularizers:
            return call_model(model, inputs, training)
        if not self.model.built:
            with isolated():
                call_model(self.model, inputs, False)
        if training and row_coupling_layers(self.model):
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
        # Outside a step of Keras's own, `call` has left no pass to share.
        passes = running.kept_passes.get(id(self)) or self._passes(x, training=False)
        loss = DataLoss(compiled=compiled_loss(self), y=y)
        rows = ops.shape(present_leaves(x)[0])[0]
        for index, (penalty, tracker) in enumerate(zip(self.regularizers, self.penalty_trackers)):
            # Evaluation draws probes without using them up, so it cannot change training.
            with contextlib.nullcontext() if training else isolated():
                value = penalty._value(*passes[index], loss, sample_weight)
            tracker.update_state(ops.stop_gradient(value), sample_weight=rows)
            total = total + ops.cast(value, total.dtype) / native.replica_count()
        return total

    def compute_metrics(
        self, x: Structure, y: Structure, y_pred: Structure, sample_weight: Structure = None
    ) -> dict[str, Tensor]:
        y, sample_weight = self._targets(x, y, sample_weight)
        return super().compute_metrics(x, y, y_pred, sample_weight)

    @native.untraced
    def train_step(self, *args: Any) -> Structure:
        with self._kgrad_step():
            return super().train_step(*args)

    @native.untraced
    def test_step(self, *args: Any) -> Structure:
        with self._kgrad_step():
            return super().test_step(*args)

    def export(self, *args: Any, **kwargs: Any) -> None:
        """Export the inner model."""
        self.model.export(*args, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        save_seeds(self, store)

    def load_own_variables(self, store: Any) -> None:
        load_seeds(self, store)

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "model": serialize_shared(self.model),
            "regularizers": keras.saving.serialize_keras_object(list(self.regularizers)),
            **({} if self.preprocess is None else {"preprocess": self.preprocess}),
        }

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        with keras.saving.custom_object_scope(custom_objects or {}):
            return cls(**deserialize_settings(config, "model", "regularizers"))

    def _kgrad_wrapped(self) -> keras.Model:
        return self.model

    def _targets(
        self, x: Structure, y: Structure, sample_weight: Structure
    ) -> tuple[Structure, Structure]:
        return targets_for(for_inputs(self.model, x, self.preprocess), x, y, sample_weight)

    @contextlib.contextmanager
    def _kgrad_step(self) -> Iterator[None]:
        """Within this, `call` keeps its pass for `compute_loss` to differentiate."""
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
        made = {
            point: make() if keep_effects and point == points[0] else on_the_side(self.model, make)
            for point, make in reversed(makers.items())
        }
        return {index: (made[point], functions[index]) for index, point in enumerate(points)}


def _check(model: Any, penalties: list[Any]) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(
            "`model` must be a `keras.Model`; put a layer in a `keras.Sequential`. "
            f"Received: model={model!r}"
        )
    if isinstance(model, Regularized):
        raise TypeError(
            "`model` is already `Regularized`; wrap `model.model` with all the penalties."
        )
    for name in _BYPASSED:
        if getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name):
            raise TypeError(
                f"Model '{model.name}' has its own `{name}`, which `Regularized` would bypass. Add "
                "`penalty(self, x)` to the loss in your own code instead."
            )
    for penalty in penalties:
        if not isinstance(penalty, GradientRegularizer):
            raise TypeError(
                "`regularizers` must be instances of `kgrad.GradientRegularizer`; weight "
                f"regularizers belong in the layers. Received: {penalty!r}"
            )
        if penalty.name == "loss":
            raise ValueError(
                "A penalty cannot be named 'loss'; that is the total's name in the logs."
            )


def _log_names(penalties: list[GradientRegularizer]) -> list[str]:
    names: list[str] = []
    for penalty in penalties:
        candidates = [penalty.name, *(f"{penalty.name}_{n + 1}" for n in range(len(penalties)))]
        names.append(next(name for name in candidates if name not in names))
    return names


def _agreed(settings: list[bool | None]) -> bool | None:
    if len(given := set(settings) - {None}) > 1:
        raise ValueError(
            f"`Regularized` and its penalties must agree on `preprocess`. Received: {settings}"
        )
    return next(iter(given), None)
