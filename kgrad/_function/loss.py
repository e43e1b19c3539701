"""The loss that `fit` minimises: all of a batch's, and each example's own share."""

import contextlib
import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import keras
from keras import ops, tree

from kgrad._analysis.cache import Cache, function_key
from kgrad._analysis.samples import PROBE_ROWS, sample_rows
from kgrad._analysis.verdicts import Head, Rows, Verdict, require_own_rows
from kgrad._backend import Tensor, native
from kgrad._backend.keras_internals import (
    REGULARIZATION_LOSSES,
    LossTerm,
    compiled_loss,
    compiled_loss_arguments,
    compiled_loss_terms,
    from_logits,
    shallow_copy,
    takes_logits,
)
from kgrad._backend.keras_scopes import Scope
from kgrad._core.calling import trains_in_fit
from kgrad._core.linearization import Linearization
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.passes import Tap
from kgrad._core.plain_layers import suitable_kernels
from kgrad._core.protocols import Adds, SharesPass
from kgrad._core.structures import floats_of, layout_of, present_leaves, to_tensors, widened
from kgrad._core.taps import tapped
from kgrad._core.tensors import at_least_float32, is_float, sum_rows
from kgrad._core.types import LossLike, Structure, TensorFunction
from kgrad._data.arrays import narrowed
from kgrad._data.preprocessing import targets_for
from kgrad._function.model_function import ForwardPass, ModelFunction
from kgrad._structure.inputs import float_dtype
from kgrad._structure.layer_tree import all_layers, unwrap
from kgrad._structure.outputs import per_output
from kgrad._structure.stock import loss_keeps_rows

_CROSS_ENTROPIES = {
    "sigmoid": (keras.losses.binary_crossentropy, keras.losses.binary_focal_crossentropy),
    "softmax": (
        keras.losses.categorical_crossentropy,
        keras.losses.sparse_categorical_crossentropy,
    ),
}
# Beyond this lead of a logit, float32 begins to round away the other classes' probabilities.
_LEAD = 9.0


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
    sharing = model._sharing_pass() if isinstance(model, SharesPass) else contextlib.nullcontext()
    with sharing, suitable_kernels(all_layers(model)):
        y_pred = edit(model(x, training=training and trains_in_fit(model)))
        return _total_of(model, x, y, y_pred, sample_weight, training)


def _total_of(model: keras.Model, *arguments: Structure) -> Tensor:
    return ops.sum(compute_loss(model, *arguments)) * native.replica_count()


def compute_loss(model: keras.Model, *arguments: Structure) -> Tensor:
    """Call the model's `compute_loss`, without the last argument if it takes no `training`."""
    takes_mode = "training" in inspect.signature(model.compute_loss).parameters
    mode = {"training": arguments[-1]} if takes_mode else {}
    return model.compute_loss(*arguments[:-1], **mode)


