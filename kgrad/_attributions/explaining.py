"""The defaults that the attributions share."""

import dataclasses

from kgrad._analysis.analysis import Analysis
from kgrad._analysis.classifiers import warn_of_sum
from kgrad._attributions.text import token_embedding
from kgrad._core.types import Data
from kgrad._engine.preparing import query_of, read_data
from kgrad._engine.query import Query
from kgrad._engine.question import Question
from kgrad._engine.source import Source
from kgrad._function.targets import Target


def prepare_explanation(question: Question, x: Data) -> Query:
    """By default, `wrt` is the token embedding of a model that takes only tokens."""
    source, analysis = read_data(question, x)
    wrt = question.selection.wrt or token_embedding(analysis)
    return explanation_at(question, source, analysis, wrt)


def explanation_at(
    question: Question, source: Source, analysis: Analysis, wrt: str | tuple[str, ...] | None
) -> Query:
    """The query at `wrt`. By default, the target is a classifier's predicted class."""
    selection = dataclasses.replace(question.selection, wrt=wrt)
    query = query_of(question._replace(selection=selection), source, analysis)
    if query.function.target.kind != "default" or query.shapes.output.size == 1:
        return query
    head = query.shapes.head
    if head == "logits" or (head == "sigmoid" and query.function.logit_positions):
        selection = dataclasses.replace(selection, target=Target("predicted"))
        return query_of(question._replace(selection=selection), source, analysis)
    if head in ("plain", "sigmoid"):
        warn_of_sum(analysis, False)
    return query
