"""The data of `minimize`, whole and in parts."""

import functools

import keras
import numpy as np

from kgrad._analysis.dry_runs import dry_run
from kgrad._analysis.integers import data_dtypes
from kgrad._core.protocols import Adds
from kgrad._core.structures import describe, floats_of, map_present, present_leaves
from kgrad._core.types import Data, Shape, Structure
from kgrad._data.arrays import cast_inputs, narrowed
from kgrad._data.reading import as_in_step, read_batch
from kgrad._data.rows import join_rows, slice_rows
from kgrad._data.streams import is_stream
from kgrad._engine.query import Batch
from kgrad._engine.source import Source
from kgrad._structure.inputs import check_shapes, float_dtype
from kgrad._structure.layer_tree import unwrap
from kgrad._structure.tasks import preprocessor_of, setting_for, tokenizer_of


def read_whole(model: keras.Model, x: Data, y: Data, sample_weight: Data) -> Batch:
    """All the data as one batch, with `(y, sample_weight)` as its `argument`.

    The arrays may differ in their number of rows.
    """
    task = unwrap(model)
    # Here the setting matters only for text, which is tokenised as it is read.
    reader, preprocess = (task, setting_for(model, None)) if tokenizer_of(task) else (model, False)
    if is_stream(x):
        source = Source(reader, x, preprocess=preprocess, targets=(y, sample_weight))
        x, targets = join_rows(source.read_whole())
    else:
        x, *targets = read_batch(reader, x, y, sample_weight, preprocess=preprocess)
    # A task's own `fit` preprocesses floats too, and that of `Overridden` only integers.
    is_task = unwrap(model, Adds.RULES) is model
    x, *targets = as_in_step(model, (x, *targets), preprocess=is_task or None)
    if targets[0] is None and model.loss is not None:
        raise ValueError("The compiled loss needs targets: pass `y`. Received: y=None")
    if not all(leaf.ndim and len(leaf) for leaf in present_leaves([x, targets])):
        raise ValueError(
            "Each array must have at least one row on its first axis. Received: "
            f"x={describe(x)}, y={describe(targets[0])}, sample_weight={describe(targets[1])}"
        )
    if preprocessor_of(task) is None:
        check_shapes(model, x)
    if task is model or preprocessor_of(task) is None:  # A wrapper knows raw pixels by their dtype.
        x = cast_inputs(x, data_dtypes(model, slice_rows(x, 0, 2)))
    return Batch(x, argument=narrowed(tuple(targets), float_dtype(model)))


def split(whole: Batch, batch_size: int | None) -> list[Batch]:
    """Cut each array into the same number of even parts.

    An array with fewer rows than there are parts goes whole into each.
    """
    most = max(map(len, present_leaves(whole)))
    count = -(-most // (batch_size or most))

    def part(at: int, leaf: np.ndarray) -> np.ndarray:
        return (
            leaf
            if len(leaf) < count
            else leaf[at * len(leaf) // count : (at + 1) * len(leaf) // count]
        )

    return [map_present(functools.partial(part, at), whole) for at in range(count)]


def require_rows_of_outputs(model: keras.Model, batch: Batch) -> None:
    """Raise if targets and outputs differ in their rows, since Keras would broadcast one row."""
    targets = set(map(len, present_leaves(batch.argument))) if model.loss is not None else set()
    if targets - set(map(len, present_leaves(batch.x))):
        shapes = output_shapes(model, batch.x)
        if targets - {shape[0] for shape in shapes if shape}:
            raise ValueError(
                f"`y` and `sample_weight` must have a row for each row of their output, {shapes}. "
                f"Received: y={describe(batch.argument[0])}, "
                f"sample_weight={describe(batch.argument[1])}"
            )


def output_shapes(model: keras.Model, x: Structure) -> list[Shape]:
    """The shapes of the model's float outputs."""
    shapes: list[Shape] = []
    dry_run(lambda x: shapes.extend(tuple(y.shape) for y in floats_of(model(x, training=False))), x)
    return shapes
