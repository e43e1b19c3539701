"""The data of `minimize`, in parts whose losses add up to that of all rows as one batch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.integers import cast_leaves, data_dtypes
from kgrad._analysis.samples import moved_weights
from kgrad._backend import Tensor, native
from kgrad._backend.interface import Program
from kgrad._core.state import isolated
from kgrad._core.structures import describe, floats_of, to_tensors
from kgrad._core.types import Data, Shape, Structure, TensorFunction
from kgrad._data.arrays import as_arrays, narrowed
from kgrad._data.frames import Labels
from kgrad._data.streams import is_stream
from kgrad._engine.compiler import use_xla
from kgrad._engine.loop import Batch, Step
from kgrad._engine.source import Source, join_rows, slice_rows
from kgrad._function.loss import DataLoss, total_loss
from kgrad._function.model_function import ModelFunction
from kgrad._function.selection import Selection
from kgrad._structure.inputs import check_shapes, float_dtype


def read_whole(model: keras.Model, x: Data, y: Data, sample_weight: Data) -> Batch:
    """Its `argument` is `(y, sample_weight)`. The arrays may differ in their number of rows."""
    if is_stream(x):
        x, targets = join_rows(Source(model, x, targets=(y, sample_weight)).read_whole())
    else:
        in_order = Labels.of(x).rows_in_order
        x, targets = (
            as_arrays(model, x),
            tuple(as_arrays(None, in_order(each)) for each in (y, sample_weight)),
        )
    if targets[0] is None and model.loss is not None:
        raise ValueError("The compiled loss needs targets: pass `y`. Received: y=None")
    if not all(leaf.ndim and len(leaf) for leaf in _leaves([x, targets])):
        raise ValueError(
            "Each array must have at least one row on its first axis. Received: "
            f"x={describe(x)}, y={describe(targets[0])}, sample_weight={describe(targets[1])}"
        )
    check_shapes(model, x)
    x = tree.pack_sequence_as(
        x, cast_leaves(tree.flatten(x), data_dtypes(model, slice_rows(x, 0, 2)))
    )
    narrow = functools.partial(narrowed, dtype=float_dtype(model))
    return Batch(x, argument=tree.map_structure(narrow, targets))


def split(whole: Batch, batch_size: int | None) -> list[Batch]:
    """Each array in as many even parts. One that has too few rows for that goes whole in each."""
    most = max(map(len, _leaves(whole)))
    count = -(-most // (batch_size or most))

    def part(at: int, leaf: np.ndarray) -> np.ndarray:
        return (
            leaf
            if len(leaf) < count
            else leaf[at * len(leaf) // count : (at + 1) * len(leaf) // count]
        )

    return [_mapped(functools.partial(part, at), whole) for at in range(count)]


def require_rows_of_outputs(model: keras.Model, batch: Batch) -> None:
    """In Keras's loss, a single row would broadcast."""
    targets = set(map(len, _leaves(batch.argument))) if model.loss is not None else set()
    if targets - set(map(len, _leaves(batch.x))):
        shapes = output_shapes(model, batch.x)
        if targets - {shape[0] for shape in shapes if shape}:
            raise ValueError(
                f"`y` and `sample_weight` must have a row for each row of their output, {shapes}. "
                f"Received: y={describe(batch.argument[0])}, "
                f"sample_weight={describe(batch.argument[1])}"
            )


def output_shapes(model: keras.Model, x: Structure) -> list[Shape]:
    """Those of the float outputs."""
    shapes: list[Shape] = []

    def note(tensors: Structure) -> None:
        with isolated():
            shapes.extend(tuple(y.shape) for y in floats_of(model(tensors, training=False)))

    native.dry_run(note, to_tensors(x))
    return shapes


