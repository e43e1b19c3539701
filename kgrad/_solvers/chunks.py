"""The data of `minimize`, in parts whose losses add up to that of all rows as one batch."""

import dataclasses
import functools
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from kgrad._analysis.analysis import analyse_tensors
from kgrad._analysis.integers import data_dtypes
from kgrad._analysis.probes import attempt, dry_run
from kgrad._analysis.sums import share_candidates, term_kinds
from kgrad._analysis.verdicts import Rows
from kgrad._backend import Tensor
from kgrad._backend.keras_internals import Scope, compiled_loss, compiled_loss_terms
from kgrad._core.state import run_program
from kgrad._core.structures import describe, floats_of, map_present, present_leaves
from kgrad._core.types import Data, Shape, Structure, TensorFunction
from kgrad._data.arrays import cast_inputs, narrowed
from kgrad._data.reading import read_batch
from kgrad._data.rows import join_rows, slice_rows
from kgrad._data.streams import is_stream
from kgrad._engine.loop import program_for
from kgrad._engine.query import Batch
from kgrad._engine.source import Source
from kgrad._function.loss import DataLoss, fraction_of, total_loss
from kgrad._function.model_function import ModelFunction
from kgrad._function.selection import Selection
from kgrad._structure.inputs import check_shapes, float_dtype
from kgrad._structure.layer_tree import require_layer


def read_whole(model: keras.Model, x: Data, y: Data, sample_weight: Data) -> Batch:
    """All the data as one batch, with `(y, sample_weight)` as its `argument`.

    The arrays may differ in their number of rows.
    """
    if is_stream(x):
        x, targets = join_rows(Source(model, x, targets=(y, sample_weight)).read_whole())
    else:
        x, *targets = read_batch(model, x, y, sample_weight, preprocess=False)
    if targets[0] is None and model.loss is not None:
        raise ValueError("The compiled loss needs targets: pass `y`. Received: y=None")
    if not all(leaf.ndim and len(leaf) for leaf in present_leaves([x, targets])):
        raise ValueError(
            "Each array must have at least one row on its first axis. Received: "
            f"x={describe(x)}, y={describe(targets[0])}, sample_weight={describe(targets[1])}"
        )
    check_shapes(model, x)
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


@dataclasses.dataclass(frozen=True)
class LossTerms:
    """The loss of a batch, as terms that are each a sum or a mean over some of its rows."""

    model: keras.Model

    def __call__(self, batch: Batch, edit: TensorFunction = lambda y: y) -> tuple[Tensor, Tensor]:
        """The values of the terms, and the denominators of those that the compiled loss has."""
        model, seen, (y, sample_weight) = self.model, [], batch.argument

        def noting(outputs: Structure) -> Structure:
            seen.append(edit(outputs))
            return seen[0]

        total = total_loss(model, batch.x, y, sample_weight, training=False, edit=noting)
        one, terms, counts = ops.ones_like(total), [], []
        if model.loss is not None:
            for term in compiled_loss_terms(compiled_loss(model), y, seen[0], sample_weight):
                values, count = fraction_of(term)
                counts.append(one if count is None else ops.cast(ops.sum(count), one.dtype))
                terms.append(ops.divide_no_nan(ops.cast(ops.sum(values), one.dtype), counts[-1]))
        terms += [ops.cast(ops.sum(each), one.dtype) for each in model.losses]
        terms.append(total - sum(terms))  # Penalties, and what a model's own `compute_loss` adds.
        return ops.stack(terms), ops.stack(counts + [one] * (len(terms) - len(counts)))

    def shares(self, whole: Batch, chunks: Sequence[Batch]) -> np.ndarray:
        """The weight of each term of each chunk in the loss of all rows, `(chunks, terms)`."""
        model, program = self.model, program_for(self.model)

        def terms(batch: Batch) -> Structure:
            # Weight regularizers read their weights from the innermost scope's own mapping.
            with Scope((each, each.value) for each in model.trainable_weights):
                return self(batch)

        # The loss must also keep the rows apart for labels that no sample of these has.
        has_loss = model.loss is not None
        loss = DataLoss.of(model).on(None, *whole.argument) if has_loss else None
        rows = loss and attempt(lambda: loss.rows(_function_of(model, whole.x)).value)
        kinds = (
            None if rows is Rows.COUPLED else term_kinds(terms, model.variables, whole, len(chunks))
        )
        if kinds is None:
            raise ValueError(
                f"The loss of model '{model.name}' is not made of sums and means over rows, so "
                "it cannot be put together from batches. Leave `batch_size` out."
            )
        counts = np.array(
            [run_program(program, terms, model.variables, e)[1] for e in chunks], float
        )
        return share_candidates(whole, chunks, counts)[kinds, :, range(len(kinds))].T


def _function_of(model: keras.Model, x: Structure) -> ModelFunction:
    """The model as a function of the arrays `x`, which may differ in their number of rows."""
    return ModelFunction.of(model, analyse_tensors(require_layer(model), x), Selection(), True)