@dataclasses.dataclass(frozen=True)
class DataLoss:
    """A loss without regularizers. An example's own is that of a batch of that example alone."""

    #: A loss as `compile` takes it, if the user gave one.
    given: LossLike = None
    #: Or else what `compile` made. It is taken once, so that compiling again does not change it.
    compiled: keras.Loss | None = None
    #: The model, if its own `compute_loss` takes the place of the compiled loss.
    owner: keras.Model | None = None
    #: Whether a stock cross-entropy is taken at the logits. On JAX and torch, `fit` clips the
    #: probabilities instead, and so gives a confidently wrong example no gradient.
    is_unclipped: bool = False
    #: Whether such a term keeps its gradient's direction, though not its size, however confident
    #: the logits are.
    is_unsaturated: bool = False
    x: Structure = None
    y: Structure = None
    sample_weight: Structure = None

    @classmethod
    def of(cls, model: keras.Layer, given: LossLike = None) -> Self:
        """The loss that is `given`, or else that of the model as the user passed it."""
        if given is not None:
            return cls(given)
        for owner in (model, unwrap(model, Adds.SAME_OUTPUTS)):
            home = getattr(getattr(owner, "compute_loss", None), "__module__", "keras.")
            if not home.startswith(("keras.", "kgrad.")):
                return cls(compiled=compiled_loss(owner), owner=owner)
            if compiled_loss(owner) is not None:
                return cls(compiled=compiled_loss(owner))
        raise ValueError(f"Model '{model.name}' has no loss. Compile it with one, or pass `loss`.")

    def on(self, x: Structure, y: Structure, sample_weight: Structure) -> Self:
        """The same loss for this batch. Only a model's own `compute_loss` reads `x`."""
        return dataclasses.replace(self, x=x, y=y, sample_weight=sample_weight)

    def key(self, model: keras.Layer) -> Hashable | None:
        """Identifies what the loss computes. `None` if that cannot be seen."""
        kinds = self.given is None, self.owner is None, self.is_unclipped
        return function_key((*kinds, self._arguments), model)

    @property
    def is_stock(self) -> bool:
        """Whether it is made of Keras's own losses, which treat each row apart."""
        return self.owner is None and all(map(loss_keeps_rows, present_leaves(self._arguments[0])))

    def rows(self, function: ModelFunction) -> Verdict[Rows]:
        """What an example's loss depends on, given the outputs. `y` may be arrays or tensors."""
        if self.is_stock:
            return Verdict(Rows.INDEPENDENT, "the loss is a stock one")
        code, analysis = self.key(function.model), function.analysis
        key = DataLoss, function.key, code, layout_of([self.y, self.sample_weight])
        store = (Cache() if code is None else function.cache).conclusions
        return store.get(key, lambda: self._probe(function, analysis.fixed_rows or PROBE_ROWS))

    def per_example(
        self, function: ModelFunction, outputs: Structure, heads: Sequence[Head] = ()
    ) -> Tensor:
        """Each example's loss, summed over the outputs or of the one that `output` names."""
        return sum(
            values if counts is None else ops.divide_no_nan(values, counts)
            for values, counts in self.fractions(function, outputs, heads)
        )

    def fractions(
        self, function: ModelFunction, outputs: Structure, heads: Sequence[Head] = ()
    ) -> list[tuple[Tensor, Tensor | None]]:
        """The `fraction_of` each term of the loss. Only one that `is_unclipped` needs `heads`."""
        output = function.selection.output
        if self.owner is not None and output is not None:
            raise ValueError(
                f"Model '{self.owner.name}' has its own `compute_loss`, which cannot be split by "
                f"output. Pass `loss`, or leave `output` out. Received: output={output!r}"
            )
        if self.owner is not None:
            ones = ops.ones_like(sum_rows(at_least_float32(floats_of(outputs)[0])))
            return [(self._own_loss(outputs) * ones / ops.sum(ones), None)]
        terms = self._terms(function, outputs)
        if output is not None:
            chosen = tree.flatten(outputs)[function.output_position(outputs)]
            terms = [t for t in terms if any(leaf is chosen for leaf in tree.flatten(t.y_pred))]
        if not terms:
            raise ValueError(
                "The output that `output` names has no loss. Name one that has, or leave the "
                f"argument out. Received: output={output!r}"
            )
        for term in terms if self.is_stock else ():
            _require_targets_by_row(term)
        if self.is_unclipped:
            by_output = dict(zip(map(id, tree.flatten(outputs)), heads))
            terms = [_at_logits(term, by_output.get(id(term.y_pred), Head())) for term in terms]
        return list(map(fraction_of, map(_unsaturated, terms) if self.is_unsaturated else terms))

    def with_own_logits(self, function: ModelFunction, run: ForwardPass) -> ForwardPass:
        """`run`, keeping only the logits that a cross-entropy reads in place of an output."""
        is_known = self.given is not None or self.compiled is not None
        names = {
            id(t.y_pred): _names_of(t.loss)
            for t in (self._terms(function, run.outputs) if is_known else ())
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
        require_own_rows(self.rows(function), "The gradient of the loss")
        gradients = linearized.plain_pull([ops.ones_like(linearized.y)])
        return list(itertools.compress(zip(floats_of(sources), gradients), linearized.connected))

    @property
    def _arguments(self) -> tuple[LossLike, Any]:
        """The `loss` and `loss_weights`."""
        return (
            (self.given, None) if self.compiled is None else compiled_loss_arguments(self.compiled)
        )

    def _probe(self, function: ModelFunction, rows: int) -> Verdict[Rows]:
        targets = sample_rows([self.y, self.sample_weight], rows)
        targets = narrowed(targets, float_dtype(function.model))

        def losses(arguments: Structure) -> Structure:
            outputs, loss = arguments[0], self.on(*arguments[1:])
            if self.owner is None:
                return loss.per_example(function, outputs)
            # It gives one number for the batch, so its gradient must show what a row depends on.
            linearized = Linearization(lambda value: (loss._own_loss(value), None), outputs)
            return linearized.plain_pull([ops.ones_like(linearized.y)])

        def arguments(x: Structure) -> Structure:
            data = targets_for(function.model, x, *to_tensors(targets))
            return widened(function.run(x).outputs), None if self.owner is None else x, *data

        return function.analysis.probe_function(losses, "the loss", arguments, has_labels=True)

    def _own_loss(self, outputs: Structure) -> Tensor:
        """What `compute_loss` gives, without the regularizers and `add_loss` terms."""

        def compiled_terms(_: Callable[..., Tensor], args: Sequence[Any]) -> Tensor:
            # Keras's own call would make variables for its metrics, which a trace cannot.
            return sum(term.value() for term in compiled_loss_terms(self.compiled, *args))

        taps = [Tap(self.owner, REGULARIZATION_LOSSES, lambda *_: [], around=True)]
        if self.compiled is not None:
            taps.append(Tap(self.compiled, "call", compiled_terms, around=True))
        with Scope(), tapped(taps):
            return _total_of(self.owner, self.x, self.y, outputs, self.sample_weight, False)

    def _terms(self, function: ModelFunction, outputs: Structure) -> list[LossTerm]:
        if self.y is None or (self.given is None and self.compiled is None):
            raise ValueError(
                "The gradient of the loss needs targets and a loss. Compile the model with one, or "
                "pass it, as in `penalty(model, x, y, loss=...)`."
            )
        if self.compiled is not None:
            return compiled_loss_terms(self.compiled, self.y, outputs, self.sample_weight)
        y, losses, weights = (
            per_output(function.model, outputs, each)
            for each in (self.y, self.given, self.sample_weight)
        )
        return [
            LossTerm(_as_loss(loss), None, y_true, y_pred, weight)
            for loss, y_true, y_pred, weight in zip(losses, y, tree.flatten(outputs), weights)
            if loss is not None
        ]


def loss_sources(run: ForwardPass) -> list[Tensor]:
    """Each output, or its logits as Keras's cross-entropies take them: probabilities saturate."""
    return [
        head.logits if _has_logits(head) else y
        for y, head in zip(tree.flatten(run.outputs), run.heads)
    ]


def outputs_from(run: ForwardPass, sources: list[Tensor]) -> Structure:
    """The outputs of `run`, had its `loss_sources` been these."""
    outputs = [
        with_mask(head.activate(value) if _has_logits(head) else value, get_mask(y))
        if is_float(y)
        else y
        for value, y, head in zip(sources, tree.flatten(run.outputs), run.heads)
    ]
    return tree.pack_sequence_as(run.outputs, outputs)


def _has_logits(head: Head) -> bool:
    return head.logits is not None and not head.is_overridden


def _at_logits(term: LossTerm, head: Head) -> LossTerm:
    """The same term from the logits, if it is the stock cross-entropy of that head."""
    fn = getattr(term.loss, "fn", None)
    if not _has_logits(head) or head.axis != -1 or fn not in _CROSS_ENTROPIES[head.kind]:
        return term
    logits = with_mask(ops.multiply(head.logits, 1), get_mask(term.y_pred))
    return term._replace(loss=from_logits(term.loss), y_pred=logits)


def _unsaturated(term: LossTerm) -> LossTerm:
    """A stock cross-entropy of logits, with the leading one moved to within `_LEAD` of the next."""
    fn = getattr(term.loss, "fn", None)
    kind = next((kind for kind, functions in _CROSS_ENTROPIES.items() if fn in functions), None)
    if kind is None or not takes_logits(term.loss):
        return term
    z = at_least_float32(term.y_pred)
    if kind == "sigmoid":
        moved = ops.clip(z, -_LEAD, _LEAD)
    else:
        axis = getattr(term.loss, "axis", -1)
        is_top = ops.cumsum(ops.ones_like(z, "int32"), axis) - 1 == ops.argmax(z, axis, True)
        moved = ops.minimum(z, ops.max(ops.where(is_top, -math.inf, z), axis, True) + _LEAD)
    logits = ops.stop_gradient(moved) + (z - ops.stop_gradient(z))
    return term._replace(y_pred=with_mask(logits, get_mask(term.y_pred)))


class _FunctionLoss(keras.Loss):
    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        # The name becomes a TensorFlow scope, which cannot be "<lambda>" or start with "_".
        super().__init__(name=getattr(function, "__name__", "loss").strip("<>_") or "loss")
        # These are named as in Keras's own wrapper, so that `from_logits` works on both.
        self.fn, self._fn_kwargs = function, dict[str, Any]()

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        # As `compile` does for a function: line up a last axis of size one.
        if len(y_pred.shape) == 1:
            y_pred = y_pred[:, None]
        if len(y_true.shape) == len(y_pred.shape) - 1 and y_pred.shape[-1] == 1:
            y_true = y_true[..., None]
        return self.fn(y_true, y_pred, **self._fn_kwargs)


def _as_loss(loss: LossLike) -> keras.Loss:
    loss = keras.losses.get(loss)
    return loss if isinstance(loss, keras.Loss) else _FunctionLoss(loss)


def _names_of(loss: keras.Loss) -> str:
    return f"{type(loss)} {getattr(loss, 'fn', '')} {loss.name}".lower()


def _require_targets_by_row(term: LossTerm) -> None:
    """Raise if broadcasting would line the rows of the targets up with another axis."""
    shapes = [tuple(each.shape) for each in tree.flatten([term.y_true, term.y_pred])]
    short, long = min(shapes, key=len), max(shapes, key=len)
    is_aligned = len(short) == len(long) or (len(short) + 1 == len(long) and long[-1] == 1)
    if not is_aligned and "sparse" not in _names_of(term.loss):
        raise ValueError(
            f"For the loss '{term.loss.name}', a row of `y` must have the axes of a row of the "
            f"output, {shapes[-1][1:]}. Reshape `y`, or use a sparse loss for class labels. "
            f"Received rows of shape: {shapes[0][1:]}"
        )


def _weight_of(term: LossTerm) -> float:
    return 1 if term.weight is None else term.weight


def fraction_of(term: LossTerm) -> tuple[Tensor, Tensor | None]:
    """Each row's part of the term's numerator, and of its denominator if the term is a mean."""
    unreduced = shallow_copy(term.loss)
    unreduced.reduction = None
    values = unreduced(term.y_true, term.y_pred, term.sample_weight)
    if not len(values.shape):
        raise ValueError(
            "The loss must give a value for each example, so it may not reduce over axis 0. "
            f"Received: loss={term.loss.name!r}"
        )
    total = sum_rows(values) * _weight_of(term)
    if term.loss.reduction in (None, "none", "sum"):
        return total, None

    def ones(y_true: Tensor, y_pred: Tensor) -> Tensor:
        raw = term.loss.call(y_true, y_pred)
        return with_mask(ops.ones_like(raw), get_mask(raw))

    # The denominator is the same loss with every value set to one, under Keras's masks.
    unreduced.call = ones
    weight = term.sample_weight if term.loss.reduction == "mean_with_sample_weight" else None
    counts = keras.Loss.__call__(unreduced, term.y_true, term.y_pred, weight)
    return total, sum_rows(counts)
