"""A SavedModel that serves derivatives beside predictions."""

import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import tree

from kgrad._analysis.survey import Survey, take_survey
from kgrad._backend import NAME
from kgrad._models import inputs
from kgrad._models.arguments import require_names
from kgrad._models.function import ModelFunction
from kgrad._models.layer_tree import require_built
from kgrad._models.tensors import replace_leaves, widened
from kgrad.ops._directional import solve_hvp, solve_jvp
from kgrad.ops._per_example import solve
from kgrad.ops._problem import Problem

_DERIVATIVES = ("gradient", "jacobian", "hessian", "laplacian", "divergence", "jvp", "hvp")
_SAVED_MODEL_PARTS = {
    "saved_model.pb",
    "saved_model.pbtxt",
    "fingerprint.pb",
    "variables",
    "assets",
}


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    derivatives: Sequence[str] = ("gradient",),
    target: Any = None,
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
    """
    if NAME == "torch":
        raise NotImplementedError(
            "`kgrad.export` needs the TensorFlow or JAX back end. Call `model.save('m.keras')`, "
            "load that file in a process with KERAS_BACKEND=tensorflow, and export it there."
        )
    names = require_names("derivatives", derivatives, _DERIVATIVES)
    function = ModelFunction(model, target=target, output=output, wrt=wrt, logits=logits)
    require_built(function.model)
    destination = pathlib.Path(path).resolve()
    if destination.exists() and not destination.is_dir():
        raise ValueError(f"`path` must be a directory, but it is a file. Received: path={path!r}")

    signature = _signature(function.model, input_signature)
    sample = tree.map_structure(_example, signature)
    survey = take_survey(function, sample)
    function.target.sums_to_one = survey.sums_to_one
    function.target.check_range((None, *survey.output.shape))

    archive = keras.export.ExportArchive()
    archive.track(function.model)
    archive.add_endpoint("serve", lambda x: function.model(x, training=False), [signature])
    for name in names:
        endpoint, extra = _endpoint(name, function, survey, columns)
        archive.add_endpoint(name, endpoint, [signature, *extra])
    _write_atomically(lambda staged: archive.write_out(str(staged), verbose=verbose), destination)


def _endpoint(
    name: str, function: ModelFunction, survey: Survey, columns: Any
) -> tuple[Callable[..., Any], list[Any]]:
    """The function to export, and the specs of its arguments after the first."""
    specs = tree.flatten(survey.point)
    positions = [position for position, spec in enumerate(specs) if spec is not None]

    def problem_at(x: Any) -> Problem:
        # As in the survey, half-precision inputs are differentiated in float32.
        return Problem.of_model(function, widened(x))

    def plain(x: Any) -> Any:
        return _servable(solve(problem_at(x), [name], columns)[name])

    def directional(x: Any, direction: Any) -> Any:
        problem = problem_at(x)
        parts = replace_leaves(survey.point, positions, tree.flatten(direction))
        return _servable(
            solve_jvp(problem, parts)[1] if name == "jvp" else solve_hvp(problem, parts)
        )

    if name not in ("jvp", "hvp"):
        return plain, []
    directions = [
        keras.InputSpec(
            shape=(None, *specs[at].shape), dtype=specs[at].dtype, name=f"direction_{at}"
        )
        for at in positions
    ]
    if len(positions) == len(specs):
        return directional, [tree.pack_sequence_as(survey.point, directions)]
    return directional, [directions[0] if len(directions) == 1 else directions]


def _servable(result: Any) -> Any:
    """A signature returns a tensor or a flat collection of them, and no `None`."""
    pairs = tree.flatten_with_path(result)
    if all(len(path) <= 1 and leaf is not None for path, leaf in pairs):
        return result
    return {"__".join(map(str, path)): leaf for path, leaf in pairs if leaf is not None}


def _signature(model: keras.Model, input_signature: Any) -> Any:
    def spec(like: Any) -> keras.InputSpec:
        dtype = keras.backend.standardize_dtype(like.dtype)
        return keras.InputSpec(
            shape=tuple(like.shape), dtype=dtype, name=getattr(like, "name", None)
        )

    if input_signature is not None:
        if not isinstance(input_signature, list | tuple) or len(input_signature) != 1:
            raise ValueError(
                "`input_signature` must be a list of one item, the spec or structure of specs of "
                f"the model's input. Received: input_signature={input_signature!r}"
            )
        return tree.map_structure(spec, input_signature[0])
    if (declared := inputs.declared_inputs(model)) is not None:
        return tree.map_structure(
            lambda like: _any_rows(like.shape, like.dtype, like.name), declared
        )
    shapes = (model.get_build_config() or {}).get("input_shape")
    if shapes is None:
        raise ValueError(
            f"The input shape of model '{model.name}' is not known. Call the model once, or pass "
            "`input_signature=[keras.InputSpec(shape=(None, ...), dtype=...)]`."
        )
    return tree.map_shape_structure(lambda s: _any_rows(s, inputs.float_dtype(model)), shapes)


def _any_rows(shape: Sequence[Any], dtype: str, name: str | None = None) -> keras.InputSpec:
    return keras.InputSpec(shape=(None, *shape[1:]), dtype=dtype, name=name)


def _example(spec: keras.InputSpec) -> np.ndarray:
    shape = [2, *(size or 32 for size in spec.shape[1:])]
    return np.full(shape, "", object) if spec.dtype == "string" else np.ones(shape, spec.dtype)


def _write_atomically(write: Callable[[pathlib.Path], None], destination: pathlib.Path) -> None:
    """Write beside `destination`, then swap the SavedModel's parts in. Other files there stay."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    staging = pathlib.Path(tempfile.mkdtemp(prefix=f".{destination.name}-", dir=destination.parent))
    new, old = staging / "new", staging / "old"
    done: list[tuple[pathlib.Path, pathlib.Path]] = []
    try:
        write(new)
        moves = [(new, destination)]
        if destination.exists():
            old.mkdir()
            outgoing = [part for part in destination.iterdir() if part.name in _SAVED_MODEL_PARTS]
            if outgoing and not any(part.stem == "saved_model" for part in outgoing):
                raise ValueError(
                    f"`path` is not a SavedModel, and its {outgoing[0].name!r} would be replaced. "
                    f"Choose another directory. Received: path={str(destination)!r}"
                )
            moves = [(part, old / part.name) for part in outgoing]
            moves += [(part, destination / part.name) for part in new.iterdir()]
        for source, target in moves:
            source.rename(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.rename(source)
        shutil.rmtree(staging)
        raise
    shutil.rmtree(staging)
