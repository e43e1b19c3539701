"""The curvature of the loss, as an operator that is never formed."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.verdicts import Head
from kgrad._backend import Tensor
from kgrad._core.linearization import Linearization
from kgrad._core.masks import stopped
from kgrad._core.structures import floats_of, present_leaves, widened
from kgrad._core.types import Data, LossLike, Structure, TensorFunction
from kgrad._engine.loop import Kernel, Step, steps_of
from kgrad._engine.preparing import prepare
from kgrad._engine.query import Batch, Query
from kgrad._engine.question import Batching, Question
from kgrad._engine.scheduling import outcomes
from kgrad._function.loss import DataLoss, loss_sources, outputs_from
from kgrad._function.model_function import ForwardPass
from kgrad._function.selection import Selection
from kgrad._operators.formulas import NO_HESSIAN
from kgrad._settings.arguments import require_names
from kgrad._settings.extras import require_extra
from kgrad._structure.layer_tree import require_layer, uses_dtype
from kgrad._weights.choosing import WeightsLike, chosen_weights
from kgrad._weights.per_example import reached_weights, weights_by_path

#: `scipy.sparse.linalg.LinearOperator`, which cannot be named without importing SciPy.
LinearOperator: TypeAlias = Any


def curvature(
    model: keras.Model,
    x: Data,
    y: Data,
    *,
    kind: str = "hessian",
    weights: WeightsLike = None,
    loss: LossLike = None,
    sample_weight: Data = None,
    output: str | int | None = None,
    preprocess: bool | None = None,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> LinearOperator:
    """The Hessian or Gauss-Newton matrix of the data loss of all rows as one batch.

    Use it with SciPy's solvers, to find how sharp a minimum is or to solve for a Newton step.

    Each product goes through the data once, at the weights that the model has then.

    Args:
        kind: "hessian" or "gauss_newton". Under a cross-entropy the latter is taken at the logits.
        model, x, y, weights, loss, sample_weight, output, preprocess: As in
            `kgrad.weight_gradients`.
        batch_size, verbose, steps, jit_compile: How the data is read, as in `kgrad.gradient`.

    Returns:
        A `scipy.sparse.linalg.LinearOperator` on the weights, flattened and joined in order.

    Raises:
        ValueError: If the loss does not depend on one of the weights.

    Examples:
        >>> dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((2,)), dense])
        >>> x, y = np.array([[1.0, 0.0], [0.0, 2.0]]), np.zeros(2)
        >>> (kgrad.curvature(model, x, y, loss="mse") @ np.eye(2)).tolist()
        [[1.0, 0.0], [0.0, 4.0]]
    """
    linalg = require_extra("scipy.sparse.linalg", "scipy", "`curvature`")
    (kind,) = require_names("kind", [kind], list(_PRODUCTS))
    selection = Selection.of(None, output, None, False, preprocess)
    batching = Batching.of(batch_size, verbose, steps, jit_compile)
    question = Question(model, selection, batching, DataLoss.of(model, loss), True, of_weights=True)
    query = prepare(question, x, y, sample_weight)
    chosen = chosen_weights(require_layer(model), weights)
    reached = reached_weights(query, tuple(chosen))
    if missing := [path for path in chosen if path not in reached]:
        raise ValueError(
            f"The loss does not depend differentiably on {missing[:20]}. Leave them out with "
            "`weights=`."
        )
    kernel, batches, held = Kernel(_product, (kind, tuple(chosen))), [], 0
    for step in steps_of(query, kernel, query.capacity(2), width=2):
        batches.append(step)
        held += sum(leaf.nbytes for leaf in present_leaves(step.batch.x))
        query.source.check_growth(held)
    # Each mean divides by the count of all the rows, with their masks.
    totals = [
        1.0 if each[0] is None else sum(part.sum(dtype="float64") for part in each)
        for each in zip(
            *(counts for _, counts in outcomes(batches, lambda s: s.start(Kernel(_counts))))
        )
    ]
    scales = np.array([1 / total if total else 0 for total in totals], query.dtype)
    shapes = [tuple(variable.shape) for variable in chosen.values()]
    ends, rows = np.cumsum(list(map(math.prod, shapes))), sum(step.rows for step in batches)

    def multiply(vector: np.ndarray) -> np.ndarray:
        size = np.abs(vector).max() or 1.0
        pieces = np.split((np.ravel(vector) / size).astype(query.dtype), ends[:-1])
        directions, result = list(map(np.reshape, pieces, shapes)), np.zeros(ends[-1])

        def start(step: Step) -> Callable[[], Structure]:
            # Each batch is weighted as a mean of its own, or its upstream would underflow float16.
            counted = np.outer(scales * (rows / step.rows), step.real_rows())
            return step.start_whole(kernel, counted, *directions)

        for step, products in outcomes(batches, start):
            flat = np.concatenate([each.ravel() for each in products], dtype="float64")
            result += step.rows / rows * flat
        return result * size

    return linalg.LinearOperator((ends[-1], ends[-1]), multiply, multiply, dtype=query.dtype)


def _counts(query: Query, batch: Batch) -> list[Tensor | None]:
    outputs = query.function.run(batch.x).outputs
    return [count for _, count in query.loss(batch).fractions(query.function, outputs)]


def _product(query: Query, batch: Batch, kind: str, paths: tuple[str, ...]) -> list[Tensor]:
    """The kernel of a matrix-vector product.

    `batch.shared` holds the weight of each row in each loss term, and then one direction for each
    of the model's weights.
    """
    return widened(_PRODUCTS[kind](query, batch, [weights_by_path(query)[path] for path in paths]))


def _total(query: Query, batch: Batch, outputs: Structure) -> Tensor:
    fractions = query.loss(batch).fractions(query.function, outputs)
    return sum(ops.sum(values * batch.shared[0][at]) for at, (values, _) in enumerate(fractions))


def _second_derivative(
    f: TensorFunction,
    x: list[Tensor],
    variables: list[keras.Variable],
    directions: list[Tensor],
    half: bool,
) -> list[Tensor]:
    """The Hessian of the scalar `f`, in `x` and the `variables`, times the `directions`."""

    def gradient(point: list[Tensor]) -> tuple[list[Tensor], None]:
        inner = Linearization(lambda value: (f(value), None), point, variables=variables, half=half)
        inner.trace.require_linear("`curvature`", NO_HESSIAN)
        return inner.pull([ops.ones_like(inner.y)]), None

    return Linearization(gradient, x, variables=variables, half=half).pull(directions)


def _hessian(query: Query, batch: Batch, variables: list[keras.Variable]) -> list[Tensor]:
    return _second_derivative(
        lambda _: _total(query, batch, query.function.run(batch.x).outputs),
        [],
        variables,
        batch.shared[1:],
        uses_dtype(query.model, "float16"),
    )


def _gauss_newton(query: Query, batch: Batch, variables: list[keras.Variable]) -> list[Tensor]:
    heads: list[Head] = []

    def sources(_: Structure) -> tuple[Structure, None]:
        run = query.loss(batch).with_own_logits(query.function, query.function.run(batch.x))
        heads.extend(run.heads)
        return (loss_sources(run), tree.map_structure(stopped, run.outputs)), None

    half = uses_dtype(query.model, "float16")
    linearized = Linearization(sources, [], variables=variables, half=half)
    (at, outputs), count = linearized.y, len(floats_of(linearized.y[0]))
    changes = linearized.push(batch.shared[1:])[:count]
    run = ForwardPass(outputs, heads)
    bent = _second_derivative(
        lambda values: _total(query, batch, outputs_from(run, values)),
        widened(at),
        [],
        changes,
        half,
    )
    return linearized.pull([*bent, *[None] * (len(linearized.outputs) - count)])


_PRODUCTS = {"hessian": _hessian, "gauss_newton": _gauss_newton}
