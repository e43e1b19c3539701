"""What a step builds, uses and logs.

A compiled step is traced ahead for that: JAX must be given every variable before the first step.
An eager step shows it as it runs. Callbacks need a model that is built in either case.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import keras

from kgrad._analysis.dry_runs import rehearse, trace_ahead
from kgrad._analysis.following import Roots
from kgrad._analysis.probes import attempt
from kgrad._analysis.steps import Prepared
from kgrad._backend import Tensor, steps
from kgrad._backend.keras_internals import outside_any_trace, own_metrics
from kgrad._backend.keras_training import clear_losses
from kgrad._backend.patches import Patches
from kgrad._backend.stepping import naming_mistakes
from kgrad._core.lazy import lazy
from kgrad._core.state import isolated
from kgrad._core.structures import distinct
from kgrad._core.tensors import is_float
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import all_layers
from kgrad.trainers._step import Step, as_batch, current, rows_of, stepping
from kgrad.trainers._variables import is_changing, note_assignments

StepFunction = Callable[[Structure], dict[str, Tensor]]


@dataclasses.dataclass(eq=False)
class Plan(Prepared):
    #: The model's metrics that the step updates.
    metrics: list[keras.Metric]
    #: The names under which those are logged.
    metric_names: frozenset[str]
    #: A mean for each other name that the step returns.
    trackers: dict[str, keras.Metric]
    #: The variables that each replica would set to a value of its own.
    drifting: list[keras.Variable]
    #: The variables that the step is known to assign, by id.
    assigned: dict[int, keras.Variable]

    @lazy
    def logged(self) -> list[keras.Metric]:
        """All of them, with the loss first, as `evaluate` returns it."""
        first = [self.trackers["loss"]] if "loss" in self.trackers else []
        return distinct([*first, *self.metrics, *self.trackers.values()])


def possible_metrics(model: keras.Model) -> list[keras.Metric]:
    """The metrics of the model and of those inside it, without each one's mean of its loss."""
    models = [layer for layer in all_layers(model) if isinstance(layer, keras.Model)]
    found = (keras.Model.metrics.fget(each)[each.compiled :] + own_metrics(each) for each in models)
    # Compiled metrics have no result until they have seen data.
    return [metric for metric in distinct(sum(found, [])) if getattr(metric, "built", True)]


def plan_of(
    model: keras.Model,
    names: Iterable[str],
    assigned: Iterable[keras.Variable],
    means: dict[str, keras.Metric],
) -> Plan:
    """The plan of a step that returns logs of these `names`. It adds its trackers to `means`."""
    by_id = {id(variable): variable for variable in assigned}
    metrics = [m for m in possible_metrics(model) if by_id.keys() & set(map(id, m.variables))]
    with isolated():
        results = [(metric.name, metric.result()) for metric in metrics]
    metric_names = {n for name, r in results for n in (r if isinstance(r, dict) else [name])}
    tracked = [name for name in names if name not in metric_names]
    means.update({name: _mean(model, name) for name in tracked if name not in means})
    totals = {
        id(variable) for metric in [*metrics, *means.values()] for variable in metric.variables
    }
    return Plan(
        metrics=metrics,
        metric_names=frozenset(metric_names),
        trackers={name: means[name] for name in tracked},
        drifting=[
            variable
            for key, variable in by_id.items()
            if is_float(variable) and key not in totals and steps.can_drift(variable)
        ],
        assigned=by_id,
    )


def plan_ahead(
    model: keras.Model,
    step: StepFunction,
    roots: Roots,
    batch: Structure,
    is_training: bool,
    means: dict[str, keras.Metric],
) -> Plan:
    """The plan of a step that will be compiled."""
    names: list[str] = []

    def run(data: Structure) -> Hashable:
        logs, applied = _rehearsed(model, step, data, is_training)
        names[:] = logs
        return tuple(names), applied

    with naming_mistakes(), steps.rehearsing(), no_other_optimizer.applied():
        scope = trace_ahead(roots, run, batch, f"The step of '{model.name}'")
    plan = plan_of(model, names, scope.assigned, means)
    of_metrics = [variable for metric in plan.metrics for variable in metric.variables]
    of_optimizer = model.optimizer.variables if is_training else []
    known = set(map(id, [*model.variables, *of_metrics, *of_optimizer]))
    plan.outside = [variable for variable in scope.used if id(variable) not in known]
    return plan


def build_networks(
    model: keras.Model, step: StepFunction, roots: Roots, batch: Structure, is_training: bool
) -> None:
    """Build the networks of a step that will run eagerly."""
    with (
        naming_mistakes(),
        steps.rehearsing(),
        no_other_optimizer.applied(),
        every_branch.applied(),
    ):
        rehearse(roots, lambda data: _rehearsed(model, step, data, is_training)[1], batch)


def _rehearsed(
    model: keras.Model, step: StepFunction, data: Structure, is_training: bool
) -> tuple[dict[str, Tensor], tuple[str | None, ...]]:
    """The logs, and the parts whose optimizers would have stepped."""
    data = as_batch(model, data)
    rehearsal = Step(rows_of(data), is_training, is_managed=True, is_first=True, applied=[])
    with stepping(rehearsal):
        clear_losses(model)
        return step(data), tuple(rehearsal.applied or ())


def _mean(model: keras.Model, name: str) -> keras.Metric:
    distribution = keras.distribution.distribution()

    def make() -> keras.Metric:
        keras.distribution.set_distribution(distribution)  # Each thread has its own.
        with steps.creating(model):
            # A log may be called "critic/loss", but a variable cannot be made under that name.
            return keras.metrics.Mean(name=name.replace("/", "_"))

    # A replica's thread, or a scope, could not make the variables.
    mean = outside_any_trace(make)
    mean.name = name
    return mean


def _refuse_optimizer(original: Any, optimizer: keras.Optimizer, *args: Any, **kwargs: Any) -> Any:
    if is_changing() and not current.step.is_rehearsal:
        return original(optimizer, *args, **kwargs)
    raise ValueError(
        f"The step applies the optimizer '{optimizer.name}' by hand. JAX would freeze its state, "
        "and its loss would be neither scaled nor averaged over devices. Give it to `compile`, as "
        "in `optimizer={'critic': ...}`, and call `self.update(f, 'critic')` or "
        "`self.apply_gradients(gradients, 'critic')`."
    )


no_other_optimizer = Patches(
    {
        (keras.Optimizer, "apply"): _refuse_optimizer,
        (keras.optimizers.LossScaleOptimizer, "apply"): _refuse_optimizer,
    }
)


def _try_each(branches: Sequence[Callable[..., Any]], *operands: Any) -> None:
    """A branch that is not taken now may still build a network, or update a metric.

    Its condition may rule these values out, so its errors mean nothing.
    """

    def run(branch: Callable[..., Any]) -> None:
        with stepping(dataclasses.replace(current.step, applied=[])):
            branch(*operands)

    for branch in branches:
        roots: Roots = functools.partial(dict, branch=branch)
        if scope := attempt(functools.partial(rehearse, roots, run, branch)):
            note_assignments(scope.assigned)


def _cond(original: Any, pred: Any, true_fn: Any, false_fn: Any) -> Any:
    result = original(pred, true_fn, false_fn)
    if not steps.is_tracing():
        attempt(lambda: _try_each([false_fn if pred else true_fn]))
    return result


def _switch(original: Any, index: Any, branches: Any, *operands: Any) -> Any:
    result = original(index, branches, *operands)
    if not steps.is_tracing():
        _try_each(branches, *operands)
    return result


every_branch = Patches({(keras.ops, "cond"): _cond, (keras.ops, "switch"): _switch})
