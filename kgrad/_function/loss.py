"""The loss that `fit` minimises: all of a batch's, and each example's own share."""

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Callable

import keras
from keras import ops, tree

from kgrad._backend import Tensor, native
from kgrad._backend.keras_internals import LossTerm, compiled_loss_terms, shallow_copy
from kgrad._core.calling import trains_in_fit
from kgrad._core.linearization import Linearization
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.plain_layers import unfused
from kgrad._core.structures import floats_of
from kgrad._core.tensors import is_float, sum_rows
from kgrad._core.types import LossLike, Structure, TensorFunction
from kgrad._function.heads import Head
from kgrad._function.model_function import ForwardPass, ModelFunction
from kgrad._structure.layer_tree import all_layers
from kgrad._structure.outputs import per_output


def total_loss(
    model: keras.Model,
    x: Structure,
    y: Structure,
    sample_weight: Structure,
    *,
    training: bool,
    edit: TensorFunction = lambda outputs: outputs,
) -> Tensor:
    """What a step of `fit`, or of `evaluate`, reports: regularizers and penalties included.

    The outputs go through `edit` on their way to the loss.
    """
    takes_mode = "training" in inspect.signature(model.compute_loss).parameters
    with getattr(model, "_kgrad_step", contextlib.nullcontext)(), unfused(all_layers(model)):
        y_pred = edit(model(x, training=training and trains_in_fit(model)))
        mode = {"training": training} if takes_mode else {}
        value = model.compute_loss(x, y, y_pred, sample_weight, **mode)
    return ops.sum(value) * native.replica_count()


@dataclasses.dataclass(frozen=True)
class DataLoss:
    """An example's own loss is what Keras computes for a batch of that example alone."""

    y: Structure
    #: A loss as `compile` takes it, or a model, for the one that it was compiled with.
    loss: LossLike
    sample_weight: Structure = None

    def per_example(self, function: ModelFunction, outputs: Structure) -> Tensor:
        """`(batch,)`: over all outputs with their loss weights, or the one that `output` names."""
        return sum(
            values if counts is None else ops.divide_no_nan(values, counts)
            for values, counts in self.fractions(function, outputs)
        )

    def fractions(
        self, function: ModelFunction, outputs: Structure
    ) -> list[tuple[Tensor, Tensor | None]]:
        """For each loss, each row's share of its sum, and of what a mean divides that by."""
        terms = self._terms(function, outputs)
        if function.selection.output is not None:
            chosen = tree.flatten(outputs)[function.output_position(outputs)]
            terms = [t for t in terms if any(leaf is chosen for leaf in tree.flatten(t.y_pred))]
        if not terms:
            raise ValueError(
                "The output that `output` names has no loss. Name one that has, or leave the "
                f"argument out. Received: output={function.selection.output!r}"
            )
        return list(map(_fraction, terms))

    def with_own_logits(self, function: ModelFunction, run: ForwardPass) -> ForwardPass:
        """`run` with logits only where a cross-entropy reads them, and so takes in the softmax."""
        terms = self._terms(function, run.outputs)
        names = {
            id(t.y_pred): f"{type(t.loss)} {getattr(t.loss, 'fn', '')} {t.loss.name}".lower()
            for t in terms
        }
        pairs = zip(tree.flatten(run.outputs), run.heads)
        return run._replace(
            heads=[h if "crossentropy" in names.get(id(y), "") else Head("plain") for y, h in pairs]
        )

    def upstreams(self, function: ModelFunction, run: ForwardPass) -> list[tuple[Tensor, Tensor]]:
        """For each output that has a loss: a tensor of `run`, and the loss's gradient there."""
        sources = loss_sources(run)
        linearized = Linearization(
            lambda values: (self.per_example(function, outputs_from(run, values)), None), sources
        )
        gradients = linearized.plain_pull([ops.ones_like(linearized.y)])
        return list(itertools.compress(zip(floats_of(sources), gradients), linearized.connected))

    def _terms(self, function: ModelFunction, outputs: Structure) -> list[LossTerm]:
        compiled = isinstance(self.loss, keras.Model)
        if self.y is None or (getattr(self.loss, "loss", None) if compiled else self.loss) is None:
            raise ValueError(
                "The gradient of the loss needs targets and a loss. Compile the model with one, or "
                "pass it, as in `penalty(model, x, y, loss=...)`."
            )
        if compiled:
            return compiled_loss_terms(self.loss, self.y, outputs, self.sample_weight)
        y, losses, weights = (
            per_output(function.model, outputs, each)
            for each in (self.y, self.loss, self.sample_weight)
        )
        return [
            LossTerm(_as_loss(loss), None, y_true, y_pred, weight)
            for loss, y_true, y_pred, weight in zip(losses, y, tree.flatten(outputs), weights)
            if loss is not None
        ]


def loss_sources(run: ForwardPass) -> list[Tensor]:
    """Each output, or its logits as Keras's cross-entropies take them: probabilities saturate."""
    return [
        y if head.logits is None else head.logits
        for y, head in zip(tree.flatten(run.outputs), run.heads)
    ]


def outputs_from(run: ForwardPass, sources: list[Tensor]) -> Structure:
    """The outputs of `run`, had its `loss_sources` been these."""
    outputs = [
        with_mask(value if head.logits is None else head.activate(value), get_mask(y))
        if is_float(y)
        else y
        for value, y, head in zip(sources, tree.flatten(run.outputs), run.heads)
    ]
    return tree.pack_sequence_as(run.outputs, outputs)


class _FunctionLoss(keras.Loss):
    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__(name=getattr(function, "__name__", "loss"))
        self._function = function

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        # As `compile` does for a function: line up a last axis of size one.
        if len(y_pred.shape) == 1:
            y_pred = y_pred[:, None]
        if len(y_true.shape) == len(y_pred.shape) - 1 and y_pred.shape[-1] == 1:
            y_true = y_true[..., None]
        return self._function(y_true, y_pred)


def _as_loss(loss: LossLike) -> keras.Loss:
    loss = keras.losses.get(loss)
    return loss if isinstance(loss, keras.Loss) else _FunctionLoss(loss)


def _fraction(term: LossTerm) -> tuple[Tensor, Tensor | None]:
    unreduced = shallow_copy(term.loss)
    unreduced.reduction = None
    values = unreduced(term.y_true, term.y_pred, term.sample_weight)
    if not len(values.shape):
        raise ValueError(
            "The loss must give a value for each example, so it may not reduce over axis 0. "
            f"Received: loss={term.loss.name!r}"
        )
    total = sum_rows(values) * (1 if term.weight is None else term.weight)
    if term.loss.reduction in (None, "none", "sum"):
        return total, None

    def ones(y_true: Tensor, y_pred: Tensor) -> Tensor:
        raw = term.loss.call(y_true, y_pred)
        return with_mask(ops.ones_like(raw), get_mask(raw))

    # What a mean divides by is the same loss of all ones, with Keras's masks applied.
    unreduced.call = ones
    weight = term.sample_weight if term.loss.reduction == "mean_with_sample_weight" else None
    counts = keras.Loss.__call__(unreduced, term.y_true, term.y_pred, weight)
    return total, sum_rows(counts)
