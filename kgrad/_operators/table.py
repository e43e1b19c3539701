"""The derivatives that kgrad has. Queries, `kgrad.ops`, `Derivatives` and `export` read this."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from kgrad._core.structures import floats_of
from kgrad._core.tensors import example_size
from kgrad._core.types import Structure
from kgrad._operators import matrices
from kgrad._operators.columns import resolve_along, resolve_columns
from kgrad._operators.dense_chain import DenseChain
from kgrad._operators.formulas import FirstOrder, Options, SecondOrder
from kgrad._operators.function_at_point import FunctionAtPoint
from kgrad._operators.matrices import require_rows
from kgrad._operators.partials import partial_derivatives


@dataclasses.dataclass(frozen=True)
class Operator:
    #: A method of `FirstOrder`, or of `SecondOrder` if it is `of_jacobian`.
    formula: Callable[[Any, Options], Structure]
    #: The entries of one example's result, from those of its outputs and inputs.
    size: Callable[[int, int], int]
    #: The number of passes that run side by side for one example, from the same two sizes.
    width: Callable[[int, int], int] = lambda outputs, inputs: 1
    of_jacobian: bool = False
    #: Whether it is zero wherever the function is piecewise linear.
    second_order: bool = False
    #: Whether it is of one number for each row, so that the outputs are summed.
    sums: bool = False
    #: Whether the first axis must be the batch.
    per_example: bool = False
    #: The name of the argument, shaped like the input, that it cannot do without.
    direction: str | None = None
    #: "point" or "output": what the result is shaped like, and so takes the mask of.
    shaped_like: str | None = None


# They are computed in this order, so that the divergence can reuse the Jacobian.
OPERATORS = {
    "value": Operator(FirstOrder.value, size=lambda outputs, inputs: outputs),
    "gradient": Operator(
        FirstOrder.gradient, size=lambda outputs, inputs: inputs, sums=True, shaped_like="point"
    ),
    "jacobian": Operator(
        FirstOrder.jacobian,
        size=lambda outputs, inputs: outputs * inputs,
        width=lambda outputs, inputs: min(outputs, 2 * inputs, matrices.CHUNK),
        per_example=True,
    ),
    "hessian": Operator(
        SecondOrder.hessian,
        size=lambda outputs, inputs: outputs * inputs**2,
        width=lambda outputs, inputs: 2 * outputs * min(inputs, matrices.CHUNK),
        of_jacobian=True,
        second_order=True,
        per_example=True,
    ),
    "laplacian": Operator(
        SecondOrder.laplacian,
        size=lambda outputs, inputs: outputs,
        width=lambda outputs, inputs: 2 * outputs * min(inputs, matrices.CHUNK),
        of_jacobian=True,
        second_order=True,
        per_example=True,
        shaped_like="output",
    ),
    "divergence": Operator(
        FirstOrder.divergence,
        size=lambda outputs, inputs: 1,
        width=lambda outputs, inputs: min(outputs, matrices.CHUNK),
        per_example=True,
    ),
    "jvp": Operator(
        FirstOrder.jvp,
        size=lambda outputs, inputs: outputs,
        width=lambda outputs, inputs: 2,
        direction="tangent",
        shaped_like="output",
    ),
    "hvp": Operator(
        FirstOrder.hvp,
        size=lambda outputs, inputs: inputs,
        width=lambda outputs, inputs: 2,
        second_order=True,
        sums=True,
        direction="vector",
        shaped_like="point",
    ),
}
_NO_OPTIONS = Options()


def derive(
    subject: FunctionAtPoint, names: Collection[str], options: Options = _NO_OPTIONS
) -> dict[str, Structure]:
    """The derivatives with these names, from one shared pass."""
    if options.partials:
        return _with_partials(subject, names, options)
    asked = {name: operator for name, operator in OPERATORS.items() if name in names}
    if any(operator.per_example for operator in asked.values()):
        require_rows(floats_of(subject.x), "`x`")
    if DenseChain.serves(names) and (chain := subject.chain()):
        return chain.derivatives(
            subject.x,
            names,
            resolve_columns(options.columns.get("laplacian"), example_size(floats_of(subject.x))),
        )

    for name in [name for name, operator in asked.items() if operator.per_example][:1]:
        subject.require_own_rows(f"The {name}")

    def apply(source: FirstOrder | SecondOrder) -> dict[str, Structure]:
        return {
            name: operator.formula(source, options)
            for name, operator in asked.items()
            if operator.of_jacobian == isinstance(source, SecondOrder)
        }

    if not any(operator.of_jacobian for operator in asked.values()):
        return apply(FirstOrder(subject))
    second_order = SecondOrder(subject, alongside=apply)
    return second_order.first_order_results | apply(second_order)


def _with_partials(
    subject: FunctionAtPoint, names: Collection[str], options: Options
) -> dict[str, Structure]:
    def innermost(inner: FunctionAtPoint) -> dict[str, Structure]:
        if {*names} <= {"value"}:
            return {"value": inner.f(inner.x)[0]}
        return derive(inner, {"value", *names}, dataclasses.replace(options, partials={}))

    require_rows(floats_of(subject.x), "`x`")
    subject.require_own_rows("A partial derivative")
    partials = {name: resolve_along(along, subject.x) for name, along in options.partials.items()}
    return partial_derivatives(subject, partials, innermost)
