"""A loss and its metrics as terms, so that the results of chunks add up to those of all rows."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.analysis import analyse_tensors
from kgrad._analysis.probes import attempt
from kgrad._analysis.sums import share_candidates, term_kinds
from kgrad._analysis.verdicts import Rows
from kgrad._backend import Tensor
from kgrad._backend.keras_internals import compiled_loss, compiled_loss_terms
from kgrad._backend.keras_scopes import Scope
from kgrad._core.masks import get_mask
from kgrad._core.structures import distinct, present_leaves
from kgrad._core.tensors import ramp
from kgrad._core.types import Structure, TensorFunction
from kgrad._engine.query import Batch
from kgrad._function.loss import DataLoss, fraction_of, total_loss
from kgrad._function.model_function import ModelFunction
from kgrad._function.selection import Selection
from kgrad._structure.layer_tree import require_layer

# The last term of a loss is a difference, which counts as zero below this share of the others.
_ROUNDING = 1e-5


class Measurement(NamedTuple):
    """What a step of `evaluate` finds on one chunk, before it updates the compiled metrics."""

    #: The terms of the loss, and then one number for each of the `states`.
    values: Tensor
    #: What each of the `values` was divided by, if it is a mean.
    counts: Tensor
    #: The values of `LossTerms.tracked`.
    states: list[Tensor]
    outputs: Structure
    masks: list[Tensor | None]


@dataclasses.dataclass(frozen=True)
class LossTerms:
    """The loss of a batch, as terms that are each a sum or a mean over some of its rows."""

    model: keras.Model

    def __call__(
        self, batch: Batch, edit: TensorFunction = lambda y: y
    ) -> tuple[Tensor, Tensor, Structure]:
        """The terms, what each would be divided by as a mean, and the outputs."""
        model, seen, (y, sample_weight) = self.model, [], batch.argument

        def noting(outputs: Structure) -> Structure:
            seen.append(edit(outputs))
            return seen[0]

        total = total_loss(model, batch.x, y, sample_weight, training=False, edit=noting)
        rows, terms, counts = _rows(batch, total), [], []
        if model.loss is not None:
            for term in compiled_loss_terms(compiled_loss(model), y, seen[0], sample_weight):
                values, count = fraction_of(term)
                value = ops.cast(ops.sum(values), rows.dtype)
                counts.append(rows if count is None else ops.cast(ops.sum(count), rows.dtype))
                terms.append(value if count is None else ops.divide_no_nan(value, counts[-1]))
        terms += [ops.cast(ops.sum(each), rows.dtype) for each in model.losses]
        terms.append(total - sum(terms))  # Penalties, and what a model's own `compute_loss` adds.
        return ops.stack(terms), ops.stack(counts + [rows] * (len(terms) - len(counts))), seen[0]

    @property
    def tracked(self) -> list[keras.Variable]:
        """The variables of the metrics that layers, penalties and `compute_loss` may update."""
        compiled = set(map(id, compiled_metrics(self.model)))
        own = [metric for metric in self.model.metrics if id(metric) not in compiled]
        return distinct(variable for metric in own for variable in metric.variables)

    def measure(self, batch: Batch) -> Measurement:
        with Scope():
            self.model.reset_metrics()
            values, counts, outputs = self(batch)
            states = [ops.convert_to_tensor(variable.value) for variable in self.tracked]
        is_rounding = ops.abs(values[-1]) <= _ROUNDING * ops.sum(ops.abs(values[:-1]))
        rest = ops.where(is_rounding, ops.zeros_like(values[-1]), values[-1])
        floats = [ops.cast(state, values.dtype) for state in states]
        summaries = [ops.sum(state * (2 + ramp(state))) for state in floats]
        return Measurement(
            ops.concatenate([values[:-1], ops.stack([rest, *summaries])]),
            ops.concatenate([counts, ops.repeat(counts[-1:], len(states))]),
            states,
            outputs,
            [get_mask(leaf) for leaf in tree.flatten(outputs)],
        )

    def shares(self, whole: Batch, chunks: Sequence[Batch], counts: np.ndarray) -> np.ndarray:
        """What each value of each chunk counts for among all rows, `(chunks, values)`.

        It is NaN for a term that was zero in every probe, and so may be of any kind.
        """
        model = self.model
        # The loss must also keep the rows apart for labels that no sample of these has.
        loss = DataLoss.of(model).on(None, *whole.argument) if model.loss is not None else None
        rows = loss and attempt(lambda: loss.rows(_function_of(model, whole.x)).value)
        if rows is Rows.COUPLED:
            raise not_in_parts(model)
        kinds = term_kinds(lambda data: self.measure(data)[:2], model.variables, whole, len(chunks))
        if kinds is None:
            raise not_in_parts(model)
        found = share_candidates(whole, chunks, counts)[kinds, :, range(len(kinds))].T
        return np.where(kinds < 0, np.nan, found)


def compiled_metrics(model: keras.Model) -> list[keras.Metric]:
    """The metrics in which the compiled loss logs that of each output."""
    return list(getattr(compiled_loss(model), "metrics", []))


def not_in_parts(model: keras.Model) -> ValueError:
    return ValueError(
        f"The loss or a metric of model '{model.name}' cannot be shown to be made of sums and "
        "means over rows, so it cannot be put together from batches. Leave `batch_size` out."
    )


def _rows(batch: Batch, like: Tensor) -> Tensor:
    return ops.ones_like(like) * ops.cast(ops.shape(present_leaves(batch.x)[0])[0], like.dtype)


def _function_of(model: keras.Model, x: Structure) -> ModelFunction:
    """The model as a function of the arrays `x`, which may differ in their number of rows."""
    return ModelFunction.of(model, analyse_tensors(require_layer(model), x), Selection(), True)
