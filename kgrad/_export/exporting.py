"""`export`."""

import os
from collections.abc import Sequence
from typing import Any

import keras

from kgrad._backend import NAME
from kgrad._core.types import TargetLike, Wrt
from kgrad._export.endpoints import DERIVATIVES, endpoints_of
from kgrad._export.saved_model import write_saved_model
from kgrad._export.signature import examples_of, input_specs
from kgrad._models.function import ModelFunction
from kgrad._models.layer_tree import require_built, require_honest_precision, require_layer
from kgrad._models.preprocessing import for_inputs, setting_for
from kgrad._models.selection import Selection
from kgrad._operators.columns import Columns, numbered, require_feature_names
from kgrad._settings.arguments import require_names


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    derivatives: Sequence[str] = ("gradient",),
    target: TargetLike = None,
    output: str | int | None = None,
    wrt: Wrt = None,
    logits: bool = False,
    preprocess: bool | None = None,
    columns: Columns = None,
    feature_names: Sequence[str] | None = None,
    input_signature: Sequence[Any] | None = None,
    verbose: bool = False,
) -> None:
    """Write a SavedModel with `serve`, and an endpoint and signature named after each derivative.

    It takes any number of rows and loads without kgrad. If exporting fails, an earlier export at
    `path` stays whole.

    Args:
        model: A built model, on the TensorFlow or JAX back end.
        path: The directory to write, or a URI that TensorFlow can write to.
        derivatives: Any of "gradient", "jacobian", "hessian", "laplacian", "divergence", "jvp"
            and "hvp". The last two take the direction as a second argument.
        target, output, wrt, logits, preprocess: As in `kgrad.gradient`.
        columns, feature_names: As in `kgrad.Derivatives`.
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
    selection = Selection.of(target, output, wrt, logits, setting_for(model, preprocess))
    inner = require_layer(model)
    require_honest_precision(inner)
    require_built(inner)
    signature = input_specs(inner, input_signature, raw=bool(selection.preprocess))
    function = ModelFunction(
        for_inputs(inner, examples_of(signature, 32), selection.preprocess), selection
    )
    columns = numbered(columns, require_feature_names(feature_names))
    write_saved_model(
        inner, endpoints_of(model, function, signature, names, columns), path, verbose
    )
