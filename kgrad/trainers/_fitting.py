"""Keras's `fit` and `evaluate`, around steps that take a batch and return logs."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import keras
from keras import ops

from kgrad._backend import Tensor, native, steps
from kgrad._backend.keras_training import PreparedModel, clear_losses
from kgrad._backend.stepping import naming_mistakes
from kgrad._core.lasting import KeepsWeights
from kgrad._core.replicas import unless_empty
from kgrad._core.state import isolated
from kgrad._core.structures import map_present
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import has_own_build, lacks_weights
from kgrad.trainers._rehearsal import Plan, possible_metrics, rehearse
from kgrad.trainers._step import (
    Step,
    as_batch,
    current,
    mean_over_replicas,
    rows_of,
    scalar_logs,
    stepping,
)

TRAINING, EVALUATION = "training_step", "evaluation_step"


@dataclasses.dataclass
class Training:
    """A trainer's own state. Keras would track and save what is in a plain list or dict."""

    #: The positional and keyword arguments of the constructor.
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    is_built: bool = False
    #: The name of the step whose logs the metrics now hold.
    phase: str = TRAINING
    plans: dict[str, Plan] = dataclasses.field(default_factory=dict)


def _in_phase(phase: str, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(keras.Model, name))
    def run(self: "Fitted", *args: Any, **kwargs: Any) -> Any:
        with self._phase(phase):
            return getattr(super(Fitted, self), name)(*args, **kwargs)

    return run


class Fitted(PreparedModel, KeepsWeights):
    _trainer_state: Training

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls, *args, **kwargs)
        vars(model)["_trainer_state"] = Training((args, kwargs))
        return model

    @property
    def built(self) -> bool:
        # A trainer may never be called, so it counts as built once its networks are.
        if self._trainer_state.is_built:
            return True
        is_ready = not has_own_build(self) and not any(map(lacks_weights, self.layers))
        return is_ready and bool(self.weights)

    @built.setter
    def built(self, value: bool) -> None:
        self._trainer_state.is_built = value

    @property
    def metrics(self) -> list[keras.Metric]:
        plan = self._trainer_state.plans.get(self._trainer_state.phase)
        if plan is None:
            return possible_metrics(self)
        # In a step, `compute_metrics` must not return the means of the step's earlier logs.
        return list(plan.metrics if current.step.is_managed else plan.logged)

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        given = inspect.signature(keras.Model.fit).bind(self, *args, **kwargs).arguments
        # What would fail after the first epoch fails now.
        if given.get("validation_data") is not None or given.get("validation_split"):
            self._require_evaluation()
        with self._phase(TRAINING):
            return super().fit(*args, **kwargs)

    evaluate = _in_phase(EVALUATION, "evaluate")
    train_on_batch = _in_phase(TRAINING, "train_on_batch")
    test_on_batch = _in_phase(EVALUATION, "test_on_batch")

    @native.untraced
    def train_step(self, *args: Any) -> Any:
        return self._run(TRAINING, args)

    @native.untraced
    def test_step(self, *args: Any) -> Any:
        return self._run(EVALUATION, args)

    def _require_evaluation(self) -> None:
        """Raise if the evaluation step cannot work."""

    def _has_call(self) -> bool:
        return type(self).call is not keras.Model.call

    def _build_optimizer(self) -> None:
        if not self.optimizer.built:
            with steps.creating(self):
                self.optimizer.build(self.trainable_variables)

    @contextlib.contextmanager
    def _phase(self, phase: str) -> Iterator[None]:
        state = self._trainer_state
        before, state.phase = state.phase, phase
        try:
            yield
        finally:
            steps.settle(self)
            state.phase = before

    def _outside(self) -> Sequence[keras.Variable]:
        plan = self._trainer_state.plans.get(self._trainer_state.phase)
        return plan.outside if plan else ()

    def _prepare_steps(self, epochs: Any, batch: Any) -> None:
        phase, plans = self._trainer_state.phase, self._trainer_state.plans
        if phase in plans:
            return
        if epochs is not None:
            # torch draws a seed for each pass over data, which stock validation does not take.
            with isolated() if phase == EVALUATION else contextlib.nullcontext():
                batch = steps.first_batch(self, epochs)
        if batch is None:
            raise ValueError("The data has no batch. Pass at least one row.")
        with steps.creating(self):
            if has_own_build(self) and not self.built and not self._has_call():
                x = keras.utils.unpack_x_y_sample_weight(batch)[0]
                self.build(map_present(lambda leaf: (None, *leaf.shape[1:]), x))
            step = functools.partial(self._logs, phase)
            plan = rehearse(self, step, batch, is_training=phase == TRAINING)
        self._mark_built()
        if phase == TRAINING:
            self._build_optimizer()
            steps.start_replicas(self.weights)
        plans[phase] = plan

    def _logs(self, phase: str, batch: Structure) -> dict[str, Tensor]:
        return scalar_logs(getattr(self, phase)(batch), phase)

    def _run(self, phase: str, arguments: Sequence[Any]) -> Any:
        if (plan := self._trainer_state.plans.get(phase)) is None:
            raise RuntimeError(
                "Keras calls `train_step` and `test_step`, with other arguments on each back end. "
                "Call `training_step` or `train_on_batch` instead."
            )

        def step(data: Structure) -> dict[str, Tensor]:
            batch = as_batch(self, data)
            rows = rows_of(batch)
            with naming_mistakes(), stepping(Step(rows, phase == TRAINING, is_managed=True)):
                clear_losses(self)
                _track(plan, self._logs(phase, batch), rows)
                if steps.replicas() > 1 and plan.drifting:
                    means = mean_over_replicas(list(map(native.read, plan.drifting)))
                    for variable, mean in zip(plan.drifting, means):
                        variable.assign(mean)
            return self.get_metrics_result()

        return steps.run(self, step, arguments, plan.outside)


def _track(plan: Plan, logs: dict[str, Tensor], rows: Any) -> None:
    for name, value in logs.items():
        if name in plan.trackers:
            value = unless_empty(ops.cast(value, keras.config.floatx()), rows)
            plan.trackers[name].update_state(value, sample_weight=rows)
        elif name not in plan.metric_names:
            raise ValueError(
                f"The step returned {name!r}, which it did not return at first. Return the same "
                "names from every step."
            )
