"""Keras's `fit` and `evaluate`, around steps that take a batch and return logs."""

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from kgrad._analysis.snapshot import Snapshot
from kgrad._analysis.steps import TEST, TRAIN, FollowsChanges, Prepared
from kgrad._backend import Tensor, native, steps
from kgrad._backend.keras_training import PreparedModel, clear_losses, weights_known_to
from kgrad._backend.stepping import naming_mistakes
from kgrad._core.protocols import Wraps
from kgrad._core.replicas import unless_empty
from kgrad._core.state import isolated
from kgrad._core.structures import distinct, map_present
from kgrad._core.types import Structure
from kgrad._data.reading import is_text
from kgrad._structure.layer_tree import all_layers, has_own_build, lacks_weights
from kgrad._structure.tasks import tokenizer_of
from kgrad.trainers._logs import (
    Logs,
    all_metrics,
    flat_logs,
    results_of,
    tracing_results,
    usual_metrics,
    with_results,
)
from kgrad.trainers._optimizers import (
    Part,
    all_weights_of,
    require_trained,
    start_averages,
    state_of,
    weights_of,
)
from kgrad.trainers._plan import (
    Plan,
    by_hand_refused,
    every_branch,
    find_derived,
    plan_ahead,
    plan_of,
    rehearse_eagerly,
)
from kgrad.trainers._step import (
    Step,
    as_batch,
    current,
    mean_over_replicas,
    rows_of,
    stepping,
    whole_sums,
)
from kgrad.trainers._variables import watching

TRAINING, EVALUATION = "training_step", "evaluation_step"
#: The words in which Keras and the frameworks say that they cannot make a tensor of text.
_OF_TEXT = re.compile(r"\bstr|<U\d|object|JAX (array )?type|abstract array|Unrecognized data")
_FUNCTIONS = {TRAINING: TRAIN, EVALUATION: TEST}
_PHASES = {TRAIN: TRAINING, TEST: EVALUATION}


@dataclasses.dataclass
class Training:
    """A trainer's own state. Keras would track and save what is in a plain list or dict."""

    #: The positional and keyword arguments of the constructor.
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    #: The `inputs` and `outputs` of a Functional trainer.
    graph: tuple[Any, Any] | None = None
    #: The leaves of each attribute, as `__init__` and `build` have left them.
    constructed: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    #: By part, the ids of the weights that were trainable at an update in a rehearsal.
    thawed: dict[Part, set[int]] = dataclasses.field(default_factory=dict)
    is_built: bool = False
    has_default_optimizer: bool = False
    #: The name of the step whose logs the metrics now hold.
    phase: str = TRAINING
    #: By phase. That of an eager step is `None` until it has run.
    plans: dict[str, Plan | None] = dataclasses.field(default_factory=dict)
    #: By phase and name, the means of the logs. They outlast a change of plan within an epoch.
    means: dict[str, dict[str, keras.Metric]] = dataclasses.field(default_factory=dict)

    def forget_steps(self) -> None:
        self.plans, self.means, self.thawed = {}, {}, {}


@contextlib.contextmanager
def _naming_preprocessor(model: keras.Model, x: Any) -> Iterator[None]:
    """A keras-hub task tokenises in its own `fit`, which a trainer does not call."""
    try:
        yield
    except (TypeError, ValueError, RuntimeError) as error:
        tasks = [layer for layer in all_layers(model) if tokenizer_of(layer) is not None]
        spec = getattr(x, "element_spec", x)
        is_raw = tasks and is_text(spec[0] if isinstance(spec, tuple) else spec)
        if isinstance(model, Wraps) or not is_raw or not _OF_TEXT.search(str(error)):
            raise
        raise ValueError(
            f"'{model.name}' was given raw text, but the task '{tasks[0].name}' inside it takes "
            f"tokens. Apply its `preprocessor`, a {type(tasks[0].preprocessor).__name__}, to the "
            "data first, as in `dataset.map(task.preprocessor)`."
        ) from error


