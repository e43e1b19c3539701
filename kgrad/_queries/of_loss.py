"""The gradient of the loss with respect to the input."""

import functools

import keras

from kgrad._backend import Tensor
from kgrad._core.types import Data, LossLike, Structure, Wrt
from kgrad._engine.loop import Kernel
from kgrad._engine.preparing import prepare
from kgrad._engine.query import Batch, Query
from kgrad._engine.question import Batching, Question
from kgrad._engine.results import collect
from kgrad._engine.scheduling import results_of
from kgrad._function.loss import DataLoss
from kgrad._function.selection import Selection
from kgrad._operators.function_at_point import FunctionAtPoint
from kgrad._operators.table import derive


def loss_gradient(
    model: keras.Model,
    x: Data,
    y: Data,
    *,
    loss: LossLike = None,
    sample_weight: Data = None,
    output: str | int | None = None,
    wrt: Wrt = None,
    preprocess: bool | None = None,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Structure:
    """The gradient of each example's own data loss, in inference mode.

    That is the loss which `evaluate` reports for the example alone, without regularizers.

    Args:
        model, x: A built model, and whatever `model.predict` takes.
        y: The targets, as for `evaluate`; `None` if `x` is a data set that has them.
        loss: As `compile` takes it; by default the compiled one, with its `loss_weights`.
        sample_weight: As for `evaluate`.
        output: Keep only the loss of this output.
        wrt, preprocess: What is differentiated, as in `kgrad.gradient`.
        batch_size, verbose, steps, jit_compile: How the data is read, as in `kgrad.gradient`.

    Returns:
        NumPy arrays shaped like `x`, or like what `wrt` names.

    Raises:
        ValueError: If there is no loss, or `y` has other rows than `x`.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: 3 * x)])
        >>> kgrad.loss_gradient(model, [[1.0], [2.0]], [0.0, 0.0], loss="mse").tolist()
        [[18.0], [36.0]]
    """
    selection = Selection.of(None, output, wrt, False, preprocess)
    batching = Batching.of(batch_size, verbose, steps, jit_compile)
    query = prepare(
        Question(model, selection, batching, DataLoss.of(model, loss)), x, y, sample_weight
    )
    results = results_of(query, Kernel(_loss_gradient, is_one_pass=True), query.capacity())
    return collect(query, "gradient of the loss", results, query.shapes.point_size)


def _loss_gradient(query: Query, batch: Batch) -> Structure:
    function, (point, run) = query.function, query.open(batch.x)

    def losses(value: Structure) -> tuple[Tensor, None]:
        # A model's own `compute_loss` may read the input too.
        loss = query.loss(batch._replace(x=function.inputs_at(batch.x, value)))
        return loss.per_example(function, run(value).outputs), None

    no_path = functools.partial(function.no_derivative, batch.x)
    return derive(FunctionAtPoint(losses, point, no_path, query.model), ["gradient"])["gradient"]
