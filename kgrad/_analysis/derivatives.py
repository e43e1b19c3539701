"""Derivatives of a model over a data set."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np
from keras import tree

from kgrad._analysis.query import Batch, Query
from kgrad._analysis.rows import PerRow
from kgrad._models.flatness import warn_if_kinked
from kgrad.ops._directional import solve_gradient, solve_hvp, solve_jvp
from kgrad.ops._per_example import CHUNK, solve
from kgrad.ops._problem import Problem


def gradient(
    model: keras.Model,
    x: Any,
    *,
    target: Any = None,
    upstream: Any = None,
    output: str | int | None = None,
    wrt: str | None = None,
    logits: bool = False,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Any:
    """dy/dx for every row of `x`, in inference mode, as NumPy arrays in the structure of `x`.

    Args:
        model: A built model. It is left unchanged.
        x: Whatever `model.predict` takes.
        target: An index on the last output axis, one index per row, "predicted", "sum", or a
            function of the output. The default is "sum", or "predicted" under a softmax.
        upstream: Weights for the outputs, shaped like them, in place of `target`.
        output: The name or position of the output, when there are several.
        wrt: The name of one input, or the name or path of an inner layer.
        logits: Whether to differentiate before the last softmax or sigmoid.
        batch_size: Rows per batch; by default as many as keep working memory bounded.
        verbose: "auto" shows a progress bar on long work; 0, 1 and 2 are as in `predict`.
        steps: How many batches to read from a data set or generator.
        jit_compile: Whether to use XLA; "auto" chooses by the model's layers.

    Example:

    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: x * x)])
    >>> kgrad.gradient(model, [[3.0]])
    array([[6.]], dtype=float32)
    """
    if target is not None and upstream is not None:
        raise ValueError(
            "Pass `target` or `upstream`, not both: each says how the outputs are weighted. "
            f"Received: target={target!r:.100}"
        )
    query = Query.of_call(locals())
    if upstream is None:
        return _collect(query, "gradient", lambda problem, _: solve_gradient(problem)[1])
    weights = query.per_row("upstream", upstream, query.survey.output, "the output")
    return _collect(
        query, "gradient", lambda problem, given: solve_gradient(problem, given[0])[1], weights
    )


def jacobian(
    model: keras.Model,
    x: Any,
    *,
    target: Any = None,
    output: str | int | None = None,
    wrt: str | None = None,
    logits: bool = False,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Any:
    """The Jacobian of every row, `(rows, *out, *in)`. The keywords are those of `gradient`."""
    query = Query.of_call(locals())
    outputs, inputs = query.survey.selected.size, query.survey.point_size
    width = min(outputs, 2 * inputs, CHUNK)
    return _collect(query, "jacobian", _solver("jacobian"), width=width, size=outputs * inputs)


def hessian(
    model: keras.Model,
    x: Any,
    *,
    target: Any = None,
    output: str | int | None = None,
    wrt: str | None = None,
    logits: bool = False,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Any:
    """The Hessian of every row, `(rows, *out, *in, *in)`. The keywords are those of `gradient`."""
    query = Query.of_call(locals())
    outputs, inputs = query.survey.selected.size, query.survey.point_size
    width, size = 2 * outputs * min(inputs, CHUNK), outputs * inputs**2
    return _explain_zeros(
        query, _collect(query, "hessian", _solver("hessian"), width=width, size=size)
    )


def laplacian(
    model: keras.Model,
    x: Any,
    *,
    columns: Sequence[int] | None = None,
    target: Any = None,
    output: str | int | None = None,
    wrt: str | None = None,
    logits: bool = False,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Any:
    """The Laplacian of every row, shaped like the output.

    `columns` picks the entries of a flattened example to sum over. The other keywords are those
    of `gradient`.
    """
    query = Query.of_call(locals())
    outputs = query.survey.selected.size
    width = 2 * outputs * min(query.survey.point_size, CHUNK)
    solver, key = _solver("laplacian", columns), str(np.asarray(columns).tolist())
    result = _collect(query, "laplacian", solver, width=width, size=outputs, key=key)
    return _explain_zeros(query, result)


def jvp(
    model: keras.Model,
    x: Any,
    tangent: Any,
    *,
    target: Any = None,
    output: str | int | None = None,
    wrt: str | None = None,
    logits: bool = False,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Any:
    """The change of the output per unit step along `tangent`, for every row.

    `tangent` is shaped like `x`, or like what `wrt` names; one example's worth serves all rows.
    The keywords are those of `gradient`.
    """
    query = Query.of_call(locals())

    def push(problem: Problem, given: list[Any]) -> Any:
        return solve_jvp(problem, query.like_point(given))[1]

    direction = query.per_row("tangent", tangent)
    return _collect(query, "jvp", push, direction, width=2, size=query.survey.selected.size)


def hvp(
    model: keras.Model,
    x: Any,
    vector: Any,
    *,
    target: Any = None,
    output: str | int | None = None,
    wrt: str | None = None,
    logits: bool = False,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Any:
    """Each row's Hessian of the target times `vector`, in the structure of `x`.

    `vector` is shaped like `tangent` in `jvp`. The keywords are those of `gradient`.
    """
    query = Query.of_call(locals())

    def multiply(problem: Problem, given: list[Any]) -> Any:
        return solve_hvp(problem, query.like_point(given))

    direction = query.per_row("vector", vector)
    result = _collect(query, "hvp", multiply, direction, width=2)
    return _explain_zeros(query, result) if any(map(np.any, direction.arrays)) else result


def _solver(name: str, columns: Any = None) -> Callable[[Problem, Any], Any]:
    return lambda problem, _: solve(problem, [name], columns)[name]


def _collect(
    query: Query,
    name: str,
    solver: Callable[[Problem, list[Any]], Any],
    argument: PerRow | None = None,
    *,
    width: int = 1,
    size: int | None = None,
    key: Hashable = None,
) -> Any:
    """`width` is the passes that run side by side for one row, `size` its result's entries."""

    def kernel(batch: Batch) -> Any:
        problem = Problem.of_model(query.function, batch.x, indices=batch.indices)
        return solver(problem, batch.argument)

    size = size or query.survey.point_size
    rows = query.capacity(max(width, size // query.survey.activations))
    steps = query.steps((name, argument is None, key), kernel, rows, argument)
    return query.collect(name, (step.run() for step in steps), size)


def _explain_zeros(query: Query, result: Any) -> Any:
    if not any(leaf is not None and leaf.any() for leaf in tree.flatten(result)):
        warn_if_kinked(query.model)
    return result
