"""The model that adds gradient penalties to stock `fit` and `evaluate`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras

from kgrad._analysis.dry_runs import trace_ahead
from kgrad._analysis.snapshot import Snapshot
from kgrad._analysis.steps import TRAIN, FollowsChanges, Prepared
from kgrad._backend import native, steps
from kgrad._backend.keras_internals import serialize_shared
from kgrad._core.seeds import load_seeds, save_seeds
from kgrad._core.types import Config, Structure
from kgrad._function.loss import total_loss
from kgrad._function.selection import require_preprocess
from kgrad._settings.configs import deserialize_settings
from kgrad.regularizers._penalized import Penalized, require_stock_steps
from kgrad.regularizers.gradient_regularizer import GradientRegularizer


@keras.saving.register_keras_serializable(package="kgrad")
class Regularized(Penalized, FollowsChanges):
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
    def train_step(self, *args: Any) -> Structure:
        with self._sharing_pass(), steps.updating(self):
            return super().train_step(*args)

    @native.untraced
    def test_step(self, *args: Any) -> Structure:
        with self._sharing_pass():
            return super().test_step(*args)

    def _prepare(self, name: str, batch: Callable[[], Any]) -> Prepared:
        def run(data: Structure) -> None:
            total_loss(self, *keras.utils.unpack_x_y_sample_weight(data), training=name == TRAIN)

        roots = functools.partial(self._roots, name)
        if Snapshot(roots()).has_user_code:  # Stock layers keep no counters.
            with steps.creating(self):
                trace_ahead(roots, run, batch(), f"A step of '{self.name}'")
        return Prepared()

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


def _check(model: Any, penalties: list[Any]) -> None:
    if isinstance(model, Regularized):
        raise TypeError(
            "`model` is already `Regularized`; wrap `model.model` with all the penalties."
        )
    require_stock_steps(
        model, "Regularized", "Add `penalty(self, x)` to the loss in your own code instead."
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