@dataclasses.dataclass(frozen=True)
class LossTerms:
    """The loss of a batch, as terms that are each a sum or a mean over some of its rows."""

    model: keras.Model

    def __call__(self, batch: Batch, edit: TensorFunction = lambda y: y) -> tuple[Tensor, Tensor]:
        """The terms, and for those of the compiled loss what each is divided by."""
        model, seen, (y, sample_weight) = self.model, [], batch.argument

        def noting(outputs: Structure) -> Structure:
            seen.append(edit(outputs))
            return seen[0]

        total = total_loss(model, batch.x, y, sample_weight, training=False, edit=noting)
        one, terms, counts = ops.ones_like(total), [], []
        if model.loss is not None:
            function = ModelFunction(model, Selection())
            for values, count in DataLoss(y, model, sample_weight).fractions(function, seen[0]):
                counts.append(one if count is None else ops.cast(ops.sum(count), one.dtype))
                terms.append(ops.divide_no_nan(ops.cast(ops.sum(values), one.dtype), counts[-1]))
        terms += [ops.cast(ops.sum(each), one.dtype) for each in model.losses]
        terms.append(total - sum(terms))  # Penalties, and what a model's own `compute_loss` adds.
        return ops.stack(terms), ops.stack(counts + [one] * (len(terms) - len(counts)))

    def shares(self, whole: Batch, chunks: Sequence[Batch]) -> np.ndarray:
        """`(chunks, terms)`: what each term counts for. Its kind is found by trial."""
        firsts = list({len(leaf): at for at, leaf in enumerate(_leaves(whole))}.values())
        groups = [len(_leaves(whole)[at]) for at in firsts]

        def sample(which: slice) -> Batch:
            def take(leaf: np.ndarray) -> np.ndarray:
                group = groups.index(len(leaf))  # Each is cut at its own ratio.
                rows = np.resize(np.random.default_rng(0).permutation(len(leaf)), 5 + 4 * group)
                pieces = np.split(rows, [2 + group])
                return leaf if len(leaf) < len(chunks) else leaf[np.concatenate(pieces[which])]

            return _mapped(take, whole)

        def candidates(batches: Sequence[Batch], counts: np.ndarray) -> np.ndarray:
            rows = [[len(_leaves(each)[at]) for each in batches] for at in firsts]
            sizes = np.array([counts, *(np.outer(each, np.ones(counts.shape[1])) for each in rows)])
            return np.array(
                [*sizes / np.maximum(sizes.sum(1, keepdims=True), 1e-30), 1 + 0 * counts]
            )

        samples = [sample(which) for which in (slice(1), slice(1, 2), slice(2))]
        try:
            with isolated(moved_weights(self.model, 0)):  # So that no term is zero by chance.
                terms, counts = self._run(native.brief_program(), samples)
        except Exception as error:
            raise self._cannot_split() from error
        errors = np.abs((candidates(samples[:2], counts[:2]) * terms[:2]).sum(1) - terms[2])
        if not (errors.min(0) <= 1e-4 * np.abs(terms[2]) + 1e-6 * np.abs(terms[2]).sum()).all():
            raise self._cannot_split()
        counts = self._run(native.program(use_xla(self.model, "auto")), chunks)[1]
        return candidates(chunks, counts)[errors.argmin(0), :, range(counts.shape[1])].T

    def _run(self, program: Program, batches: Sequence[Batch]) -> np.ndarray:
        def kernel(batch: Batch) -> Structure:
            with isolated((each, each.value) for each in self.model.trainable_weights):
                return self(batch)

        steps = (Step.whole(program, kernel, self.model.variables, batch) for batch in batches)
        return np.array([step.run() for step in steps], "float64").swapaxes(0, 1)

    def _cannot_split(self) -> ValueError:
        return ValueError(
            f"The loss of model '{self.model.name}' is not made of sums and means over rows, so "
            "it cannot be put together from batches. Leave `batch_size` out."
        )


def _leaves(structure: Structure) -> list[np.ndarray]:
    return [leaf for leaf in tree.flatten(structure) if leaf is not None]


def _mapped(function: Callable[[np.ndarray], np.ndarray], batch: Batch) -> Batch:
    return tree.map_structure(lambda leaf: None if leaf is None else function(leaf), batch)
