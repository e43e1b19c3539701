"""Derivatives along one direction. They take any shape, scalars too."""

import dataclasses

from kgrad._backend import native
from kgrad._core.types import Structure, TensorFunction
from kgrad._operators.auxiliary import Carrier, split_aux
from kgrad._operators.formulas import FirstOrder, Options
from kgrad._operators.function_at_point import FunctionAtPoint, conform
from kgrad._operators.table import derive


@native.untraced
def gradient(f: TensorFunction, x: Structure, upstream: Structure = None) -> Structure:
    """The gradient of `sum(upstream * f(x))`.

    Use it inside a layer, a loss or a step. The result can be differentiated again.

    Args:
        f: A function of one argument, or a model.
        x: A tensor, or a nested structure of them. Integer leaves beside floats get `None`.
        upstream: Like `f(x)`; ones by default. torch calls it `grad_outputs`.

    Returns:
        Tensors in the structure of `x`.

    Raises:
        ValueError: If `f(x)` does not depend differentiably on `x`.

    Examples:
        >>> ops.convert_to_numpy(kgrad.ops.gradient(lambda x: x * x, 3.0)).item()
        6.0
    """
    return derive(FunctionAtPoint.of_function(f, x), ["gradient"], Options(upstream))["gradient"]


@native.untraced
def value_and_gradient(
    f: TensorFunction, x: Structure, upstream: Structure = None, *, has_aux: bool = False
) -> tuple[Structure, Structure]:
    """`f(x)` and its `gradient`, from one forward pass.

    Args:
        f: A function of one argument, or a model.
        x: A tensor, or a nested structure of them. Integer leaves beside floats get `None`.
        upstream: Like `f(x)`; ones by default.
        has_aux: Whether `f` returns `(y, aux)`, where `aux` is anything else.

    Returns:
        The pair `(y, gradient)`, or `((y, aux), gradient)`.

    Examples:
        >>> pair = kgrad.ops.value_and_gradient(lambda x: x * x, 3.0)
        >>> [ops.convert_to_numpy(each).item() for each in pair]
        [9.0, 6.0]
    """
    subject = FunctionAtPoint.of_function(f, x)
    if not has_aux:
        results = derive(subject, ["value", "gradient"], Options(upstream))
        return results["value"], results["gradient"]
    carrier = Carrier()

    def with_tensors(point: Structure) -> tuple[Structure, Structure]:
        y, aux = split_aux(subject.f(point)[0])
        return y, carrier.tensors_of(aux)

    first = FirstOrder(dataclasses.replace(subject, f=with_tensors))
    y = first.linearized.y
    gradient = first.gradient(Options(1.0 if upstream is None else upstream))
    return (y, carrier.rebuilt(first.linearized.aux)), gradient


@native.untraced
def vjp(f: TensorFunction, x: Structure) -> tuple[Structure, TensorFunction]:
    """`f(x)`, and a function that pulls upstreams back through that one pass.

    Use it to take several gradients of one forward pass.

    Args:
        f: A function of one argument, or a model.
        x: A tensor, or a nested structure of them. Integer leaves beside floats get `None`.

    Returns:
        The pair `(y, pullback)`, where `pullback(upstream)` is the `gradient` for that upstream.

    Examples:
        >>> y, pullback = kgrad.ops.vjp(lambda x: x * x, 3.0)
        >>> ops.convert_to_numpy(pullback(0.5)).item()
        3.0
    """
    subject = FunctionAtPoint.of_function(f, x)
    linearized = subject.linearize()

    @native.untraced
    def pullback(upstream: Structure) -> Structure:
        upstreams = conform("upstream", upstream, linearized.y, "`f(x)`")
        return subject.like_x(linearized, linearized.pull(upstreams))

    return linearized.y, pullback


@native.untraced
def jvp(f: TensorFunction, x: Structure, tangent: Structure) -> tuple[Structure, Structure]:
    """`f(x)`, and its rate of change as `x` moves along `tangent`.

    Use it for the effect of one direction on all outputs, without a whole Jacobian.

    Args:
        f: A function of one argument, or a model.
        x: A tensor, or a nested structure of them. Integer leaves beside floats get `None`.
        tangent: Like `x`, or a scalar.

    Returns:
        The pair `(y, dy)`, both in the structure of `f(x)`.

    Raises:
        ValueError: If a rule on the way is declared `linear=False`.

    Examples:
        >>> y, dy = kgrad.ops.jvp(lambda x: x * x, [1.0, 3.0], [1.0, -1.0])
        >>> ops.convert_to_numpy(dy).tolist()
        [2.0, -6.0]
    """
    results = derive(FunctionAtPoint.of_function(f, x), ["value", "jvp"], Options(tangent))
    return results["value"], results["jvp"]


@native.untraced
def hvp(f: TensorFunction, x: Structure, vector: Structure) -> Structure:
    """The Hessian of the summed outputs times `vector`, without forming the Hessian.

    Args:
        f: A function of one argument, or a model.
        x: A tensor, or a nested structure of them. Integer leaves beside floats get `None`.
        vector: Like `x`, or a scalar.

    Returns:
        Tensors in the structure of `x`.

    Raises:
        ValueError: If a rule on the way is declared `linear=False`.

    Examples:
        >>> ops.convert_to_numpy(kgrad.ops.hvp(lambda x: x * x * x, [1.0, 2.0], 1.0)).tolist()
        [6.0, 12.0]
    """
    return derive(FunctionAtPoint.of_function(f, x), ["hvp"], Options(vector))["hvp"]
