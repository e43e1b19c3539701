"""Derivatives along one direction. They take any shape, scalars too."""

from collections.abc import Callable
from typing import Any

from kgrad._backend import native
from kgrad.ops._linearization import Linearization
from kgrad.ops._problem import Problem, conform, default_upstreams


@native.untraced
def gradient(f: Callable[[Any], Any], x: Any, upstream: Any = None) -> Any:
    """The gradient of `sum(upstream * f(x))`, in the structure of `x`.

    Args:
        f: A function of one argument, or a model.
        x: A tensor, or a nested structure of them. Integer leaves beside floats get `None`.
        upstream: Like `f(x)`; ones by default. torch calls it `grad_outputs`.

    Example:

    >>> ops.convert_to_numpy(kgrad.ops.gradient(lambda x: x * x, 3.0)).item()
    6.0
    """
    return solve_gradient(Problem.of_function(f, x), upstream)[1]


@native.untraced
def value_and_gradient(f: Callable[[Any], Any], x: Any, upstream: Any = None) -> tuple[Any, Any]:
    """`f(x)` and its `gradient`, from one forward pass."""
    return solve_gradient(Problem.of_function(f, x), upstream)


@native.untraced
def vjp(f: Callable[[Any], Any], x: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`(y, pullback)`, where `pullback(upstream)` is the `gradient` for that upstream."""
    problem = Problem.of_function(f, x)
    first = problem.linearize()

    @native.untraced
    def pullback(upstream: Any) -> Any:
        return problem.like_x(first, first.pull(conform("upstream", upstream, first.y, "`f(x)`")))

    return first.y, pullback


@native.untraced
def jvp(f: Callable[[Any], Any], x: Any, tangent: Any) -> tuple[Any, Any]:
    """`(y, dy)`: `f(x)`, and its rate of change as `x` moves along `tangent`."""
    return solve_jvp(Problem.of_function(f, x), tangent)


@native.untraced
def hvp(f: Callable[[Any], Any], x: Any, vector: Any) -> Any:
    """The Hessian of the summed outputs times `vector`, in the structure of `x`."""
    return solve_hvp(Problem.of_function(f, x), vector)


def solve_gradient(problem: Problem, upstream: Any = None) -> tuple[Any, Any]:
    first = problem.linearize()
    if upstream is None:
        upstreams = default_upstreams(first)
    else:
        upstreams = conform("upstream", upstream, first.y, "the output")
    return first.y, problem.like_x(first, first.pull(upstreams))


def solve_jvp(problem: Problem, tangent: Any) -> tuple[Any, Any]:
    first = problem.linearize()
    return first.y, first.like_y(first.push(conform("tangent", tangent, problem.x, "the input")))


def solve_hvp(problem: Problem, vector: Any) -> Any:
    firsts = []

    def gradients(x: Any) -> tuple[Any, None]:
        firsts.append(problem.linearize(x))
        return firsts[0].pull(default_upstreams(firsts[0])), None

    second = Linearization(gradients, problem.x, half=problem.half)
    return problem.like_x(firsts[0], second.pull(conform("vector", vector, problem.x, "the input")))
