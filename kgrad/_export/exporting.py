"""`export`."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kgrad._backend import NAME
from kgrad._core.types import Data, TargetLike, Wrt
from kgrad._export.endpoints import DERIVATIVES, endpoints_of
from kgrad._export.saved_model import write_saved_model
from kgrad._export.signature import fitted, input_specs, read_example
from kgrad._function.selection import Selection
from kgrad._operators.columns import Columns, numbered, require_feature_names
from kgrad._settings.arguments import require_count, require_names
from kgrad._structure.layer_tree import require_built, require_honest_precision, require_layer
from kgrad._structure.tasks import setting_for

_BACKENDS = {
    "tf_saved_model": ("tensorflow", "jax"),
    "onnx": ("tensorflow",),
    "litert": ("tensorflow",),
}


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    format: str = "tf_saved_model",
    derivatives: Sequence[str] = ("gradient",),
    target: TargetLike = None,
    output: str | int | None = None,
    wrt: Wrt = None,
    logits: bool = False,
    preprocess: bool | None = None,
    columns: Columns = None,
    feature_names: Sequence[str] | None = None,
    steps: int = 32,
    input_signature: Sequence[Any] | None = None,
    example: Data = None,
    verbose: bool = False,
) -> None:
    """Write a model that serves its own derivatives, for any number of rows and without kgrad.

    A SavedModel has `serve`, and an endpoint and signature named after each derivative. An ONNX or
    LiteRT file has the output `value` and one named after each derivative; it is run and compared
    with `model` before it is written. If exporting fails, what was at `path` stays whole.

    Args:
        model: A built model.
        path: The file to write. For a SavedModel, a directory or a URI that TensorFlow knows.
        format: "tf_saved_model", from TensorFlow or JAX; or "onnx" or "litert", from TensorFlow
            and with the extra of that name.
        derivatives: Any of "gradient", "jacobian", "hessian", "laplacian", "divergence",
            "grad_cam", "integrated_gradients", "jvp" and "hvp". The last two also take a direction.
        target, output, wrt, logits, preprocess: As in `kgrad.gradient`.
        columns, feature_names: As in `kgrad.Derivatives`.
        steps: The points of "integrated_gradients", which start from zero.
        input_signature: As in `model.export`: a list that holds a `keras.InputSpec`, or a
            structure of them. A subclassed model whose inputs are not all floats needs this or
            `example`.
        example: Some real rows, as `predict` takes them. The model is examined on them, and an
            ONNX or LiteRT file is verified on each. By default rows of several scales are invented.
        verbose: Whether to print the endpoints or outputs.

    Raises:
        NotImplementedError: If this back end cannot write the format.
        ImportError: If its extra is not installed.
        ValueError: If a keyword does not fit the model, `path` holds something else, or
            the format has no operator for a part of the model.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        >>> kgrad.export(model, "saved", derivatives=["gradient", "jacobian"])
        >>> import os
        >>> os.path.exists("saved/saved_model.pb")
        True
    """
    inner = require_layer(model)
    write, steps = _writer(format, path, inner), require_count("steps", steps)
    names = require_names("derivatives", derivatives, DERIVATIVES)
    selection = Selection.of(target, output, wrt, logits, setting_for(model, preprocess))
    require_honest_precision(inner)
    require_built(inner)
    rows = None if example is None else read_example(inner, example, selection.preprocess)
    signature = input_specs(inner, input_signature, rows, raw=bool(selection.preprocess))
    rows = None if rows is None else fitted(rows, signature)
    columns = numbered(columns, require_feature_names(feature_names))
    endpoints = endpoints_of(model, selection, signature, rows, names, columns, steps)
    write(endpoints, rows, verbose)


def _writer(kind: str, path: str | os.PathLike[str], model: keras.Model) -> Callable[..., None]:
    (kind,) = require_names("format", [kind], list(_BACKENDS))
    if NAME not in _BACKENDS[kind]:
        raise NotImplementedError(
            f"`kgrad.export` cannot write {kind!r} from the {NAME} back end. Call "
            "`model.save('m.keras')`, load that file in a process with KERAS_BACKEND=tensorflow, "
            "and export it there."
        )
    if kind == "tf_saved_model":
        return lambda endpoints, _, verbose: write_saved_model(model, endpoints, path, verbose)
    # The import is late because that module imports TensorFlow.
    from kgrad._export.single_file import SingleFile

    return SingleFile(kind, path, model).write
