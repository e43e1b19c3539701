"""`export`."""

import os
from collections.abc import Sequence
from typing import Any

import keras

from kgrad._backend import NAME
from kgrad._core.types import TargetLike
from kgrad._export.endpoints import DERIVATIVES, endpoints_of
from kgrad._export.saved_model import write_saved_model
from kgrad._export.signature import input_specs
from kgrad._models.function import ModelFunction
from kgrad._models.layer_tree import require_built
from kgrad._models.selection import Selection
from kgrad._settings.arguments import require_names


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    derivatives: Sequence[str] = ("gradient",),
    target: TargetLike = None,
    output: str | int | None = None,
    wrt: str | None = None,
    logits: bool = False,
    columns: Sequence[int] | None = None,
    input_signature: Sequence[Any] | None = None,
    verbose: bool = False,
) -> None:
    """Write a SavedModel with `serve`, and an endpoint and signature named after each derivative.

    It takes any number of rows and loads without kgrad. If exporting fails, an earlier export at
    `path` stays whole.

    Args:
        model: A built model, on the TensorFlow or JAX back end.
        path: The directory to write.
        derivatives: Any of "gradient", "jacobian", "hessian", "laplacian", "divergence", "jvp"
            and "hvp". The last two take the direction as a second argument.
        target, output, wrt, logits: As in `kgrad.gradient`.
        columns: As in `kgrad.laplacian`.
        input_signature: As in `model.export`: a list that holds a `keras.InputSpec`, or a
            structure of them. Needed for a subclassed model whose inputs are not all floats.
        verbose: Whether to print the endpoints.

    Raises:
        NotImplementedError: On torch.
        ValueError: If a keyword does not fit the model, or `path` holds something else.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> kgrad.export(model, "saved", derivatives=["gradient", "jacobian"])
        >>> import os
        >>> os.path.exists("saved/saved_model.pb")
        True
    """
    if NAME == "torch":
        raise NotImplementedError(
            "`kgrad.export` needs the TensorFlow or JAX back end. Call `model.save('m.keras')`, "
            "load that file in a process with KERAS_BACKEND=tensorflow, and export it there."
        )
    names = require_names("derivatives", derivatives, DERIVATIVES)
    function = ModelFunction.of(model, Selection.of(target, output, wrt, logits))
    require_built(function.model)
    signature = input_specs(function.model, input_signature)
    write_saved_model(
        function.model, endpoints_of(function, signature, names, columns), path, verbose
    )
