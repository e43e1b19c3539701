"""Keras's `fit` and `evaluate`, around steps that take a batch and return logs."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import keras
from keras import ops

from kgrad._analysis.snapshot import Snapshot
from kgrad._analysis.steps import TEST, TRAIN, FollowsChanges, Prepared
from kgrad._backend import Tensor, native, steps
from kgrad._backend.keras_training import PreparedModel, clear_losses
from kgrad._backend.stepping import naming_mistakes
from kgrad._core.replicas import unless_empty
from kgrad._core.state import isolated
from kgrad._core.structures import distinct, map_present
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import all_layers, has_own_build, lacks_weights
from kgrad.trainers._plan import (
    Plan,
    build_networks,
    every_branch,
    no_other_optimizer,
    plan_ahead,
    plan_of,
    possible_metrics,
)
from kgrad.trainers._step import (
    Step,
    as_batch,
    current,
    mean_over_replicas,
    rows_of,
    scalar_logs,
    stepping,
)
from kgrad.trainers._variables import watching

TRAINING, EVALUATION = "training_step", "evaluation_step"
_FUNCTIONS = {TRAINING: TRAIN, EVALUATION: TEST}
_PHASES = {TRAIN: TRAINING, TEST: EVALUATION}


@dataclasses.dataclass
class Training:
    """A trainer's own state. Keras would track and save what is in a plain list or dict."""

    #: The positional and keyword arguments of the constructor.
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    is_built: bool = False
    #: The name of the step whose logs the metrics now hold.
    phase: str = TRAINING
    #: By phase. That of an eager step is `None` until it has run.
    plans: dict[str, Plan | None] = dataclasses.field(default_factory=dict)
    #: By phase and name, the means of the logs. They outlast a change of plan within an epoch.
    means: dict[str, dict[str, keras.Metric]] = dataclasses.field(default_factory=dict)

    def forget_steps(self) -> None:
        self.plans, self.means = {}, {}


def _in_phase(phase: str, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(keras.Model, name))
    def run(self: "Fitted", *args: Any, **kwargs: Any) -> Any:
        with self._phase(phase):
            return getattr(super(Fitted, self), name)(*args, **kwargs)

    return run


class Fitted(PreparedModel, FollowsChanges):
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

    def reset_metrics(self) -> None:
        state = self._trainer_state
        plan = state.plans.get(state.phase)
        metrics = [*(plan.metrics if plan else ()), *state.means.get(state.phase, {}).values()]
        if plan is None or not steps.traces_steps(self):
            # A later batch may update a metric that no step has updated so far.
            metrics += possible_metrics(self)
        for metric in distinct(metrics):
            metric.reset_state()

    def get_metrics_result(self) -> dict[str, Tensor]:
        # A `Sum` gives its own variable, which validation resets before the epoch is logged.
        results = super().get_metrics_result()
        return {name: ops.copy(x) if ops.is_tensor(x) else x for name, x in results.items()}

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
            state.phase = before

    def _prepare_steps(self, epochs: Any, batch: Any) -> None:
        phase = self._trainer_state.phase

        def first_batch() -> Any:
            found = batch
            if epochs is not None:
                # torch draws a seed for each pass over data, which stock validation does not take.
                with isolated() if phase == EVALUATION else contextlib.nullcontext():
                    found = steps.first_batch(self, epochs)
            if found is None:
                raise ValueError("The data has no batch. Pass at least one row.")
            return found

        if steps.traces_steps(self):
            self._prepared(_FUNCTIONS[phase], first_batch)
        elif phase not in self._trainer_state.plans:
            data, roots = first_batch(), functools.partial(self._roots, _FUNCTIONS[phase])
            with self._building(phase, data):
                is_unbuilt = any(map(lacks_weights, all_layers(self))) or not self.weights
                if is_unbuilt or Snapshot(roots()).may_make_weights():
                    step = functools.partial(self._logs, phase)
                    build_networks(self, step, roots, data, phase == TRAINING)
            self._trainer_state.plans[phase] = None

    def _prepared(self, name: str, batch: Callable[[], Any]) -> Prepared:
        prepared = super()._prepared(name, batch)
        if isinstance(prepared, Plan):
            self._trainer_state.plans[_PHASES[name]] = prepared
        return prepared

    def _prepare(self, name: str, batch: Callable[[], Any]) -> Plan:
        phase, state, data = _PHASES[name], self._trainer_state, batch()
        state.plans.pop(phase, None)
        step, roots = functools.partial(self._logs, phase), functools.partial(self._roots, name)
        with self._building(phase, data):
            means = state.means.setdefault(phase, {})
            return plan_ahead(self, step, roots, data, phase == TRAINING, means)

    @contextlib.contextmanager
    def _building(self, phase: str, batch: Any) -> Iterator[None]:
        """The body builds the networks. This builds the trainer before, and the optimizer after."""
        with steps.creating(self):
            if has_own_build(self) and not self.built and not self._has_call():
                x = keras.utils.unpack_x_y_sample_weight(batch)[0]
                self.build(map_present(lambda leaf: (None, *leaf.shape[1:]), x))
            yield
        self._mark_built()
        if phase == TRAINING:
            self._build_optimizer()
            steps.start_replicas(self.weights)

    def _logs(self, phase: str, batch: Structure) -> dict[str, Tensor]:
        return scalar_logs(getattr(self, phase)(batch), phase)

    def _run(self, phase: str, arguments: Sequence[Any]) -> Any:
        state = self._trainer_state
        if phase not in state.plans:
            raise RuntimeError(
                "Keras calls `train_step` and `test_step`, with other arguments on each back end. "
                "Call `training_step` or `train_on_batch` instead."
            )

        def step(data: Structure) -> dict[str, Tensor]:
            batch, plan = as_batch(self, data), state.plans[phase]
            rows, is_first = rows_of(batch), plan is None
            with (
                naming_mistakes(),
                stepping(Step(rows, phase == TRAINING, is_managed=True, is_first=is_first)),
                no_other_optimizer.applied() if is_first else contextlib.nullcontext(),
                every_branch.applied() if is_first else contextlib.nullcontext(),
                # A mistake in the step shows at its first run, and must move no weight.
                watching(undoes_errors=is_first) as uses,
            ):
                clear_losses(self)
                logs = self._logs(phase, batch)
            # An eager step shows what it assigns only as it runs, so its plan may grow.
            if plan is None or (
                uses.assigned.keys() - plan.assigned.keys() and not steps.traces_steps(self)
            ):
                names = logs if plan is None else plan.trackers
                assigned = {**(plan.assigned if plan else {}), **uses.assigned}.values()
                means = state.means.setdefault(phase, {})
                plan = state.plans[phase] = plan_of(self, names, assigned, means)
            _track(plan, logs, rows)
            if steps.replicas() > 1 and plan.drifting:
                with stepping(Step(rows)):
                    averages = mean_over_replicas(list(map(native.read, plan.drifting)))
                for variable, average in zip(plan.drifting, averages):
                    variable.assign(average)
            return self.get_metrics_result()

        known = state.plans[phase]
        return steps.run(self, step, arguments, known.outside if known else ())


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
