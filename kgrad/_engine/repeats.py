"""A gradient that is asked for again, of an array like the last, goes straight to its program.

For one row, preparing a query takes longer than its arithmetic. All that it decides follows from
the keywords, the array's shape and dtype, and the model, so those are what is compared here.
Whatever calls for a warning or an error is left to the general path.
"""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np

from kgrad._analysis.cache import MISSING, last_cache
from kgrad._analysis.classifiers import loss_signature
from kgrad._backend import Tensor, native
from kgrad._backend.interface import Program
from kgrad._backend.keras_internals import outside_any_trace
from kgrad._core.structures import is_leaf
from kgrad._core.types import Data
from kgrad._data.rows import resize_rows
from kgrad._engine.features import looks_ids_up
from kgrad._engine.loop import Kernel, Step
from kgrad._engine.question import Question
from kgrad._engine.results import result_dtype
from kgrad._structure.inputs import declares_float64
from kgrad._structure.layer_tree import forward_model
from kgrad._structure.tasks import preprocessor_of


class _Repeat(NamedTuple):
    program: Program
    variables: list[keras.Variable]
    #: The rows and the dtype for which the program is compiled.
    rows: int
    dtype: np.dtype
    #: The indices that the target may have, and the tensors of those that it has had.
    indices: range
    index_tensors: dict[int, Tensor]


class _NotCompiledError(Exception):
    """The program wants its function again, which only the general path has."""


def repeated_gradient(question: Question, x: Data) -> np.ndarray | None:
    """The result, or `None` if the general path must find it."""
    key = _key(question, x)
    cache = last_cache(question.model) if key else None
    if not cache or (repeat := cache.programs.find(key)) is MISSING:
        return None
    arrays = [x.astype(repeat.dtype, copy=False)]
    if repeat.rows != len(x):
        arrays = resize_rows(arrays, repeat.rows)
    if (index := question.selection.target.indices) is not None:
        if int(index) not in repeat.indices:
            return None
        arrays.append(_index_tensor(repeat, int(index)))
    try:
        with native.reading(repeat.variables):
            tensor = repeat.program(_refuse_to_compile, repeat.variables, arrays)
            if not cache.is_current():  # JAX computes meanwhile, so here the test takes no time.
                return None
            result = native.to_numpy(tensor)[: len(x)]
    except _NotCompiledError:
        return None
    return result.astype(result_dtype(result)) if np.isfinite(result).all() else None


def note_gradient(step: Step, kernel: Kernel) -> None:
    """Keep the program that `step` has just run, if that step was the whole of its query."""
    query, model = step.query, step.query.model
    if step.rows != query.source.rows or not (key := _key(query.question, query.source.first)):
        return
    # The checks of these models look at the values of the data, or at more than the model.
    is_special = forward_model(model) is not query.question.model or preprocessor_of(model)
    if is_special or declares_float64(model) or looks_ids_up(model):
        return
    program = step.lasting_program(kernel)
    if program is not None and query.is_free and is_leaf(query.shapes.point):
        size = query.shapes.output.shape[-1] if query.shapes.output.shape else 1
        compiled = query.shapes.variables, step.padded_rows, step.batch.x.dtype
        query.cache.programs.keep(key, _Repeat(program, *compiled, range(-size, size), {}))


def _key(question: Question, x: Data) -> Hashable:
    """`None` unless `x` is a plain array of numbers, with one target for all rows and no bar."""
    selection, batching, target = question.selection, question.batching, question.selection.target
    if type(x) is not np.ndarray or x.dtype.kind not in "biuf" or batching.verbose in (1, 2):
        return None
    if target.function is not None or (target.indices is not None and target.indices.ndim):
        return None
    # Plain values are compared much faster than the classes that hold them.
    keywords = target.kind, selection.output, selection.wrt, selection.logits, selection.preprocess
    return keywords, *vars(batching).values(), x.shape, x.dtype, loss_signature(question.model)


def _index_tensor(repeat: _Repeat, index: int) -> Tensor:
    if index not in repeat.index_tensors:
        make = functools.partial(keras.ops.full, (repeat.rows,), index, "int32")
        repeat.index_tensors[index] = outside_any_trace(make)
    return repeat.index_tensors[index]


def _refuse_to_compile(_: Any) -> NoReturn:
    raise _NotCompiledError
