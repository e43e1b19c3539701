"""Derivatives of each example's outputs with respect to its own inputs.

The first axis is the batch. That rows are independent is the caller's promise: it lets one
pullback serve every row. Inside, inputs and outputs are flattened to matrices.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from keras import ops

from kgrad._backend import Tensor, native
from kgrad._models.flatness import warn_if_piecewise_linear
from kgrad._models.tensors import as_matrix, describe, split_axis
from kgrad.ops._linearization import Linearization, floats_of
from kgrad.ops._problem import Problem, default_upstreams

NAMES = ("value", "gradient", "jacobian", "hessian", "laplacian", "divergence")
#: How many directions are vectorised together.
CHUNK = 128


@native.untraced
def jacobian(f: Callable[[Any], Any], x: Any) -> Any:
    """The Jacobian of each example, shaped `(batch, *out, *in)`.

    With nested outputs or inputs, each leaf of the outputs holds a structure like `x`.

    Example:

    >>> ops.convert_to_numpy(kgrad.ops.jacobian(lambda x: x * x, [[1.0, 2.0]])).tolist()
    [[[2.0, 0.0], [0.0, 4.0]]]
    """
    return solve(Problem.of_function(f, x), ["jacobian"])["jacobian"]


@native.untraced
def hessian(f: Callable[[Any], Any], x: Any) -> Any:
    """The Hessian of each output of each example, shaped `(batch, *out, *in, *in)`."""
    warn_if_piecewise_linear(f)
    return solve(Problem.of_function(f, x), ["hessian"])["hessian"]


@native.untraced
def laplacian(f: Callable[[Any], Any], x: Any, *, columns: Sequence[int] | None = None) -> Any:
    """The sum of each output's unmixed second derivatives, shaped like `f(x)`.

    Args:
        columns: The entries of a flattened example to sum over; all by default.
    """
    warn_if_piecewise_linear(f)
    return solve(Problem.of_function(f, x), ["laplacian"], columns)["laplacian"]


@native.untraced
def divergence(f: Callable[[Any], Any], x: Any) -> Tensor:
    """The trace of each example's Jacobian, shaped `(batch,)`. `f(x)` has the size of `x`."""
    return solve(Problem.of_function(f, x), ["divergence"])["divergence"]


def solve(problem: Problem, names: Collection[str], columns: Any = None) -> dict[str, Any]:
    """Those of `NAMES` that are asked for, from one shared pass."""
    _require_rows(floats_of(problem.x), "`x`")
    if "laplacian" in names and not {"hessian", "divergence"} & set(names):
        chain = problem.chain()
        if chain is not None:
            return chain.derivatives(problem.x, names, _columns(problem, columns))
    if not {"hessian", "laplacian"} & set(names):
        return _first_order(problem, problem.linearize(), names, with_matrix=False)[1]

    firsts = []

    def flat_jacobian(x: Any) -> tuple[Tensor, dict[str, Any]]:
        firsts.append(problem.linearize(x))
        return _first_order(problem, firsts[0], names, with_matrix=True)

    if not floats_of(problem.x):
        raise problem.no_path()
    second = Linearization(flat_jacobian, problem.x, half=problem.half)
    first, results = firsts[0], dict(second.aux)
    # Tensors made inside `flat_jacobian` may not leave it, so shapes come from stand-ins.
    outputs = floats_of(results.pop("outputs"))
    if "hessian" in names:
        matrix = jacobian_matrix(second)
        matrix = ops.reshape(matrix, (*ops.shape(second.y), ops.shape(matrix)[-1]))
        results["hessian"] = _blocks(problem, first, matrix, outputs, second.inputs)
    if "laplacian" in names:
        matrix = _laplacian_matrix(second, _columns(problem, columns))
        results["laplacian"] = first.like_y(split_axis(matrix, 1, outputs))
    return {name: results[name] for name in names}


def jacobian_matrix(first: Linearization) -> Tensor:
    """`(batch, outputs, inputs)`, by whichever direction needs fewer passes."""
    _require_rows(first.inputs + first.outputs, "The output, like `x`,")
    inputs, outputs = _size(first.inputs), _size(first.outputs)
    # A push costs about two pulls.
    if inputs and (not outputs or 2 * inputs < outputs) and not first.trace.nonlinear_rules:
        # Not every backward pass can be differentiated; the other direction needs no such thing.
        with contextlib.suppress(LookupError, NotImplementedError, RuntimeError, ValueError):
            return ops.transpose(_stack(first.transposed(), inputs), (1, 2, 0))
    return ops.transpose(_stack(first, _known(outputs)), (1, 0, 2))


def pull_entry(linearization: Linearization, index: Tensor) -> Tensor:
    """The gradient of each row's output number `index`, as a matrix."""
    zeros = ops.zeros_like(as_matrix(linearization.outputs))
    upstream = zeros + ops.cast(ops.arange(zeros.shape[1], dtype="int32") == index, zeros.dtype)
    return as_matrix(linearization.pull(split_axis(upstream, 1, linearization.outputs)))


