"""The Jacobian of a model's outputs in its weights."""

import math
import warnings
from collections.abc import Iterator

import keras
import numpy as np

from kgrad._analysis.probes import attempt
from kgrad._backend import Tensor
from kgrad._core.protocols import Adds, Wraps
from kgrad._core.structures import floats_of
from kgrad._core.tensors import as_matrix
from kgrad._core.types import Structure
from kgrad._data.rows import resize_rows
from kgrad._engine.preparing import prepare
from kgrad._engine.question import Batching, Question
from kgrad._function.selection import Selection
from kgrad._function.targets import Target
from kgrad._solvers.squares import Squares
from kgrad._structure.inputs import float_dtype
from kgrad._weights.per_example import ExampleGradients

_FEW_RESIDUALS = 256


class OutputJacobian:
    """Computes it from per-example weight gradients, or else by one pullback for each entry."""

    def __init__(self, squares: Squares, wanted: np.ndarray, batch_size: int | None) -> None:
        """`wanted` flags the entries of the outputs that have a row in the matrix."""
        objective = squares.objective
        self._squares, self._wanted = squares, wanted
        self._matrix = np.zeros((np.count_nonzero(wanted), objective.ends[-1]))
        self._columns = {
            id(weight): slice(end - math.prod(weight.shape), end)
            for weight, end in zip(objective.weights, objective.ends)
        }
        #: For each entry of the outputs, its row, or -1.
        self._rows = squares.by_chunk(np.where(wanted, np.cumsum(wanted) - 1, -1))
        # A model may reject a part of its rows in any way, and the general path needs no such part.
        self._parts = attempt(lambda: list(self._by_example(Batching(batch_size, 0))))
        if self._parts is None and len(self._matrix) > _FEW_RESIDUALS:
            warnings.warn(
                f"An output of model '{objective.model.name}' joins or mixes the rows of its "
                f"inputs, so every iteration takes {len(self._matrix):,} backward passes. Give "
                "each set of points an input and an output of its own, or use `method='lbfgs'`.",
                stacklevel=7,
            )

    def __call__(self, weights: np.ndarray) -> np.ndarray:
        """The matrix at `weights`, which the model must hold now. The caller may overwrite it."""
        if self._parts is not None:
            self._fill(self._parts)
            return self._matrix
        for at, rows in enumerate(self._rows):
            for entry in np.flatnonzero(rows >= 0):
                one_hot = np.arange(len(rows)) == entry
                self._matrix[rows[entry]] = self._squares.pull(weights, at, one_hot)
        return self._matrix

    def _by_example(self, batching: Batching) -> Iterator[tuple[np.ndarray, ExampleGradients]]:
        """For each entry of an example's outputs, its rows in the matrix and its gradients."""
        objective = self._squares.objective
        outputs = [_OneOutput(objective.model, at) for at in range(len(self._squares.shapes[0]))]
        for chunk, shapes, rows in zip(objective.chunks, self._squares.shapes, self._rows):
            blocks = np.split(rows, np.cumsum(list(map(math.prod, shapes))))
            for output, shape, block in zip(outputs, shapes, blocks):
                # An input with another number of rows is not one that this output reads.
                x = resize_rows(chunk.x, shape[0])
                for entry, places in enumerate(block.reshape(shape[0], -1).T):
                    if (places >= 0).any():
                        selection = Selection(Target.of(entry), preprocess=False)
                        question = Question(output, selection, batching, of_weights=True)
                        yield places, ExampleGradients(prepare(question, x))

    def _fill(self, parts: list[tuple[np.ndarray, ExampleGradients]]) -> None:
        for places, examples in parts:
            for step, found in examples.whole():
                rows, count = places[step.first_row : step.first_row + step.rows], step.rows
                kept = slice(None) if (rows >= 0).all() else rows >= 0
                block = np.zeros((count, self._matrix.shape[1]), examples.query.dtype)
                for path, gradients in found.items():
                    block[:, self._columns[id(examples.weights[path])]] = gradients.reshape(
                        count, -1
                    )
                self._matrix[rows[kept]] = block[kept]


class _OneOutput(keras.Model, Wraps):
    """One of a model's float outputs, as a matrix."""

    _adds = Adds.SELECTION

    def __init__(self, model: keras.Model, position: int) -> None:
        super().__init__(name=f"output_{position}", dtype=float_dtype(model), autocast=False)
        self.model, self.position, self.built = model, position, True

    def call(self, x: Structure) -> Tensor:
        return as_matrix([floats_of(self.model(x, training=False))[self.position]])
