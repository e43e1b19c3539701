"""Derivatives of a model over a data set."""

from collections.abc import Sequence

import keras
import numpy as np

from kgrad._analysis.verdicts import require_own_rows
from kgrad._core.structures import present_leaves
from kgrad._core.types import Data, Structure, TargetLike, Wrt
from kgrad._engine.arguments import PerRow
from kgrad._engine.features import check_id_columns, entry_names
from kgrad._engine.loop import Kernel
from kgrad._engine.preparing import prepare
from kgrad._engine.query import Batch, Query
from kgrad._engine.question import Batching, Question
from kgrad._engine.results import collect
from kgrad._engine.scheduling import results_of
from kgrad._function.selection import Selection
from kgrad._operators.columns import ColumnList, numbered, resolve_columns
from kgrad._operators.formulas import Options
from kgrad._operators.table import OPERATORS, derive
from kgrad._structure.flatness import warn_if_kinked


def gradient(
    model: keras.Model,
    x: Data,
    *,
    target: TargetLike = None,
    upstream: Structure = None,
    output: str | int | None = None,
    wrt: Wrt = None,
    logits: bool = False,
    preprocess: bool | None = None,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Structure:
    """dy/dx for every row of `x`, in inference mode, as NumPy arrays in the structure of `x`.

    Use it to see how a trained model's output moves with each input.

    Args:
        model: A built model. It is left unchanged.
        x: Whatever `model.predict` takes.
        target: An index on the last output axis, one index per row, "predicted", "sum", or a
            function of the output. The default is "sum"; "predicted" under a softmax; and for a
            causal language model, the next token.
        upstream: Weights for the outputs, shaped like them, in place of `target`.
        output: The name or position of the output, when there are several.
        wrt: The name of one input, or the name or path of an inner layer; "tower:0" is the first
            call of one that runs several times. With a list, the result is a dict by those names.
        logits: Whether to differentiate before the last softmax or sigmoid.
        preprocess: For a keras-hub task, whether `x` is raw, as `predict` takes it. By default it
            is, unless it is a dict of tokens.
        batch_size: Rows per batch; by default as many as keep working memory bounded.
        verbose: "auto" shows a progress bar on long work; 0, 1 and 2 are as in `predict`.
        steps: How many batches to read from a data set or generator.
        jit_compile: Whether to use XLA; "auto" does where it is faster.

    Returns:
        NumPy arrays shaped like `x`, or like what `wrt` names. An input with no derivative, such as
        token ids beside numbers, gets `None`.

    Raises:
        ValueError: If a keyword or the data does not fit the model, or nothing has a derivative.
        MemoryError: If the result would not fit in memory.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: x * x)])
        >>> kgrad.gradient(model, [[3.0]])
        array([[6.]], dtype=float32)
    """
    if target is not None and upstream is not None:
        raise ValueError(
            "Pass `target` or `upstream`, not both: each says how the outputs are weighted. "
            f"Received: target={target!r:.100}"
        )
    selection = Selection.of(target, output, wrt, logits, preprocess, per_row=True)
    question = Question(model, selection, Batching.of(batch_size, verbose, steps, jit_compile))
    query = prepare(question._replace(has_upstream=upstream is not None), x)
    if upstream is None:
        return _over_data(query, "gradient")
    return _over_data(query, "gradient", query.per_row("upstream", upstream, like_output=True))


def jacobian(
    model: keras.Model,
    x: Data,
    *,
    target: TargetLike = None,
    output: str | int | None = None,
    wrt: Wrt = None,
    logits: bool = False,
    preprocess: bool | None = None,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Structure:
    """The Jacobian of every row.

    Use it when you need the slope of every output in every input, and not only that of one target.

    Args:
        model, x: A built model, and whatever `model.predict` takes.
        target, output, wrt, logits, preprocess: What is differentiated, as in `kgrad.gradient`.
        batch_size, verbose, steps, jit_compile: How the data is read, as in `kgrad.gradient`.

    Returns:
        `(rows, *out, *in)`, in the structure of `x`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x * x)])
        >>> kgrad.jacobian(model, [[1.0, 3.0]]).tolist()
        [[[2.0, 0.0], [0.0, 6.0]]]
    """
    selection = Selection.of(target, output, wrt, logits, preprocess, per_row=True)
    query = prepare(
        Question(model, selection, Batching.of(batch_size, verbose, steps, jit_compile)), x
    )
    return _over_data(query, "jacobian")


def hessian(
    model: keras.Model,
    x: Data,
    *,
    target: TargetLike = None,
    output: str | int | None = None,
    wrt: Wrt = None,
    logits: bool = False,
    preprocess: bool | None = None,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Structure:
    """The Hessian of each output of every row.

    Use it to see how slopes change, and which inputs interact.

    Args:
        model, x: A built model, and whatever `model.predict` takes.
        target, output, wrt, logits, preprocess: What is differentiated, as in `kgrad.gradient`.
        batch_size, verbose, steps, jit_compile: How the data is read, as in `kgrad.gradient`.

    Returns:
        `(rows, *out, *in, *in)`. If `x` is a dict, `result["a"]["b"]` has the derivatives in the
        inputs "a" and "b".

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x * x)])
        >>> kgrad.hessian(model, [[1.0, 3.0]], target=1).tolist()
        [[[0.0, 0.0], [0.0, 2.0]]]
    """
    selection = Selection.of(target, output, wrt, logits, preprocess, per_row=True)
    query = prepare(
        Question(model, selection, Batching.of(batch_size, verbose, steps, jit_compile)), x
    )
    return _over_data(query, "hessian")


def laplacian(
    model: keras.Model,
    x: Data,
    *,
    columns: ColumnList = None,
    feature_names: Sequence[str] | None = None,
    target: TargetLike = None,
    output: str | int | None = None,
    wrt: Wrt = None,
    logits: bool = False,
    preprocess: bool | None = None,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Structure:
    """The sum of each output's unmixed second derivatives, for every row.

    Use it for a residual of a differential equation, or as a cheap measure of curvature.

    Args:
        model, x: A built model, and whatever `model.predict` takes.
        columns: The entries of a flattened example to sum over; all by default.
        feature_names: A name for each entry, so that `columns` can use them. By default those of
            a DataFrame's columns or a dict's keys.
        target, output, wrt, logits, preprocess: What is differentiated, as in `kgrad.gradient`.
        batch_size, verbose, steps, jit_compile: How the data is read, as in `kgrad.gradient`.

    Returns:
        An array shaped like the output.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x * x)])
        >>> kgrad.laplacian(model, [[1.0, 3.0]], columns=[0]).tolist()
        [[2.0, 0.0]]
    """
    selection = Selection.of(target, output, wrt, logits, preprocess, per_row=True)
    query = prepare(
        Question(model, selection, Batching.of(batch_size, verbose, steps, jit_compile)), x
    )
    names = None if columns is None else entry_names(query, feature_names)
    return _over_data(query, "laplacian", columns=numbered(columns, names))


def jvp(
    model: keras.Model,
    x: Data,
    tangent: Structure,
    *,
    target: TargetLike = None,
    output: str | int | None = None,
    wrt: Wrt = None,
    logits: bool = False,
    preprocess: bool | None = None,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Structure:
    """The change of the output per unit step along `tangent`, for every row.

    Use it to see what one given change of the input does to all outputs, without a whole Jacobian.

    Args:
        model, x: A built model, and whatever `model.predict` takes.
        tangent: Shaped like `x`, or like what `wrt` names; one example's worth serves all rows.
        target, output, wrt, logits, preprocess: What is differentiated, as in `kgrad.gradient`.
        batch_size, verbose, steps, jit_compile: How the data is read, as in `kgrad.gradient`.

    Returns:
        An array shaped like the output.

    Raises:
        ValueError: If a rule on the way is declared `linear=False`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x * x)])
        >>> kgrad.jvp(model, [[1.0, 3.0]], [1.0, -1.0]).tolist()
        [[2.0, -6.0]]
    """
    selection = Selection.of(target, output, wrt, logits, preprocess, per_row=True)
    query = prepare(
        Question(model, selection, Batching.of(batch_size, verbose, steps, jit_compile)), x
    )
    return _over_data(query, "jvp", query.per_row("tangent", tangent))


def hvp(
    model: keras.Model,
    x: Data,
    vector: Structure,
    *,
    target: TargetLike = None,
    output: str | int | None = None,
    wrt: Wrt = None,
    logits: bool = False,
    preprocess: bool | None = None,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Structure:
    """Each row's Hessian of the target times `vector`, without forming the Hessian.

    Use it for the curvature along a direction, when the inputs are too many for a Hessian.

    Args:
        model, x: A built model, and whatever `model.predict` takes.
        vector: Shaped like `tangent` in `kgrad.jvp`.
        target, output, wrt, logits, preprocess: What is differentiated, as in `kgrad.gradient`.
        batch_size, verbose, steps, jit_compile: How the data is read, as in `kgrad.gradient`.

    Returns:
        Arrays in the structure of `x`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x * x)])
        >>> kgrad.hvp(model, [[1.0, 3.0]], [1.0, -1.0]).tolist()
        [[2.0, -2.0]]
    """
    selection = Selection.of(target, output, wrt, logits, preprocess, per_row=True)
    query = prepare(
        Question(model, selection, Batching.of(batch_size, verbose, steps, jit_compile)), x
    )
    return _over_data(query, "hvp", query.per_row("vector", vector))


def gradient_over_data(query: Query) -> Structure:
    """The work of `gradient`, for a query that is already prepared."""
    return _over_data(query, "gradient")


def _over_data(
    query: Query, name: str, direction: PerRow | None = None, columns: Sequence[int] | None = None
) -> Structure:
    operator, shapes = OPERATORS[name], query.shapes
    if operator.per_example:
        require_own_rows(query.rows, f"The {name}")
    size = operator.size(shapes.selected.size, shapes.point_size)
    width = operator.width(shapes.selected.size, shapes.point_size)
    rows = query.capacity(max(width, size // shapes.activations))
    chosen = None if columns is None else tuple(resolve_columns(columns, shapes.point_size))
    kernel = Kernel(_derivative, (name, direction is not None, chosen), name == "gradient")
    result = collect(query, name, results_of(query, kernel, rows, direction, width), size)
    if name == "gradient":
        check_id_columns(query, result)
    moves = operator.second_order and (direction is None or any(map(np.any, direction.arrays)))
    if moves and not any(leaf.any() for leaf in present_leaves(result)):
        warn_if_kinked(query.model)
    return result


def _derivative(
    query: Query, batch: Batch, name: str, has_direction: bool, columns: Sequence[int] | None
) -> Structure:
    """The kernel of all these functions. For a gradient, the direction is the upstream."""
    operator, direction = OPERATORS[name], None
    if has_direction:
        direction = query.like_point(batch.argument) if operator.direction else batch.argument[0]
    has_upstream = has_direction and not operator.direction
    subject = query.at(batch, sums=operator.sums and not has_upstream)
    return derive(subject, [name], Options(direction, {name: columns}))[name]
