"""Each derivative, in terms of the linearizations that they share."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from keras import ops

from kgrad._backend import Tensor
from kgrad._core.lazy import lazy
from kgrad._core.linearization import Linearization, OneWayError
from kgrad._core.structures import floats_of
from kgrad._core.tensors import example_size, split_axis
from kgrad._core.types import Structure
from kgrad._operators.columns import resolve_columns
from kgrad._operators.function_at_point import FunctionAtPoint, conform, default_upstreams
from kgrad._operators.matrices import (
    jacobian_matrix,
    jacobian_trace,
    laplacian_matrix,
    push_by_pulls,
)

NO_HESSIAN = "Its result is the gradient of no function. Use a model without that rule."


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments that only some derivatives take."""

    #: The upstream, tangent or vector.
    direction: Structure = None
    #: By the name of the derivative.
    columns: Mapping[str, Sequence[int] | None] = dataclasses.field(default_factory=dict)
    #: Further results, by name: the columns along which each is differentiated.
    partials: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)


class FirstOrder:
    """One pass of `subject` at `x`, made when it is first needed."""

    def __init__(self, subject: FunctionAtPoint, x: Structure = None) -> None:
        self.subject, self._x = subject, x
        self._matrix: Tensor | None = None

    @lazy
    def linearized(self) -> Linearization:
        return self.subject.linearize(self._x)

    def matrix(self) -> Tensor:
        """The Jacobian, `(batch, outputs, inputs)`."""
        if self._matrix is None:
            self._matrix = jacobian_matrix(self.linearized)
        return self._matrix

    def value(self, _: Options) -> Structure:
        return self.linearized.y

    def gradient(self, options: Options) -> Structure:
        linearized = self.linearized
        if options.direction is None:
            upstreams = default_upstreams(linearized)
        else:
            upstreams = conform("upstream", options.direction, linearized.y, "the output")
        return self.subject.like_x(linearized, linearized.pull(upstreams))

    def jvp(self, options: Options) -> Structure:
        tangents = conform("tangent", options.direction, self.subject.x, "the input")
        try:
            changes = self.linearized.push(tangents)
        except (OneWayError, NotImplementedError):  # A rule may send its upstream to NumPy.
            changes = push_by_pulls(self.linearized, tangents, self.subject.independent_rows())
        return self.linearized.like_y(changes)

    def hvp(self, options: Options) -> Structure:
        inner = []

        def gradients(x: Structure) -> tuple[list[Tensor], None]:
            inner.append(self.subject.linearize(x))
            inner[0].trace.require_linear("A Hessian-vector product", NO_HESSIAN)
            return inner[0].pull(default_upstreams(inner[0])), None

        of_gradient = Linearization(gradients, self.subject.x, half=self.subject.half)
        vectors = conform("vector", options.direction, self.subject.x, "the input")
        return self.subject.like_x(inner[0], of_gradient.pull(vectors))

    def jacobian(self, _: Options) -> Structure:
        return self.blocks(self.matrix(), self.linearized.outputs, self.linearized.inputs)

    def divergence(self, options: Options) -> Tensor:
        given = options.columns.get("divergence")
        columns = (
            None
            if given is None
            else resolve_columns(given, example_size(floats_of(self.subject.x)))
        )
        return jacobian_trace(self.linearized, self._matrix, columns)

    def blocks(self, matrix: Tensor, outputs: list[Tensor], inputs: list[Tensor]) -> Structure:
        """Cut `(batch, outputs, inputs[, inputs])` into the structures of `y` and `x`."""

        def by_input(block: Tensor, remaining: int) -> Structure:
            if not remaining:
                return block
            pieces = split_axis(block, len(block.shape) - remaining, inputs)
            parts = [by_input(piece, remaining - 1) for piece in pieces]
            return self.subject.like_x(self.linearized, parts)

        order = len(matrix.shape) - 2
        return self.linearized.like_y([by_input(b, order) for b in split_axis(matrix, 1, outputs)])


class SecondOrder:
    """A linearization of the Jacobian. `alongside` is called with the first-order pass in it."""

    def __init__(
        self, subject: FunctionAtPoint, alongside: Callable[[FirstOrder], dict[str, Structure]]
    ) -> None:
        if not floats_of(subject.x):
            raise subject.no_path()

        def flat_jacobian(x: Structure) -> tuple[Tensor, Structure]:
            self._inner = FirstOrder(subject, x)
            return self._inner.matrix(), (self._inner.linearized.outputs, alongside(self._inner))

        self._of_jacobian = Linearization(flat_jacobian, subject.x, half=subject.half)
        # Tensors made inside `flat_jacobian` may only leave it as auxiliary values.
        self._outputs, self.first_order_results = self._of_jacobian.aux

    def hessian(self, _: Options) -> Structure:
        matrix = jacobian_matrix(self._of_jacobian)
        matrix = ops.reshape(matrix, (*ops.shape(self._of_jacobian.y), ops.shape(matrix)[-1]))
        return self._inner.blocks(matrix, self._outputs, self._of_jacobian.inputs)

    def laplacian(self, options: Options) -> Structure:
        columns = resolve_columns(
            options.columns.get("laplacian"), example_size(floats_of(self._of_jacobian.x))
        )
        matrix = laplacian_matrix(self._of_jacobian, columns)
        return self._inner.linearized.like_y(split_axis(matrix, 1, self._outputs))
