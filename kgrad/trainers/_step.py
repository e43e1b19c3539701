"""One call of a trainer's step: its batch, and the mean over the replicas."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kgrad._backend import Tensor, steps
from kgrad._backend.patches import Patches
from kgrad._core.passes import running
from kgrad._core.replicas import unless_empty
from kgrad._core.structures import map_present, present_leaves
from kgrad._core.tensors import at_least_float32, dtype_of
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import uses_dtype


@dataclasses.dataclass(frozen=True)
class Step:
    #: The number of rows that this replica has of the batch.
    rows: Any = 1
    is_training: bool = True
    #: Whether `fit` or `evaluate` runs it, and not the user's own code.
    is_managed: bool = False
    #: Whether nothing is known of the step yet, so that the slower checks are made.
    is_first: bool = False
    #: In a rehearsal, the parts whose optimizers would have stepped.
    applied: list[str | None] | None = None
    #: In a rehearsal, what gets the gradients and the part in place of an optimizer.
    on_apply: Callable[[Any, Any], None] | None = None
    #: In a first run, the variables that the differentiated functions have read, by id.
    reads: dict[int, keras.Variable] = dataclasses.field(default_factory=dict)
    #: Whether `compute_metrics` is gathering the results of all metrics.
    collects_results: bool = False
    #: With several replicas, the whole batch's rows over this one's.
    sum_factor: Any = None

    @property
    def is_rehearsal(self) -> bool:
        """Whether it only shows what the step builds, uses and logs. Nothing of it is kept."""
        return self.applied is not None


class _Current(threading.local):
    step = Step()
    #: The trainer whose step is being checked.
    model: keras.Model


current = _Current()


@contextlib.contextmanager
def stepping(step: Step) -> Iterator[None]:
    before, current.step = current.step, step
    try:
        yield
    finally:
        current.step = before


def as_batch(model: keras.Model, data: Structure) -> Structure:
    """The same structure of tensors, whichever method, kind of data and back end gave `data`."""

    def tensor(leaf: Any) -> Tensor:
        if getattr(leaf, "dtype", None) is None or "str" in dtype_of(leaf):
            return leaf
        if dtype_of(leaf) == "float64" and not uses_dtype(model, "float64"):
            return ops.cast(leaf, keras.config.floatx())
        return ops.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf

    if isinstance(data, list | tuple) and len(data) <= 3:
        data = keras.utils.pack_x_y_sample_weight(*keras.utils.unpack_x_y_sample_weight(data))
    return map_present(tensor, data)


def rows_of(batch: Structure) -> Any:
    arrays = (leaf for leaf in present_leaves(batch) if len(getattr(leaf, "shape", ())))
    return next((ops.shape(array)[0] for array in arrays), 1)


@contextlib.contextmanager
def whole_sums() -> Iterator[None]:
    """A context in which a summed loss is such that its mean over the replicas is the whole sum."""
    if steps.replicas() == 1:
        yield
        return
    rows = ops.cast(current.step.rows, "float32")
    share = ops.divide_no_nan(steps.sum_over_replicas([rows])[0], rows)
    with stepping(dataclasses.replace(current.step, sum_factor=share)), _scaled_sums.applied():
        yield


def _call_loss(original: Any, loss: keras.Loss, *args: Any, **kwargs: Any) -> Tensor:
    value = original(loss, *args, **kwargs)
    is_sum = loss.reduction == "sum" and current.step.sum_factor is not None
    return value * ops.cast(current.step.sum_factor, value.dtype) if is_sum else value


_scaled_sums = Patches({(keras.Loss, "__call__"): _call_loss})


def mean_over_replicas(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """From each replica's mean over its own rows, the mean over the whole batch."""
    if current.step.is_rehearsal or steps.replicas() == 1:
        return list(tensors)
    if any(trace.orders for trace in running.traces):
        raise ValueError(
            "On several devices, `compute_gradients` cannot be differentiated in turn. Take the "
            "inner gradient with `kgrad.ops.value_and_weight_gradient`, which is that of one "
            "device's rows."
        )
    rows = ops.cast(current.step.rows, "float32")
    wide = [at_least_float32(tensor) for tensor in tensors if tensor is not None]
    *sums, total = steps.sum_over_replicas(
        [*(unless_empty(each, rows) * ops.cast(rows, each.dtype) for each in wide), rows]
    )
    means = (each / ops.cast(total, each.dtype) for each in sums)
    return [None if tensor is None else ops.cast(next(means), tensor.dtype) for tensor in tensors]
