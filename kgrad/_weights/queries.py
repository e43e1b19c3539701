"""Weight gradients for each example, and what is made of their squares."""

import itertools
import warnings

import keras
import numpy as np
from keras import tree

from kgrad._core.tensors import is_float
from kgrad._core.types import Data, LossLike, TargetLike
from kgrad._data.streams import has_targets, is_stream
from kgrad._engine.loop import Step
from kgrad._engine.memory import require_room
from kgrad._engine.preparing import prepare
from kgrad._engine.question import Batching, Question
from kgrad._engine.results import collect
from kgrad._function.loss import DataLoss
from kgrad._function.selection import Selection
from kgrad._structure.layer_tree import require_layer
from kgrad._weights.choosing import WeightsLike
from kgrad._weights.per_example import WIDTH, ExampleGradients


def weight_gradients(
    model: keras.Model,
    x: Data,
    y: Data = None,
    *,
    weights: WeightsLike = None,
    loss: LossLike = None,
    sample_weight: Data = None,
    target: TargetLike = None,
    output: str | int | None = None,
    logits: bool = False,
    preprocess: bool | None = None,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> dict[str, np.ndarray | None]:
    """Each example's gradient with respect to the weights, in inference mode.

    Use it to compare how examples pull on the weights. It holds a copy of them for each row.

    Args:
        model, x: A built model, and whatever `model.predict` takes.
        y: With targets, here or in a data set, each example's own data loss is differentiated.
        weights: Variables, layers or their paths; by default all that are trainable.
        loss, sample_weight: As in `kgrad.loss_gradient`.
        target, output, logits, preprocess: What is differentiated if there are no targets, as in
            `kgrad.gradient`.
        batch_size, verbose, steps, jit_compile: How the data is read, as in `kgrad.gradient`.

    Returns:
        `{path: (rows, *shape)}` in the order of `trainable_weights`, with `None` for a weight on
        which the result does not depend.

    Raises:
        ValueError: If the rows of a batch affect each other, or a weight is not the model's.
        MemoryError: If the result would not fit in memory.

    Examples:
        >>> dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((2,)), dense])
        >>> x, y = np.array([[1.0, 0.0], [0.0, 2.0]]), np.zeros(2)
        >>> (kernel,) = kgrad.weight_gradients(model, x, y, loss="mse").values()
        >>> kernel[..., 0].tolist()
        [[2.0, 0.0], [0.0, 8.0]]
    """
    selection = Selection.of(target, output, None, logits, preprocess, per_row=True)
    batching = Batching.of(batch_size, verbose, steps, jit_compile)
    examples = _examples(Question(model, selection, batching), x, y, weights, loss, sample_weight)
    query, size = examples.query, examples.size
    remedy = (
        "choose fewer `weights=`, or use `weight_gradient_norms`, which keeps one number for each"
    )
    require_room("weight gradient", query.source.expected_rows, size, remedy)
    reached: set[str] = set()

    def filled(step: Step, found: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        # The user's own code may reach a weight in some batches only.
        reached.update(found)
        missing = [] if query.is_stock else examples.weights.keys() - found.keys()
        shapes = {path: (step.rows, *examples.weights[path].shape) for path in missing}
        return found | {path: np.zeros(shape, query.dtype) for path, shape in shapes.items()}

    found = collect(query, "weight gradient", itertools.starmap(filled, examples.whole()), size)
    return {path: found[path] if path in reached else None for path in examples.weights}


def weight_gradient_norms(
    model: keras.Model,
    x: Data,
    y: Data = None,
    *,
    weights: WeightsLike = None,
    loss: LossLike = None,
    sample_weight: Data = None,
    target: TargetLike = None,
    output: str | int | None = None,
    logits: bool = False,
    preprocess: bool | None = None,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> np.ndarray:
    """The norm of each example's weight gradient, without forming that where it is cheaper.

    Use it to find the examples that would move the model furthest, which are hard or odd.

    Args:
        model, x, y, weights, loss, sample_weight, target, output, logits, preprocess: As in
            `kgrad.weight_gradients`.
        batch_size, verbose, steps, jit_compile: How the data is read, as in `kgrad.gradient`.

    Returns:
        An array of shape `(rows,)`.

    Examples:
        >>> dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((2,)), dense])
        >>> x, y = np.array([[1.0, 0.0], [0.0, 2.0]]), np.zeros(2)
        >>> kgrad.weight_gradient_norms(model, x, y, loss="mse").tolist()
        [2.0, 8.0]
    """
    selection = Selection.of(target, output, None, logits, preprocess, per_row=True)
    batching = Batching.of(batch_size, verbose, steps, jit_compile)
    return norms_of(
        _examples(Question(model, selection, batching), x, y, weights, loss, sample_weight)
    )


def norms_of(examples: ExampleGradients) -> np.ndarray:
    norms = (np.sqrt(np.maximum(squares, 0)) for squares in examples.squared_norms())
    return collect(examples.query, "norm of the weight gradient", norms, 1)


def fisher_diagonal(
    model: keras.Model,
    x: Data,
    y: Data,
    *,
    weights: WeightsLike = None,
    loss: LossLike = None,
    sample_weight: Data = None,
    output: str | int | None = None,
    preprocess: bool | None = None,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> dict[str, np.ndarray | None]:
    """The mean square of each example's weight gradient: the empirical Fisher's diagonal.

    Use it to find the weights that matter, before you prune or fine-tune.

    Args:
        model, x, y, weights, loss, sample_weight, output, preprocess: As in
            `kgrad.weight_gradients`.
        batch_size, verbose, steps, jit_compile: How the data is read, as in `kgrad.gradient`.

    Returns:
        `{path: array shaped like the weight}`, with `None` as in `kgrad.weight_gradients`.

    Examples:
        >>> dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input((2,)), dense])
        >>> x, y = np.array([[1.0, 0.0], [0.0, 2.0]]), np.zeros(2)
        >>> (kernel,) = kgrad.fisher_diagonal(model, x, y, loss="mse").values()
        >>> kernel[..., 0].tolist()
        [2.0, 32.0]
    """
    selection = Selection.of(None, output, None, False, preprocess)
    batching = Batching.of(batch_size, verbose, steps, jit_compile)
    question = Question(model, selection, batching, DataLoss.of(model, loss), of_weights=True)
    query, rows = prepare(question, x, y, sample_weight), 0
    examples = ExampleGradients(query, weights)
    # Only the squares of a product with one place for each row are summed without being formed.
    flat = all(
        leaf is None or (leaf.ndim < 3 and is_float(leaf))
        for leaf in tree.flatten(query.source.first)
    )
    width = WIDTH + (0 if flat else examples.size // query.shapes.activations)
    totals: dict[str, np.ndarray] = {}
    for step, found in examples.summed_squares(width):
        totals |= {
            path: totals.get(path, 0) + each.astype("float64") for path, each in found.items()
        }
        rows += step.rows
    if bad := [path for path, total in totals.items() if not np.isfinite(total).all()]:
        warnings.warn(
            f"The Fisher diagonal of {bad[:5]} is not finite. Look for NaN in the data.",
            RuntimeWarning,
            stacklevel=2,
        )
    return {
        path: (totals[path] / rows).astype(query.dtype) if path in totals else None
        for path in examples.weights
    }


def _examples(
    question: Question, x: Data, y: Data, weights: WeightsLike, loss: LossLike, sample_weight: Data
) -> ExampleGradients:
    """With targets, here or in a data set, the loss is differentiated; else the target is."""
    model, selection = question.model, question.selection
    of_loss = y is not None or loss is not None or sample_weight is not None
    if is_stream(x) and not of_loss:
        x, of_loss = has_targets(require_layer(model), x)
        of_loss &= selection.target.kind == "default"
    if of_loss and (selection.target.kind != "default" or selection.logits):
        raise ValueError(
            "With `y` the loss is differentiated, so `target` and `logits` do not apply. Leave "
            "out one or the other."
        )
    question = question._replace(
        loss=DataLoss.of(model, loss) if of_loss else None, of_weights=True
    )
    return ExampleGradients(prepare(question, x, y, sample_weight), weights)