def _stack(linearization: Linearization, count: int) -> Tensor:
    return native.map_range(lambda index: pull_entry(linearization, index), count, CHUNK)


def _first_order(
    problem: Problem, first: Linearization, names: Collection[str], *, with_matrix: bool
) -> tuple[Tensor | None, dict[str, Any]]:
    matrix = jacobian_matrix(first) if with_matrix or "jacobian" in names else None
    results = {"outputs": first.outputs} if with_matrix else {}
    if "value" in names:
        results["value"] = first.y
    if "gradient" in names:
        results["gradient"] = problem.like_x(first, first.pull(default_upstreams(first)))
    if "jacobian" in names:
        results["jacobian"] = _blocks(problem, first, matrix, first.outputs, first.inputs)
    if "divergence" in names:
        results["divergence"] = _divergence(first, matrix)
    return matrix, results


def _blocks(
    problem: Problem, first: Linearization, matrix: Tensor, outputs: Any, inputs: Any
) -> Any:
    """Cut `(batch, outputs, inputs[, inputs])` into the structures of `y` and `x`."""

    def by_input(block: Tensor, remaining: int) -> Any:
        if not remaining:
            return block
        pieces = split_axis(block, len(block.shape) - remaining, inputs)
        return problem.like_x(first, [by_input(piece, remaining - 1) for piece in pieces])

    order = len(matrix.shape) - 2
    return first.like_y([by_input(block, order) for block in split_axis(matrix, 1, outputs)])


def _divergence(first: Linearization, matrix: Tensor | None) -> Tensor:
    _require_rows(first.inputs + first.outputs, "The output, like `x`,")
    size = example_size(first.outputs)
    if size != _size(first.inputs):
        raise ValueError(
            "A divergence needs as many outputs as inputs per example. Received: input "
            f"{describe(first.inputs)}, output {describe(first.outputs)}"
        )
    if matrix is not None:
        return ops.sum(matrix * ops.eye(size, dtype=matrix.dtype), axis=(1, 2))
    diagonal = native.map_range(lambda at: _entry(pull_entry(first, at), at), size, CHUNK)
    return ops.sum(diagonal, axis=0)


def _laplacian_matrix(second: Linearization, columns: list[int]) -> Tensor:
    """`second` linearises the Jacobian, `(batch, outputs, inputs)`."""
    _, outputs, inputs = second.y.shape
    # With one output the Hessian's rows are pulls. With more, one push serves them all.
    source = second if outputs == 1 else second.transposed()
    chosen = ops.convert_to_tensor(columns, "int32")

    def unmixed(position: Tensor) -> Tensor:
        column = _entry(chosen, position)
        return _entry(ops.reshape(pull_entry(source, column), (-1, outputs, inputs)), column)

    return ops.sum(native.map_range(unmixed, len(columns), CHUNK), axis=0)


def _entry(tensor: Tensor, index: Tensor) -> Tensor:
    """`tensor[..., index]`, in a form that vectorises everywhere."""
    flags = ops.arange(tensor.shape[-1], dtype="int32") == index
    return ops.sum(ops.where(flags, tensor, ops.zeros_like(tensor)), axis=-1)


def _columns(problem: Problem, columns: Any) -> list[int]:
    size = example_size(floats_of(problem.x))
    if columns is None:
        return list(range(size))
    listed = list(columns) if hasattr(columns, "__len__") else [columns]
    valid = all(hasattr(column, "__index__") and -size <= column < size for column in listed)
    if not listed or not valid or len({column % size for column in listed}) < len(listed):
        raise ValueError(
            f"`columns` must list distinct positions from 0 to {size - 1} in a flattened example. "
            f"Received: columns={columns!r}"
        )
    return [int(column) % size for column in listed]


def _size(tensors: list[Tensor]) -> int | None:
    """Entries per example, if known while tracing."""
    shapes = [tuple(tensor.shape[1:]) for tensor in tensors]
    if not all(isinstance(size, int) for shape in shapes for size in shape):
        return None
    return sum(map(math.prod, shapes))


def example_size(tensors: list[Tensor]) -> int:
    """Entries per example, which must be known while tracing."""
    return _known(_size(tensors))


def _known(size: int | None) -> int:
    if size is None:
        raise ValueError(
            "This derivative needs the size of an example while tracing, but an axis other than "
            "the batch is unknown. Give the input a fixed shape."
        )
    return size


def _require_rows(tensors: list[Tensor], what: str) -> None:
    rows = {tensor.shape[0] for tensor in tensors if len(tensor.shape)} - {None}
    if len(rows) > 1 or not all(len(tensor.shape) for tensor in tensors):
        raise ValueError(
            f"{what} must have one row per example on its first axis. For one example add that "
            f"axis with `x[None]`; for a scalar use `gradient`. Received: {describe(tensors)}"
        )
