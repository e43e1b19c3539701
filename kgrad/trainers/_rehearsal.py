"""Run a step once and keep nothing, to learn what it builds, uses and logs.

JAX must be given every variable before the first step, and callbacks need a model that is built.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kgrad._analysis.probes import attempt
from kgrad._backend import Tensor, steps
from kgrad._backend.keras_internals import own_metrics
from kgrad._backend.keras_training import clear_losses, deferring_variables
from kgrad._backend.patches import Patches
from kgrad._backend.stepping import naming_mistakes
from kgrad._core.lazy import lazy
from kgrad._core.state import isolated
from kgrad._core.structures import distinct
from kgrad._core.tensors import is_float
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import all_layers
from kgrad.trainers._step import Step, as_batch, rows_of, stepping


@dataclasses.dataclass(frozen=True)
class Plan:
    #: The model's metrics that the step updates.
    metrics: list[keras.Metric]
    #: The names under which those are logged.
    metric_names: frozenset[str]
    #: A mean for each other name that the step returns.
    trackers: dict[str, keras.Metric]
    #: The variables that the step uses, and that Keras does not carry for it.
    outside: list[keras.Variable]
    #: The variables that each replica would set to a value of its own.
    drifting: list[keras.Variable]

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


def rehearse(
    model: keras.Model,
    step: Callable[[Structure], dict[str, Tensor]],
    batch: Structure,
    is_training: bool,
) -> Plan:
    returned: list[str] = []
    metrics: list[keras.Metric] = []
    names: set[str] = set()

    def run(data: Structure) -> None:
        data = as_batch(model, data)
        with stepping(Step(rows_of(data), is_training, is_managed=True, is_rehearsal=True)):
            clear_losses(model)
            returned[:] = step(data)
        assigned = set(map(id, scope.assigned))
        metrics[:] = [m for m in possible_metrics(model) if assigned & set(map(id, m.variables))]
        for metric in metrics:
            result = metric.result()
            names.update(result if isinstance(result, dict) else [metric.name])

    is_traced = steps.traces_steps(model)
    branches = contextlib.nullcontext() if is_traced else _every_branch.applied()
    # New variables get their values as the scope ends, which is outside the trace.
    with (
        naming_mistakes(),
        steps.rehearsing(),
        _no_other_optimizer.applied(),
        deferring_variables.applied(),
        branches,
        isolated() as scope,
    ):
        if is_traced:
            scope.keeps_values = False
            steps.trace(run, batch)
        else:
            run(batch)
    of_metrics = [variable for metric in metrics for variable in metric.variables]
    of_optimizer = model.optimizer.variables if is_training else []
    known = set(map(id, [*model.variables, *of_metrics, *of_optimizer]))
    totals = set(map(id, of_metrics))
    return Plan(
        metrics=metrics,
        metric_names=frozenset(names),
        trackers={name: _mean(name) for name in returned if name not in names},
        outside=[variable for variable in scope.used if id(variable) not in known],
        drifting=[
            variable
            for variable in scope.assigned
            if is_float(variable) and id(variable) not in totals and steps.can_drift(variable)
        ],
    )


def _mean(name: str) -> keras.Metric:
    # A log may be called "critic/loss", but a metric's variables cannot be made under that name.
    mean = keras.metrics.Mean(name=name.replace("/", "_"))
    mean.name = name
    return mean


def _refuse_optimizer(_: Any, optimizer: keras.Optimizer, *args: Any, **kwargs: Any) -> None:
    raise ValueError(
        f"The step applies the optimizer '{optimizer.name}' by hand. JAX would freeze its state, "
        "and its loss would be neither scaled nor averaged over devices. Give it to `compile`, as "
        "in `optimizer={'critic': ...}`, and call `self.update(f, 'critic')` or "
        "`self.apply_gradients(gradients, 'critic')`."
    )


_no_other_optimizer = Patches(
    {
        (keras.Optimizer, "apply"): _refuse_optimizer,
        (keras.optimizers.LossScaleOptimizer, "apply"): _refuse_optimizer,
    }
)


def _try_each(branches: Sequence[Callable[..., Any]], *operands: Any) -> None:
    """A branch that is not taken now may still build a network, or update a metric.

    Its condition may rule these values out, so its errors mean nothing.
    """
    for branch in branches:
        attempt(functools.partial(branch, *operands))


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


_every_branch = Patches({(keras.ops, "cond"): _cond, (keras.ops, "switch"): _switch})
