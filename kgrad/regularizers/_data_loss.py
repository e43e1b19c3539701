"""Each example's own share of a loss that was given as for `compile`."""

import copy
import dataclasses
from typing import Any

import keras
from keras import ops, tree

from kgrad._backend import Tensor
from kgrad._models.function import ModelFunction, Pass, output_names
from kgrad._models.masks import get_mask
from kgrad._models.tensors import as_matrix, describe, is_list_of_numbers
from kgrad.ops._linearization import Linearization


@dataclasses.dataclass
class DataLoss:
    y: Any
    loss: Any
    loss_weights: Any = None

    def upstreams(self, function: ModelFunction, run: Pass) -> list[tuple[Tensor, Tensor]]:
        """For each output that has a loss: a tensor of `run`, and the loss's gradient there."""
        if self.y is None or self.loss is None:
            raise ValueError(
                "The gradient of the loss needs targets and a loss. Compile the model with one, or "
                "call the penalty as `penalty(model, x, y, loss=...)`."
            )
        outputs = tree.flatten(run.outputs)
        chosen = (
            None
            if function.output is None
            else function.output_position(run.outputs) % len(outputs)
        )
        y = [self.y] if is_list_of_numbers(self.y) and len(outputs) == 1 else self.y
        columns = [per_output(function, run, each) for each in (y, self.loss, self.loss_weights)]
        pairs = []
        for position, (y_true, loss, weight) in enumerate(zip(*columns)):
            if loss is not None and chosen in (None, position):
                source, upstream = _gradient(outputs[position], run.heads[position], y_true, loss)
                pairs.append((source, upstream if weight is None else upstream * weight))
        return pairs


def per_output(function: ModelFunction, run: Pass, value: Any) -> list[Any]:
    """Spread an argument of `compile` or `fit` over the outputs, by name or by position."""
    names = output_names(function.model, run.outputs)
    if not tree.is_nested(value):
        return [value] * len(names)
    by_path = {"/".join(map(str, path)): leaf for path, leaf in tree.flatten_with_path(value)}
    if isinstance(value, dict) and set(by_path) <= set(names):
        return [by_path.get(name) for name in names]
    if len(by_path) != len(names):
        raise ValueError(
            f"Expected one item for each of the outputs {names}. Received: {describe(value)}"
        )
    return list(by_path.values())


def _gradient(y_pred: Tensor, head: Any, y_true: Any, loss: Any) -> tuple[Tensor, Tensor]:
    mask = get_mask(y_pred)
    # From the logits where there are some, as Keras's cross-entropies do: probabilities saturate.
    source = y_pred if head.logits is None else head.logits

    def per_example(value: Tensor) -> tuple[Tensor, None]:
        values = _unreduced(loss, y_true, value if head.logits is None else head.activate(value))
        if not len(values.shape):
            raise ValueError(
                f"The loss must give a value for each example. Received: loss={loss!r}"
            )
        values = as_matrix([values])
        kept = ops.ones_like(values) if mask is None else as_matrix([ops.cast(mask, values.dtype)])
        return ops.divide_no_nan(ops.sum(values * kept, axis=1), ops.sum(kept, axis=1)), None

    first = Linearization(per_example, source)
    return source, first.plain_pull([ops.ones_like(first.y)])[0]


def _unreduced(loss: Any, y_true: Any, y_pred: Tensor) -> Tensor:
    loss = keras.losses.get(loss)
    if isinstance(loss, keras.Loss):
        loss = copy.copy(loss)
        loss.reduction = None
        return loss(y_true, y_pred)
    y_true, y_pred = (
        ops.convert_to_tensor(each, keras.config.floatx()) for each in (y_true, y_pred)
    )
    # As `compile` does for a function: line up a last axis of size one.
    if len(y_pred.shape) == 1:
        y_pred = y_pred[:, None]
    if len(y_true.shape) == len(y_pred.shape) - 1 and y_pred.shape[-1] == 1:
        y_true = y_true[..., None]
    return loss(y_true, y_pred)
