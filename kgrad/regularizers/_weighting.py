"""How `sample_weight` and masks count in a penalty.

A row counts with its weight. With a weight for each step, it counts with the largest, and each
step's output with the root of its share of that. So a squared gradient is weighted linearly, as a
loss is, and a step that is masked or has no weight takes no part.
"""

import dataclasses
from typing import Self

from keras import ops, tree

from kgrad._backend import Tensor
from kgrad._core.structures import is_list_of_numbers
from kgrad._core.tensors import at_least_float32, shapes_agree, static_size
from kgrad._core.types import Structure
from kgrad._function.model_function import ForwardPass, ModelFunction
from kgrad._structure.outputs import per_output


@dataclasses.dataclass(frozen=True)
class RowWeights:
    rows: Tensor | None = None
    #: Each step's share of its row's weight.
    steps: Tensor | None = None
    #: The same for each output, as the loss takes it.
    for_loss: Structure = None
    #: The same for a penalty that is a loss, and not the square of its gradient.
    for_value: Structure = None

    @classmethod
    def of(cls, function: ModelFunction, run: ForwardPass, sample_weight: Structure) -> Self:
        if sample_weight is None:
            return cls()
        if not tree.is_nested(sample_weight) or is_list_of_numbers(sample_weight):
            rows, steps = _split(sample_weight)
            return cls(rows, steps, steps, steps)
        each = per_output(function.model, run.outputs, sample_weight)
        if function.selection.output is None and len(each) > 1:
            # Only the loss spans several outputs, and it has the weights of each inside it.
            return cls(
                for_loss=tree.map_structure(
                    lambda w: w if w is None else _root(ops.convert_to_tensor(w, "float32")),
                    sample_weight,
                ),
                for_value=sample_weight,
            )
        rows, steps = _split(each[function.output_position(run.outputs)])
        return cls(rows, steps, steps, steps)

    def scale(self, y: Tensor, mask: Tensor | None, upstream: Tensor) -> Tensor:
        """An `upstream` for the output `y`, with each step counted as it should be."""
        for factor in (mask, None if self.steps is None else _root(self.steps)):
            if factor is not None and shapes_agree(
                tuple(factor.shape), tuple(y.shape)[: len(factor.shape)]
            ):
                trailing = (1,) * (len(y.shape) - len(factor.shape))
                upstream = at_least_float32(upstream)
                upstream *= ops.reshape(
                    ops.cast(factor, upstream.dtype), (*ops.shape(factor), *trailing)
                )
        return upstream


def _split(weights: Structure) -> tuple[Tensor | None, Tensor | None]:
    if weights is None:
        return None, None
    weights = ops.convert_to_tensor(weights, "float32")
    if len(weights.shape) < 2 or static_size([weights]) == 1:
        return ops.reshape(weights, (-1,)), None
    largest = ops.max(weights, axis=tuple(range(1, len(weights.shape))), keepdims=True)
    return ops.reshape(largest, (-1,)), ops.divide_no_nan(weights, largest)


def _root(weights: Tensor) -> Tensor:
    return ops.sqrt(ops.abs(weights))