def _in_phase(phase: str, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(keras.Model, name))
    def run(self: "Fitted", *args: Any, **kwargs: Any) -> Any:
        with self._phase(phase), _naming_preprocessor(self, args[0] if args else kwargs.get("x")):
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
        # A step may loop over them, as it would in a stock model.
        return super().metrics if current.step.is_managed else self._logged_metrics()

    @property
    def metrics_variables(self) -> list[keras.Variable]:
        return distinct(v for metric in self._logged_metrics() for v in metric.variables)

    def reset_metrics(self) -> None:
        state = self._trainer_state
        plan = state.plans.get(state.phase)
        metrics = [*(plan.metrics if plan else ()), *state.means.get(state.phase, {}).values()]
        if plan is None or not steps.traces_steps(self):
            # A later batch may update a metric that no step has updated so far.
            metrics += with_results(usual_metrics(self) if plan else all_metrics(self))
        for metric in distinct(metrics):
            metric.reset_state()

    def get_metrics_result(self) -> Logs:
        plan = self._trainer_state.plans.get(self._trainer_state.phase)
        if plan is None or current.step.is_managed:
            with stepping(dataclasses.replace(current.step, collects_results=True)):
                found = (results_of(metric).items() for metric in usual_metrics(self))
                return {name: value for each in found for name, (_, value) in each}
        with steps.pooling(plan.logged):
            logs = plan.logs()
        # A `Sum` gives its own variable, which validation resets before the epoch is logged.
        return {name: ops.copy(x) if ops.is_tensor(x) else x for name, x in logs.items()}

    def _logged_metrics(self) -> list[keras.Metric]:
        plan = self._trainer_state.plans.get(self._trainer_state.phase)
        return usual_metrics(self) if plan is None else list(plan.logged)

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        given = inspect.signature(keras.Model.fit).bind(self, *args, **kwargs).arguments
        # What would fail after the first epoch fails now.
        if given.get("validation_data") is not None or given.get("validation_split"):
            self._require_evaluation()
        with self._phase(TRAINING), _naming_preprocessor(self, given.get("x")):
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

    def _build_optimizer(self, known: dict[str, Any] | None = None) -> None:
        """`known` is from the `_known_weights` of a trainer whose state is being loaded."""
        with steps.creating(self):
            for at, (part, optimizer) in enumerate(self.optimizers.items()):
                if optimizer.built:
                    continue
                weights, positions = all_weights_of(self, part), (known or {}).get(str(at))
                ids = {*map(id, weights_of(self, part)), *self._trainer_state.thawed.get(part, ())}
                # Keras merges LoRA's weights away on saving, and then skips the optimizer's state.
                if positions is not None and len(positions[...]) == len(weights):
                    ids = {id(w) for w, is_known in zip(weights, positions[...]) if is_known}
                optimizer.build([weight for weight in weights if id(weight) in ids])
            if not self.optimizer.built:
                self.optimizer.build([])

    def _known_weights(self) -> dict[str, np.ndarray]:
        """For each built optimizer, by number, which weights of its part it knows."""
        found = {}
        for at, (part, optimizer) in enumerate(self.optimizers.items()):
            if optimizer.built and (weights := all_weights_of(self, part)):
                ids = set(map(id, weights_known_to(optimizer)))
                found[str(at)] = np.array([id(weight) in ids for weight in weights], "int32")
        return found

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
                seen = Snapshot(roots())
                # An optimizer must be built with the weights that the step thaws, too.
                if is_unbuilt or seen.may_make_weights() or "trainable" in seen.names:
                    step, kind = functools.partial(self._logs, phase), Step(1, phase == TRAINING)
                    with every_branch.applied():
                        rehearse_eagerly(self, step, roots, data, kind)
            self._trainer_state.plans[phase] = None
        if phase == TRAINING:
            with steps.creating(self):
                start_averages(self.optimizer)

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
            plan = plan_ahead(self, step, roots, data, phase == TRAINING, means)
        if phase == TRAINING:
            listed = set(map(id, self.optimizer.variables))
            unlisted = (v for v in state_of(self.optimizer) if id(v) not in listed)
            plan.outside = distinct([*plan.outside, *unlisted])
        return plan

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
        return flat_logs(getattr(self, phase)(batch), phase)

    def _run(self, phase: str, arguments: Sequence[Any]) -> Any:
        state = self._trainer_state
        if phase not in state.plans:
            raise RuntimeError(
                "Keras calls `train_step` and `test_step`, with other arguments on each back end. "
                "Call `training_step` or `train_on_batch` instead."
            )

        def step(data: Structure) -> dict[str, Tensor]:
            batch, plan = as_batch(self, data), state.plans[phase]
            rows, is_training = rows_of(batch), phase == TRAINING
            with naming_mistakes(), stepping(Step(rows, is_training, True, is_first=plan is None)):
                if plan is None:
                    logs, plan = self._first_run(phase, batch)
                else:
                    with watching(undoes_errors=False) as uses, whole_sums():
                        clear_losses(self)
                        logs = self._logs(phase, batch)
                    # An eager step shows what it assigns only as it runs, so its plan may grow.
                    if uses.assigned.keys() - plan.assigned.keys() and not steps.traces_steps(self):
                        assigned = {**plan.assigned, **uses.assigned}.values()
                        plan = plan_of(self, plan.returned, assigned, state.means[phase])
            state.plans[phase] = plan
            _track(plan, logs, rows)
            if steps.replicas() > 1 and plan.drifting:
                with stepping(Step(rows)):
                    averages = mean_over_replicas(list(map(native.read, plan.drifting)))
                for variable, average in zip(plan.drifting, averages):
                    variable.assign(average)
            return self.get_metrics_result()

        known = state.plans[phase]
        return steps.run(self, step, arguments, known.outside if known else ())

    def _first_run(self, phase: str, batch: Structure) -> tuple[Logs, Plan]:
        """The first batch of an eager step. A mistake shows now, and must move no weight."""
        with (
            by_hand_refused(self),
            every_branch.applied(),
            watching(undoes_errors=True) as uses,
            tracing_results(self) as origins,
            whole_sums(),
        ):
            clear_losses(self)
            returned = origins(logs := self._logs(phase, batch))
            if phase == TRAINING:
                require_trained(self, current.step.reads, uses.assigned.values())
        step = functools.partial(self._logs, phase)
        roots = functools.partial(self._roots, _FUNCTIONS[phase])
        find_derived(self, step, roots, batch, phase == TRAINING, returned)
        means = self._trainer_state.means.setdefault(phase, {})
        return logs, plan_of(self, returned, uses.assigned.values(), means)


def _track(plan: Plan, logs: dict[str, Tensor], rows: Any) -> None:
    for name, value in logs.items():
        if name in plan.trackers:
            value = unless_empty(ops.cast(value, keras.config.floatx()), rows)
            if name in plan.returned.derived:
                plan.trackers[name].reset_state()
            plan.trackers[name].update_state(value, sample_weight=rows)
        elif name not in plan.results and name not in plan.returned.names:
            raise ValueError(
                f"The step returned {name!r}, which it did not return at first. Return the same "
                "names from every step."
            )
