"""The functions that an export serves, whatever its format."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
from keras import tree

from kgrad._core.structures import replace_leaves, widened
from kgrad._core.types import Structure
from kgrad._engine.survey import Survey, take_survey
from kgrad._export.signature import example_of
from kgrad._models.function import ModelFunction
from kgrad._operators.formulas import Options
from kgrad._operators.function_at_point import FunctionAtPoint
from kgrad._operators.table import OPERATORS, derive

DERIVATIVES = [name for name in OPERATORS if name != "value"]


class Endpoint(NamedTuple):
    name: str
    function: Callable[..., Structure]
    #: For each argument, a structure of `keras.InputSpec`s.
    specs: list[Structure]


def endpoints_of(
    function: ModelFunction,
    signature: Structure,
    names: Sequence[str],
    columns: Sequence[int] | None,
) -> list[Endpoint]:
    """`serve`, and then an endpoint for each of the derivatives in `names`."""
    survey = take_survey(function, tree.map_structure(example_of, signature))
    function = ModelFunction(function.model, function.selection, survey.head)
    function.target.check_range((None, *survey.output.shape))
    serve = Endpoint("serve", lambda x: function.model(x, training=False), [signature])
    return [serve, *(_derivative(name, function, survey, signature, columns) for name in names)]


def _derivative(
    name: str,
    function: ModelFunction,
    survey: Survey,
    signature: Structure,
    columns: Sequence[int] | None,
) -> Endpoint:
    specs = tree.flatten(survey.point)
    positions = [position for position, spec in enumerate(specs) if spec is not None]

    def compute(x: Structure, direction: Structure) -> Structure:
        # As in the survey, half-precision inputs are differentiated in float32.
        subject = FunctionAtPoint.of_model(function, widened(x))
        if direction is not None:
            direction = replace_leaves(survey.point, positions, tree.flatten(direction))
        return _servable(derive(subject, [name], Options(direction, columns))[name])

    if OPERATORS[name].direction is None:
        return Endpoint(name, lambda x: compute(x, None), [signature])
    directions = [
        keras.InputSpec(
            shape=(None, *specs[at].shape), dtype=specs[at].dtype, name=f"direction_{at}"
        )
        for at in positions
    ]
    if len(positions) == len(specs):
        return Endpoint(name, compute, [signature, tree.pack_sequence_as(survey.point, directions)])
    return Endpoint(
        name, compute, [signature, directions[0] if len(directions) == 1 else directions]
    )


def _servable(result: Structure) -> Structure:
    """A signature returns a tensor or a flat collection of them, and no `None`."""
    pairs = tree.flatten_with_path(result)
    if all(len(path) <= 1 and leaf is not None for path, leaf in pairs):
        return result
    return {"__".join(map(str, path)): leaf for path, leaf in pairs if leaf is not None}
