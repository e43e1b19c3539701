"""Check a question against the model and the data, before anything is compiled."""

import dataclasses

import keras
import numpy as np

from kgrad._analysis.analysis import Analysis, analyse_data, at_present_zeros
from kgrad._analysis.cache import Cache, remembered
from kgrad._analysis.final_layer import last_operations
from kgrad._analysis.verdicts import Rows, Verdict, describe_coupling
from kgrad._backend.keras_internals import float64_is_honoured
from kgrad._core.protocols import Adds
from kgrad._core.structures import layout_of
from kgrad._core.types import Data
from kgrad._data.arrays import warn_if_rounded
from kgrad._data.prompts import NextToken, for_prompts
from kgrad._engine.arguments import PerRow
from kgrad._engine.memory import Room
from kgrad._engine.query import Query
from kgrad._engine.question import Question
from kgrad._engine.shapes import shapes_of
from kgrad._engine.source import Source
from kgrad._function.loss import DataLoss
from kgrad._function.model_function import ModelFunction
from kgrad._function.targets import Target
from kgrad._structure.inputs import declares_float64, float_dtype
from kgrad._structure.layer_tree import (
    require_built,
    require_honest_precision,
    require_layer,
    unwrap,
)
from kgrad._structure.linear_heads import is_linear_head
from kgrad._structure.tasks import setting_for


def prepare(question: Question, x: Data, y: Data = None, sample_weight: Data = None) -> Query:
    return query_of(question, *read_data(question, x, y, sample_weight))


def read_data(
    question: Question, x: Data, y: Data = None, sample_weight: Data = None
) -> tuple[Source, Analysis]:
    """The data, and the analysis of the model for it. Neither depends on what is selected."""
    model, batching = require_layer(question.model), question.batching
    require_built(model)
    preprocess = setting_for(question.model, question.selection.preprocess)
    if question.loss is None:
        kind = "function" if question.has_upstream else question.selection.target.kind
        model = for_prompts(model, kind, lambda: _head_of(model))
    targets = None if question.loss is None else (y, sample_weight)
    source = Source(model, x, batching.steps, preprocess, targets, batching.has_steps)
    analysis = analyse_data(source.model, source.first, batching.batch_size)
    return source, analysis if question.of_weights else at_present_zeros(analysis)


def query_of(question: Question, source: Source, analysis: Analysis) -> Query:
    """Raises if a keyword does not fit the model, or if nothing has a derivative."""
    loss, (dtype, is_rounded) = question.loss, _precision(analysis)
    selection = question.selection
    if isinstance(analysis.model, NextToken) and selection.target.kind == "default":
        selection = dataclasses.replace(selection, target=Target("predicted"))
    function = ModelFunction.of(question.model, analysis, selection, loss is not None)
    shapes = shapes_of(function, source.first, question.of_weights)
    function.target.check_range((None, *shapes.output.shape))
    function.require_rows_at_point()
    if is_rounded:
        warn_if_rounded(source.first)
    if loss is None:
        exact_rows = _rows_for_target(question, source, function.target_rows())
    else:
        exact_rows = _rows_for_loss(question, loss, source, function)
    loss_key = () if loss is None else loss.key(analysis.model)
    return Query(
        question,
        source,
        function,
        shapes,
        function.rows(),
        exact_rows,
        indices=_indices(function.target, source),
        dtype=dtype,
        loss_key=loss_key,
        key=(function.key, loss_key, layout_of(source.first_targets), question.of_weights),
        cache=Cache() if loss_key is None else function.cache,
        room=Room(),
    )


def _head_of(task: keras.Layer) -> keras.Layer | None:
    last = last_operations(unwrap(task, Adds.RULES))[-1]
    return last if is_linear_head(last) else None


@remembered
def _precision(analysis: Analysis) -> tuple[str, bool]:
    """The dtype of the results, and whether Keras may round an input that asks for float64."""
    require_honest_precision(analysis.model)
    is_rounded = declares_float64(analysis.model) and not float64_is_honoured()
    return float_dtype(analysis.model), is_rounded


def _indices(target: Target, source: Source) -> PerRow | None:
    if target.indices is None:
        return None
    indices = np.atleast_1d(target.indices)
    if target.labels is not None:
        indices = source.labels.rows_in_order(target.labels).to_numpy().reshape(-1)
    per_row = PerRow("target", [indices], [not target.indices.ndim])
    if source.rows is not None:
        per_row.require_used_up(source.rows)
    return per_row


def _rows_for_target(question: Question, source: Source, rows: Verdict[Rows]) -> int | None:
    if rows.value < Rows.UNKNOWN:
        return None
    return _all_rows(question, source, describe_coupling(rows))


def _rows_for_loss(
    question: Question, loss: DataLoss, source: Source, function: ModelFunction
) -> int | None:
    """A loss that is not known to be made of one term for each row gets one row, or all."""
    if source.first_targets[0] is None and loss.owner is None:
        raise ValueError(
            "The loss needs targets. Pass `y`, or a data set that gives `(x, y)`. Received: y=None"
        )
    function.require_own_rows("The loss of an example")
    rows = loss.on(None, *source.first_targets).rows(function)
    if rows.value is Rows.INDEPENDENT and loss.owner is None:
        return None
    is_coupled = rows.value >= Rows.UNKNOWN
    problem = describe_coupling(rows) if is_coupled else "The loss may depend on a batch's rows"
    if question.of_all_rows:
        size = _all_rows(question, source, problem)
    elif is_coupled and question.batching.batch_size != 1:
        raise ValueError(
            f"{problem}. So an example has no loss of its own. Pass a `loss` that treats each row "
            "apart, or `batch_size=1` for the loss of each example alone."
        )
    else:
        size = 1
    if function.analysis.fixed_rows not in (None, size):
        raise ValueError(
            f"{problem}, so it needs {size} row(s) at a time, but model '{function.model.name}' "
            f"takes only {function.analysis.fixed_rows}. Pass a `loss` that treats each row apart."
        )
    return size


def _all_rows(question: Question, source: Source, problem: str) -> int:
    size = question.batching.batch_size
    if source.rows is None or (size or source.rows) < source.rows:
        raise ValueError(
            f"{problem}. So all rows must go through as one batch: pass arrays, and leave "
            f"`batch_size` out. Received: batch_size={size}"
        )
    return source.rows
