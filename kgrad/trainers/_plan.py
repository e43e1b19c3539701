"""What a step builds, uses and logs.

A compiled step is traced ahead for that: JAX must be given every variable before the first step.
An eager step shows it as it runs. Callbacks need a model that is built in either case.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import keras

from kgrad._analysis.dry_runs import rehearse, trace_ahead
from kgrad._analysis.following import Roots
from kgrad._analysis.probes import attempt
from kgrad._analysis.samples import PROBE_ROWS, rows_like
from kgrad._analysis.steps import Prepared
from kgrad._backend import Tensor, steps
from kgrad._backend.keras_internals import outside_any_trace
from kgrad._backend.keras_training import clear_losses
from kgrad._backend.patches import Patches
from kgrad._backend.shared_setting import replaced
from kgrad._backend.stepping import naming_mistakes
from kgrad._core.lazy import lazy
from kgrad._core.state import isolated
from kgrad._core.structures import distinct, map_present
from kgrad._core.tensors import is_float
from kgrad._core.types import Structure
from kgrad.trainers._logs import (
    Logs,
    Returned,
    all_metrics,
    derived_names,
    results_of,
    tracing_results,
    with_results,
)
from kgrad.trainers._optimizers import advice_on_attributes, require_trained
from kgrad.trainers._step import Step, as_batch, current, rows_of, stepping
from kgrad.trainers._variables import is_changing, note_assignments

StepFunction = Callable[[Structure], dict[str, Tensor]]


@dataclasses.dataclass(eq=False)
class Plan(Prepared):
    returned: Returned
    #: The metrics that the step updates or returns.
    metrics: list[keras.Metric]
    #: By name, the metric and the key of each result that is logged.
    results: dict[str, tuple[keras.Metric, str | None]]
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

    def logs(self) -> Logs:
        """What `fit` logs now."""
        sources = {name: (mean, None) for name, mean in self.trackers.items()}
        by_metric = {id(metric): metric.result() for metric in self.logged}
        found = {
            name: by_metric[id(metric)] if key is None else by_metric[id(metric)][key]
            for name, (metric, key) in (self.results | sources).items()
        }
        return {name: found[name] for name in sorted(found, key=lambda name: name != "loss")}


def plan_of(
    model: keras.Model,
    returned: Returned,
    assigned: Iterable[keras.Variable],
    means: dict[str, keras.Metric],
) -> Plan:
    """The plan of a step that has `returned` those logs. It adds its trackers to `means`."""
    by_id = {id(variable): variable for variable in assigned}
    updated = [m for m in all_metrics(model) if by_id.keys() & set(map(id, m.variables))]
    results = {
        name: (source.metric, source.key)
        for name, source in returned.sources.items()
        if source.is_asked or any(source.metric is metric for metric in updated)
    }
    # A metric that is updated is logged under its own name, unless the step has given it another.
    named = {(id(metric), key) for metric, key in results.values()}
    with isolated():
        for metric in with_results(updated):
            for name, (key, _) in results_of(metric).items():
                if (id(metric), key) not in named:
                    results.setdefault(name, (metric, key))
    metrics = distinct([*updated, *(metric for metric, _ in results.values())])
    tracked = [name for name in returned.plain if name not in results]
    means.update({name: _mean(model, name) for name in tracked if name not in means})
    totals = {
        id(variable) for metric in [*metrics, *means.values()] for variable in metric.variables
    }
    return Plan(
        returned=returned,
        metrics=metrics,
        results=results,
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
    runs: list[tuple[Returned, Step]] = []

    def run(data: Structure) -> Hashable:
        with tracing_results(model) as returned:
            logs, rehearsal = rehearsed(model, step, data, Step(is_training=is_training))
            runs.append((returned(logs), rehearsal))
        return tuple(logs), tuple(rehearsal.applied or ())

    with naming_mistakes(), steps.rehearsing(), by_hand_refused(model):
        scope = trace_ahead(roots, run, batch, f"The step of '{model.name}'")
    returned, rehearsal = runs[-1]
    if is_training:
        require_trained(model, rehearsal.reads, scope.assigned)
    find_derived(model, step, roots, batch, is_training, returned)
    plan = plan_of(model, returned, scope.assigned, means)
    of_metrics = [variable for metric in plan.metrics for variable in metric.variables]
    of_optimizer = model.optimizer.variables if is_training else []
    known = set(map(id, [*model.variables, *of_metrics, *of_optimizer]))
    plan.outside = [variable for variable in scope.used if id(variable) not in known]
    return plan


def find_derived(
    model: keras.Model,
    step: StepFunction,
    roots: Roots,
    batch: Structure,
    is_training: bool,
    returned: Returned,
) -> None:
    """Note which plain logs are computed from a metric, as a perplexity is from a mean loss."""
    if not (returned.reads_results and returned.plain):
        return

    def run() -> Logs:
        data = map_present(_example_of, batch)
        return rehearse_eagerly(model, step, roots, data, Step(is_training=is_training))

    returned.derived = attempt(lambda: derived_names(model, returned.plain, run)) or frozenset()


def _example_of(leaf: Any) -> Any:
    """TensorFlow's graphs are prepared from the specs of a batch."""
    is_spec = hasattr(leaf, "is_compatible_with")
    return rows_like(leaf, leaf.shape[0] or PROBE_ROWS) if is_spec else leaf


def rehearse_eagerly(
    model: keras.Model, step: StepFunction, roots: Roots, batch: Structure, kind: Step
) -> Logs:
    """Run the step for its logs, and to build its networks. Nothing else of it is kept."""
    logs: Logs = {}
    with naming_mistakes(), steps.rehearsing(), by_hand_refused(model):
        rehearse(roots, lambda data: logs.update(rehearsed(model, step, data, kind)[0]), batch)
    return logs


def rehearsed(
    model: keras.Model, step: StepFunction, data: Structure, kind: Step
) -> tuple[Logs, Step]:
    """The logs, and the record of the rehearsal."""
    data = as_batch(model, data)
    rehearsal = dataclasses.replace(
        kind, rows=rows_of(data), is_managed=True, is_first=True, applied=[], reads={}
    )
    with stepping(rehearsal):
        clear_losses(model)
        return step(data), rehearsal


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


@contextlib.contextmanager
def by_hand_refused(model: keras.Model) -> Iterator[None]:
    """A context in which the model's step may not call an optimizer's `apply` itself."""
    with replaced(current, "model", model), _only_through_update.applied():
        yield


def _refuse_optimizer(original: Any, optimizer: keras.Optimizer, *args: Any, **kwargs: Any) -> Any:
    if is_changing() and (not current.step.is_rehearsal or current.step.on_apply):
        return original(optimizer, *args, **kwargs)
    advice = advice_on_attributes(current.model) or (
        " Give it to `compile`, as in `optimizer={'critic': ...}`, and call `self.update(f, "
        "'critic')` or `self.apply_gradients(gradients, 'critic')`."
    )
    raise ValueError(
        f"The step applies the optimizer '{optimizer.name}' by hand. JAX would freeze its state, "
        f"and its loss would be neither scaled nor averaged over devices.{advice}"
    )


_only_through_update = Patches(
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
