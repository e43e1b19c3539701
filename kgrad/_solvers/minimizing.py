"""`minimize`."""

import warnings
from collections.abc import Sequence

import keras

from kgrad._backend import native
from kgrad._core.protocols import TakesSteps
from kgrad._core.types import Data
from kgrad._data.streams import is_stream
from kgrad._engine.question import Batching
from kgrad._settings.arguments import require_count, require_names
from kgrad._settings.extras import require_extra
from kgrad._solvers.chunks import read_whole
from kgrad._solvers.lbfgs import Lbfgs
from kgrad._solvers.levenberg_marquardt import LevenbergMarquardt
from kgrad._solvers.objective import NOT_FINITE
from kgrad._solvers.reporting import Reporter, require_suitable
from kgrad._solvers.run import Run, Solver
from kgrad._structure.layer_tree import require_honest_precision

_METHODS: dict[str, type[Solver]] = {
    "lbfgs": Lbfgs,
    "levenberg_marquardt": LevenbergMarquardt,
}


def minimize(
    model: keras.Model,
    x: Data,
    y: Data = None,
    *,
    method: str = "lbfgs",
    max_iterations: int = 1000,
    batch_size: int | None = None,
    sample_weight: Data = None,
    validation_data: Data = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    verbose: str | int = "auto",
) -> keras.callbacks.History:
    """Train a small model with a second-order method, on all rows as one batch.

    It minimises the loss that `evaluate` reports, in the trainable weights. However it ends, even
    by an exception, the model holds the finite weights with the lowest loss so far.

    Args:
        model: A compiled model. Its optimizer is not used.
        x, y, sample_weight: As in `fit`, but the inputs may differ in their number of rows.
        method: "lbfgs", or "levenberg_marquardt" for a loss of squared errors.
        max_iterations: The most to run. To callbacks, each is an epoch.
        batch_size: The most rows to run at once. It bounds memory, and changes no result.
        validation_data: `(x, y)`, `(x, y, sample_weight)` or a data set.
        callbacks, verbose: As in `fit`.

    Returns:
        A `keras.callbacks.History`, whose `stop_reason` says why it stopped.

    Raises:
        ValueError: If a trainable weight has a constraint, the loss is not finite at the start, or
            it does not suit `method` or `batch_size`; and for `SwapEMAWeights`.
        MemoryError: If the method's matrices would not fit in memory.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.compile(loss="mse")
        >>> history = kgrad.minimize(model, [[0.0], [1.0]], [1.0, 3.0], verbose=0)
        >>> [round(weight.item(), 3) for weight in model.get_weights()]
        [2.0, 1.0]
    """
    (method,) = require_names("method", [method], list(_METHODS))
    max_iterations, batching = (
        require_count("max_iterations", max_iterations),
        Batching.of(batch_size, verbose),
    )
    require_extra("scipy", "scipy", "`minimize`")
    if not isinstance(model, keras.Model) or not model.compiled:
        raise ValueError(
            "`model` must be a compiled Keras model; `model.compile(loss=...)` is enough. "
            f"Received: model={model!r}"
        )
    if isinstance(model, TakesSteps):
        raise ValueError(
            f"`minimize` takes its own steps, but '{model.name}' is a `Trainer`, with its own "
            "`training_step`. Compile the model inside it, and pass that."
        )
    require_honest_precision(model)
    require_suitable(callbacks)
    whole, held_out = read_whole(model, x, y, sample_weight), None
    if validation_data is not None:
        parts = (
            (validation_data, None, None)
            if is_stream(validation_data)
            else keras.utils.unpack_x_y_sample_weight(validation_data)
        )
        held_out = read_whole(model, *parts)

    # At the precision of TF32 both methods stall, at a loss that is many times too high.
    with native.full_precision():
        run = Run(model, whole, held_out, _METHODS[method], batching.batch_size)
        verbosity = 1 if verbose == "auto" else int(verbose)
        reporter = Reporter(model, callbacks, max_iterations, verbosity)
        done, reason = run(reporter, max_iterations)
    if reason == NOT_FINITE:
        warnings.warn(f"`minimize` stopped: {reason}.", RuntimeWarning, stacklevel=2)
    return reporter.end(done, reason)
