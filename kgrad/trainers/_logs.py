"""What a step returns: results of metrics, which are logged as they are, and plain scalars."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from kgrad._backend import Tensor, native
from kgrad._backend.keras_internals import own_metrics
from kgrad._core.passes import Tap
from kgrad._core.structures import describe, distinct
from kgrad._core.taps import tapped
from kgrad._structure.layer_tree import all_layers
from kgrad.trainers._step import current

Logs = dict[str, Tensor]


class Source(NamedTuple):
    """The metric whose result a log is, and its key if that result is a dict."""

    metric: keras.Metric
    key: str | None
    #: Whether the step called `result` itself, and did not just pass on `compute_metrics`.
    is_asked: bool


@dataclasses.dataclass
class Returned:
    """What one run of a step returned."""

    names: list[str] = dataclasses.field(default_factory=list)
    sources: dict[str, Source] = dataclasses.field(default_factory=dict)
    #: Whether the step has called a metric's `result`, and so may have computed a log from it.
    reads_results: bool = False
    #: The logs that are computed from such a result. Their last value is logged, not their mean.
    derived: frozenset[str] = frozenset()

    @property
    def plain(self) -> list[str]:
        return [name for name in self.names if name not in self.sources]


def flat_logs(logs: Any, method: str) -> Logs:
    """The compiled metrics give a dict as their result, whose entries Keras logs one by one."""
    if not isinstance(logs, Mapping) or not all(isinstance(name, str) for name in logs):
        raise TypeError(
            f"`{method}` must return a dict of scalars by name, such as `{{'loss': loss}}`. "
            f"It returned {describe(logs)}."
        )
    flat: Logs = {}
    for name, value in logs.items():
        flat |= flat_logs(value, method) if isinstance(value, Mapping) else {name: value}
    return flat


def results_of(metric: keras.Metric) -> dict[str, tuple[str | None, Tensor]]:
    """By the name under which Keras logs it, each key and value of the metric's result."""
    result = metric.result()
    if isinstance(result, dict):
        return {key: (key, value) for key, value in result.items()}
    return {metric.name: (None, result)}


def all_metrics(model: keras.Model) -> list[keras.Metric]:
    """The metrics of the model and of those inside it, and any that its `metrics` lists."""
    models = [layer for layer in all_layers(model) if isinstance(layer, keras.Model)]
    found = [metric for each in models for metric in keras.Model.metrics.fget(each)]
    is_listed = not type(model).metrics.fget.__module__.startswith("kgrad.")
    return distinct([*(model.metrics if is_listed else ()), *found])


def usual_metrics(model: keras.Model) -> list[keras.Metric]:
    """Those that `compute_metrics` returns: none of a compiled teacher's, and no mean of a loss."""
    inner = [layer for layer in all_layers(model) if isinstance(layer, keras.Model)]
    own = keras.Model.metrics.fget(model)[model.compiled :]
    return with_results(distinct([*own, *(m for each in inner for m in own_metrics(each))]))


def with_results(metrics: list[keras.Metric]) -> list[keras.Metric]:
    """Compiled metrics have no result until they have seen data."""
    return [metric for metric in metrics if getattr(metric, "built", True)]


@contextlib.contextmanager
def tracing_results(model: keras.Model) -> Iterator[Callable[[Logs], Returned]]:
    """A context for a step. It gives a function that tells where each of its logs came from."""
    seen: list[tuple[Tensor, Source]] = []

    def note(metric: keras.Metric, _: None, result: Any) -> Any:
        parts = result.items() if isinstance(result, dict) else [(None, result)]
        is_asked = not current.step.collects_results
        seen.extend((value, Source(metric, key, is_asked)) for key, value in parts)
        return result

    def returned(logs: Logs) -> Returned:
        sources = {name: found for name, x in logs.items() for y, found in seen if x is y}
        for name, value in logs.items():
            is_scalar = isinstance(value, int | float) or getattr(value, "shape", None) == ()
            if not is_scalar and name not in sources:
                raise ValueError(
                    "A step must return scalars, or the results of metrics. Take `ops.mean` over "
                    f"the batch. Received: {name!r}: {describe(value)}"
                )
        return Returned(list(logs), sources, any(source.is_asked for _, source in seen))

    with tapped([Tap(m, "result", functools.partial(note, m)) for m in all_metrics(model)]):
        yield returned


def derived_names(model: keras.Model, names: list[str], run: Callable[[], Logs]) -> frozenset[str]:
    """Those of the logs that follow the metrics' results. `run` is a step that changes nothing."""

    def moved(_: None, result: Any) -> Any:
        return tree.map_structure(lambda value: 2 * value + 1, result)

    before = run()
    with tapped([Tap(metric, "result", moved) for metric in all_metrics(model)]):
        after = run()

    def differs(name: str) -> bool:
        old, new = (native.to_numpy(ops.cast(logs[name], "float32")) for logs in (before, after))
        return not np.allclose(old, new, rtol=1e-3, atol=0, equal_nan=True)

    return frozenset(filter(differs, names))
