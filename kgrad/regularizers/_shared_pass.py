"""One forward pass of a model, which every penalty with the same `wrt` differentiates."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from keras import ops

from kgrad._analysis.verdicts import Head
from kgrad._backend import Tensor, native
from kgrad._backend.keras_internals import own_weights
from kgrad._core.linearization import Linearization
from kgrad._core.passes import tracing
from kgrad._core.structures import float_positions, floats_of, leaves_of
from kgrad._core.tensors import as_matrix, flat_matmul, is_float
from kgrad._core.types import Structure
from kgrad._function.model_function import ForwardPass, ModelFunction
from kgrad._operators.leading_affine import LeadingAffine
from kgrad._rules.decorator import custom_gradient
from kgrad._structure.layer_tree import all_layers, uses_dtype

_TYPICAL_BATCH = 128


class SharedPass:
    """Linearises `function` at its inner layer if `wrt` names one, else at all of its inputs.

    Pulls end in "raw" gradients, a `(batch, entries)` matrix per float leaf of `point`. When the
    model begins with a narrowing dense layer they stop short of it.
    """

    def __init__(self, function: ModelFunction, x: Structure, training: bool) -> None:
        self.x = x
        #: The moving statistics and other state that this pass starts from.
        self.state = [
            (variable, native.read(variable))
            for layer in all_layers(function.model)
            for variable in own_weights(layer)[1]
        ]
        #: The leaves of what the model's `call` returned with this pass, if that was noted.
        self.outputs_of_call: list[Tensor] = []
        self._memo: dict[Hashable, Any] = {}
        self._kernel = None
        run: Callable[[Any], ForwardPass]
        at_inputs = function.starts_at_inputs(x)
        if not at_inputs:
            self.point, run = function.open(x, training)
        else:
            self.point, run = (
                x,
                function.guarded(functools.partial(function.run, training=training)),
            )
        if not floats_of(self.point):
            raise function.no_derivative(x)
        start = self.point
        split = LeadingAffine.of(function.model, x) if at_inputs else None
        kernel = split.kernel if split else None
        if split and kernel is not None and kernel.shape[1] < kernel.shape[0]:
            self._kernel, start = kernel, split.affine(x)
            run = function.guarded(lambda z: function.watch(lambda: split.rest(z, training)))

        heads: list[Head] = []

        def forward(value: Structure) -> tuple[Any, None]:
            result = run(value)
            heads.extend(head._replace(logits=None) for head in result.heads)
            return (result.outputs, [head.logits for head in result.heads]), None

        half = uses_dtype(function.model, "float16")
        with tracing(orders=1):  # Training differentiates the gradients once more.
            self._linearized = Linearization(forward, start, half=half)
        self.trace = self._linearized.trace
        outputs, logits = self._linearized.y
        self.run = ForwardPass(outputs, [head._replace(logits=z) for head, z in zip(heads, logits)])

    @property
    def connected(self) -> dict[int, bool]:
        """By position among the leaves of `point`, whether the last pull reached that leaf."""
        return dict(zip(float_positions(self.point), self._linearized.connected))

    def once(self, key: Hashable, make: Callable[[], Any]) -> Structure:
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def pull(self, pairs: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
        """Pull back `(tensor of run, upstream)` pairs to raw gradients."""
        upstreams: list[Tensor | None] = [None] * len(self._linearized.outputs)
        leaves = [leaf for leaf in leaves_of(self._linearized.y) if is_float(leaf)]
        for tensor, upstream in pairs:
            at = next(position for position, leaf in enumerate(leaves) if leaf is tensor)
            upstreams[at] = upstream if upstreams[at] is None else upstreams[at] + upstream
        return [as_matrix([gradient]) for gradient in self._linearized.pull(upstreams)]

    def finish(self, raw: Tensor) -> Tensor:
        """Take raw gradients, with any leading axes, the rest of the way."""
        return raw if self._kernel is None else flat_matmul(raw, ops.transpose(self._kernel))

    def squares(self, raw: Tensor, *, centered: bool = False) -> Tensor:
        """For each row, the sum of the squares of `finish(raw)`, which is `(pulls, batch, raw)`.

        If `centered`, the mean over the pulls is taken off first.
        """
        if self._kernel is not None:
            kernel, (inputs, units) = self._kernel, self._kernel.shape
            rows = raw.shape[1] if isinstance(raw.shape[1], int) else _TYPICAL_BATCH
            # Forming W'W costs inputs * units^2, and saves (inputs - units) * units for each pull.
            if raw.shape[0] * rows * (inputs - units) > inputs * units:
                gram = self.once("gram", lambda: ops.matmul(ops.transpose(kernel), kernel))
                return _quadratic_form(raw, gram, centered)
        return _quadratic_form(self.finish(raw), None, centered)


@custom_gradient
def _quadratic_form(rows: Tensor, gram: Tensor | None, centered: bool) -> tuple[Tensor, Any]:
    """The sum of `r G r'` over `rows`. Its rule reuses a product that autodiff would redo."""
    rows = rows - ops.mean(rows, axis=0, keepdims=True) if centered else rows
    product = rows if gram is None else flat_matmul(rows, gram)

    def grad(upstream: Tensor) -> Structure:
        # G is symmetric, and centering what is already centred changes nothing.
        of_rows = product * (2 * upstream[:, None])
        if gram is None:
            return of_rows
        flat, weighted = (
            ops.reshape(r, (-1, gram.shape[0])) for r in (rows, rows * upstream[:, None])
        )
        return of_rows, ops.matmul(ops.transpose(weighted), flat)

    return ops.sum(ops.sum(product * rows, axis=2), axis=0), grad
