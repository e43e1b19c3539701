"""What a penalty can ask of the forward pass."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from keras import ops, tree

from kgrad._analysis.verdicts import require_own_rows
from kgrad._backend import Tensor, native, steps
from kgrad._backend.keras_scopes import Scope, current_values
from kgrad._core.lazy import lazy
from kgrad._core.linearization import Linearization
from kgrad._core.masks import get_mask, stopped
from kgrad._core.state import isolated
from kgrad._core.structures import (
    describe,
    float_positions,
    floats_of,
    leaf_names,
    leaves_of,
    match_leaves,
    replace_leaves,
)
from kgrad._core.taps import tapped
from kgrad._core.tensors import (
    as_matrix,
    dtype_of,
    example_size,
    is_float,
    shapes_agree,
    split_axis,
)
from kgrad._core.types import Structure
from kgrad._function.interception import in_place_of
from kgrad._function.loss import DataLoss
from kgrad._function.model_function import ForwardPass, ModelFunction
from kgrad._function.padding import Padding
from kgrad._operators.function_at_point import conform
from kgrad._operators.matrices import CHUNK
from kgrad._structure.layer_tree import uses_dtype
from kgrad.regularizers._shared_pass import SharedPass
from kgrad.regularizers._weighting import RowWeights


class Context:
    """One penalty's view of a batch. Every result can be differentiated.

    Gradients have the structure of `inputs`, with `None` for a leaf that has no derivative.

    Attributes:
        inputs: The model's inputs, or what `wrt` names.
    """

    def __init__(
        self, shared: SharedPass, function: ModelFunction, loss: DataLoss, weights: RowWeights
    ) -> None:
        self._shared, self._function, self._loss, self._weights = shared, function, loss, weights
        position = None if function.wrt is None else function.input_position(shared.x)
        self.inputs = shared.point if position is None else leaves_of(shared.point)[position]
        floats = float_positions(shared.point)
        #: Which raw gradients are this penalty's.
        self._mine = [index for index, at in enumerate(floats) if position in (None, at)]
        chosen = function.selection
        self._key: Any = (chosen.target.setting, chosen.output, chosen.logits, position)

    @property
    def outputs(self) -> Tensor:
        """The output that `output` and `logits` name, narrowed by `target` if there is one."""
        return self._selection[0]

    @property
    def targets(self) -> Structure:
        """The batch's labels, or `None` if it has none."""
        return self._loss.y

    def call(self, inputs: Structure) -> Tensor:
        """`outputs` at other `inputs`, in inference mode, with the data's masks and no effects."""
        y, head = self._function.pick(self._run_at(inputs))
        target = self._function.target
        return y if target.kind == "default" else target.select(y, head)

    def loss(self, inputs: Structure) -> Tensor:
        """Each example's own data loss at other `inputs`, from a pass like that of `call`."""
        return self._loss_at(inputs)

    def _loss_at(self, inputs: Structure, is_unsaturated: bool = False) -> Tensor:
        loss = dataclasses.replace(
            self._loss,
            sample_weight=self._weights.for_value,
            is_unclipped=is_unsaturated,
            is_unsaturated=is_unsaturated,
        )
        run = self._run_at(inputs)
        values = loss.per_example(self._function, run.outputs, run.heads)
        plain = dataclasses.replace(loss, is_unclipped=False, is_unsaturated=False)
        require_own_rows(plain.rows(self._function), "Each example's loss")
        return values

    def gradient(self) -> Structure:
        """The gradient of the target, with the default that `kgrad.gradient` has."""
        return self._like_inputs(self._shared.finish(self._raw_gradient()))

    def pullback(self, upstream: Structure) -> Structure:
        """The gradient of `sum(upstream * outputs)`."""
        (upstream,) = conform("upstream", upstream, self.outputs, "`outputs`")
        return self._like_inputs(self._shared.finish(self._raw_pull(upstream)))

    def jacobian(self) -> Structure:
        """The Jacobian of `outputs` for each example, `(batch, *out, *in)`."""
        matrix = ops.transpose(self._shared.finish(self._raw_jacobian()), (1, 0, 2))
        return self._like_inputs(split_axis(matrix, 1, [self.outputs])[0])

    def loss_gradient(self) -> Structure:
        """The gradient of each example's own data loss."""
        return self._like_inputs(self._shared.finish(self._raw_loss_gradient()))

    def _run_at(self, inputs: Structure) -> ForwardPass:
        given = match_leaves("inputs", inputs, self.inputs, "`context.inputs`")
        leaves = [
            _in_place_of(old, new) if is_float(old) else old
            for old, new in zip(leaves_of(self.inputs), given)
        ]
        with self._function.analysis.inferring(), isolated(self._shared.state):
            _, run = self._function.open(self._shared.x, False, known=self.inputs)
            with tapped(Padding(self._function, self._shared.x).taps(1)):
                return run(tree.pack_sequence_as(self.inputs, leaves))

    @lazy
    def _selection(self) -> tuple[Tensor, Callable[[Tensor], list[tuple[Tensor, Tensor]]]]:
        """`outputs`, and how an upstream for them reaches the model's output."""
        target = self._function.target
        y, head = self._function.pick(self._shared.run)
        position = self._function.output_position(self._shared.run.outputs)
        weigh = functools.partial(
            self._weights.scale, y, get_mask(leaves_of(self._shared.run.outputs)[position])
        )
        if target.kind == "default":
            return y, lambda upstream: [(y, weigh(upstream))]
        narrow = Linearization(lambda value: (target.select(value, head), None), y)
        return narrow.y, lambda upstream: [(y, weigh(narrow.plain_pull([upstream])[0]))]

    def _output_size(self) -> int:
        return example_size([self.outputs])

    def _raw(self, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
        raws = self._shared.pull(pairs)
        reached = list(self._shared.connected.values())
        if not any(reached[index] for index in self._mine):
            raise self._function.no_derivative(self._shared.x)
        self._shared.once((self._key, "reached"), lambda: reached)
        return as_matrix([raws[index] for index in self._mine])

    def _raw_pull(self, upstream: Tensor) -> Tensor:
        return self._raw(self._selection[1](upstream))

    def _raw_gradient(self) -> Tensor:
        def make() -> Tensor:
            target, chosen = self._function.target, None
            if target.kind == "default":
                y, head = self._function.pick(self._shared.run)
                self._function.warn_if_logits_are_summed(y, head)
                chosen = target.choose(y, head)
            return self._raw_pull(ops.ones_like(self.outputs) if chosen is None else chosen)

        return self._shared.once((self._key, "gradient"), make)

    def _raw_stack(self, count: int, row: Callable[[Tensor], Tensor]) -> Tensor:
        """The raw gradients for `count` upstreams, `(count, batch, raw)`.

        `row` takes a one-hot vector that picks an upstream, and returns that as `(batch, outputs)`.
        """
        self._function.require_own_rows("The Jacobian in a penalty")
        zeros = ops.zeros_like(as_matrix([self.outputs]))

        def pull(index: Tensor) -> Tensor:
            one_hot = ops.cast(ops.arange(count, dtype="int32") == index, zeros.dtype)
            return self._raw_pull(split_axis(zeros + row(one_hot), 1, [self.outputs])[0])

        return native.map_range(pull, count, CHUNK)

    def _raw_jacobian(self) -> Tensor:
        return self._shared.once(
            (self._key, "jacobian"), lambda: self._raw_stack(self._output_size(), lambda row: row)
        )

    def _raw_loss_gradient(self) -> Tensor:
        return self._shared.once(
            (self._key, "loss"),
            lambda: self._raw(self._loss.upstreams(self._function, self._shared.run)),
        )

    def _like_inputs(self, matrix: Tensor) -> Structure:
        pieces = split_axis(matrix, len(matrix.shape) - 1, floats_of(self.inputs))
        reached = self._shared.once((self._key, "reached"), list)
        kept = [piece if reached[index] else None for index, piece in zip(self._mine, pieces)]
        blank = tree.map_structure(lambda _: None, self.inputs)
        return replace_leaves(blank, float_positions(self.inputs), kept)


def _in_place_of(old: Tensor, new: Any) -> Tensor:
    new = ops.convert_to_tensor(new, None if ops.is_tensor(new) else dtype_of(old))
    if not shapes_agree(tuple(new.shape), tuple(old.shape)):
        raise ValueError(
            f"`inputs` must have the shape of `context.inputs`, {tuple(old.shape)}. "
            f"Received: {describe(new)}"
        )
    return in_place_of(old, new)


def loss_slopes(context: Context, inputs: Structure) -> list[Tensor | None]:
    """For each float leaf of `inputs`, the direction in which each example's loss rises most."""
    function = context._function
    rows = function._replace(spans_outputs=True).output_rows()
    require_own_rows(rows, "The gradient of each example's loss")
    # Without this, JAX would differentiate the backward pass, and might refuse to.
    weights = [] if steps.watches_variables else function.model.trainable_weights
    fixed = Scope(zip(weights, map(ops.stop_gradient, current_values(weights))))
    with native.not_recording(), fixed:
        linearized = Linearization(
            lambda point: (context._loss_at(point, is_unsaturated=True), None),
            tree.map_structure(stopped, inputs),
            half=uses_dtype(function.model, "float16"),
            no_path=lambda: function.no_derivative(context._shared.x),
        )
        slopes = linearized.pull([ops.ones_like(linearized.y)])
    return [ops.stop_gradient(s) if on else None for s, on in zip(slopes, linearized.connected)]


def gradient_squares(context: Context) -> Tensor:
    """`|gradient|^2` for each example, over all of the inputs."""
    return context._shared.squares(context._raw_gradient()[None])


def loss_gradient_squares(context: Context) -> Tensor:
    return context._shared.squares(context._raw_loss_gradient()[None])


def jacobian_squares(context: Context, *, centered: bool, probes: Tensor | None) -> Tensor:
    """`|J|^2` for each example; if `centered`, after taking the mean row off each row.

    `probes`, of shape `(n, batch, outputs)` and unit covariance, give an estimate instead.
    """
    shared = context._shared
    if probes is None:
        return shared.squares(context._raw_jacobian(), centered=centered)
    shared.trace.require_linear("An estimate from probes", "Leave `num_probes` out.")
    if centered:
        probes = probes - ops.mean(probes, axis=-1, keepdims=True)
    count = probes.shape[0]
    raw = context._raw_stack(count, lambda one_hot: ops.tensordot(one_hot, probes, 1))
    return shared.squares(raw) / count


def require_one_per_example(values: Structure, context: Context, owner: str) -> None:
    rows = floats_of(context.inputs)[0].shape[0]
    shape = tuple(getattr(values, "shape", ()))
    if len(shape) != 1 or len({shape[0], rows} - {None}) > 1:
        raise ValueError(
            f"`{owner}.per_example` must return one value per example, shape ({rows},); sum over "
            f"the other axes. Received: {describe(values)}"
        )


def input_gradients(context: Context) -> dict[str, Tensor]:
    """The gradient by name, for each leaf of `inputs` that has one."""
    leaves = leaves_of(context.gradient())
    names = context._function.point_names(context._shared.x)
    names = names if len(names) == len(leaves) else leaf_names(context.inputs, names[0])
    return {name: leaf for name, leaf in zip(names, leaves) if leaf is not None}
