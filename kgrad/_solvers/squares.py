"""A loss as a sum of squares of the model's outputs, and whatever is left beside those."""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from kgrad._backend import Tensor
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.structures import float_positions, floats_of, replace_leaves
from kgrad._core.tensors import ramp
from kgrad._core.types import Structure
from kgrad._engine.programs import program_for
from kgrad._engine.query import Batch
from kgrad._solvers.chunks import output_shapes
from kgrad._solvers.objective import Objective
from kgrad._structure.layer_tree import all_layers

# Far enough to leave the quadratic part of a Huber loss.
_FAR = 1e4


class Point(NamedTuple):
    weights: np.ndarray
    loss: float
    #: The gradient in the outputs: those of each chunk in turn, flattened and joined.
    slopes: np.ndarray
    #: The gradient in the weights with the outputs held still: of regularizers and `add_loss`.
    rest: np.ndarray


class Squares:
    """Evaluates the loss around the model's outputs, and tests that it is quadratic in each."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self._program = objective, program_for(objective.model)
        #: For each chunk, the shapes of its float outputs.
        self.shapes = [output_shapes(objective.model, chunk.x) for chunk in objective.chunks]
        self._sizes = [sum(map(math.prod, shapes)) for shapes in self.shapes]
        self.size = sum(self._sizes)
        # A change of the outputs must not be lost in the rounding of large targets.
        targets = floats_of([chunk.argument[0] for chunk in objective.chunks])
        self._unit = max([1.0, *(float(np.abs(np.nan_to_num(y)).max()) / 1e3 for y in targets)])

    def at(self, weights: np.ndarray) -> Point:
        point = self._evaluate(weights, np.zeros(self.size))
        self.objective.note(weights, point.loss, np.append(point.rest, point.slopes))
        return point

    def curvatures(self, point: Point, *, check: bool = False) -> np.ndarray:
        """The loss's second derivative in each output."""

        def slopes(change: np.ndarray) -> np.ndarray:
            return self._evaluate(point.weights, self._unit * change).slopes / self._unit

        if not check:
            return (
                np.maximum(slopes(np.full(self.size, _FAR)) - point.slopes / self._unit, 0) / _FAR
            )
        if (found := constant_diagonal(slopes, self.size)) is None:
            raise _not_squares(
                "The loss is not a weighted sum of the squared errors of the outputs"
            )
        return found

    def rest_curvatures(self, point: Point) -> np.ndarray | None:
        """The second derivative of the other terms in each weight, or `None` if not diagonal."""
        still = np.zeros(self.size)
        found = constant_diagonal(
            lambda change: self._evaluate(point.weights + change, still).rest, len(point.weights)
        )
        if found is None:
            _require_squared_regularizers(self.objective.model)
        return found

    def pull(self, weights: np.ndarray, at: int, upstream: np.ndarray) -> np.ndarray:
        """For one chunk, the gradient of its outputs times `upstream`."""
        return self._run(at, weights, 0, np.zeros_like(upstream), upstream)[2]

    def by_chunk(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum(self._sizes)[:-1])

    def _evaluate(self, weights: np.ndarray, change: np.ndarray) -> Point:
        parts = enumerate(self.by_chunk(change))
        loss, slopes, rest = zip(*(self._run(at, weights, 1, c, 0 * c) for at, c in parts))
        total, rest = (np.sum(each, axis=0, dtype="float64") for each in (loss, rest))
        return Point(weights, float(total), np.concatenate(slopes, dtype="float64"), rest)

    def _run(self, at: int, weights: np.ndarray, *shared: float | np.ndarray) -> Structure:
        arrays = [np.asarray(each, self.objective.dtype) for each in shared]
        return self.objective.run(self._program, self._kernel, at, weights, *arrays)

    def _kernel(self, batch: Batch) -> Structure:
        """The value and gradients of `factor * loss(y + change) + upstream . y`.

        The outputs `y` are held constant inside the loss. One program thereby serves both
        `_evaluate` and `pull`.
        """
        flat, shares, factor, change, upstream = batch.shared

        def total(change: Tensor) -> Tensor:
            products = []

            def edit(outputs: Structure) -> Structure:
                leaves, moved, start = floats_of(outputs), [], 0
                for leaf in leaves:
                    part, y = (
                        slice(start, start + math.prod(leaf.shape)),
                        ops.cast(leaf, flat.dtype),
                    )
                    start = part.stop
                    products.append(ops.sum(y * ops.reshape(upstream[part], leaf.shape)))
                    y = ops.stop_gradient(y) + ops.reshape(change[part], leaf.shape)
                    moved.append(with_mask(y, get_mask(leaf)))
                return replace_leaves(outputs, float_positions(outputs), moved)

            loss = self.objective.loss(batch, shares, edit)
            return factor * ops.cast(loss, flat.dtype) + sum(products)

        return self.objective.differentiate(total, flat, change)


def constant_diagonal(gradient: Callable[[np.ndarray], np.ndarray], size: int) -> np.ndarray | None:
    """The diagonal of the Hessian, or `None` unless that is diagonal, constant and not negative."""
    random, start = np.random.default_rng(0), gradient(np.zeros(size))
    with np.errstate(all="ignore"):
        diagonal = (gradient(np.full(size, _FAR)) - start) / _FAR
        for change in (scale * random.standard_normal(size) for scale in (1, _FAR)):
            error = np.abs(gradient(change) - start - diagonal * change)
            slack = 1e-6 * np.abs(start) * (1 + np.abs(change) / _FAR)
            if not (error <= 1e-3 * np.abs(diagonal) * (np.abs(change) + 1) + slack).all():
                return None
    return diagonal if ((diagonal > 0) | ((diagonal == 0) & (start == 0))).all() else None


def _require_squared_regularizers(model: keras.Model) -> None:
    """Raise unless each regularizer grows fourfold when its argument doubles, as squares do."""
    found = [(w.regularizer, w.shape, f"weight '{w.path}'") for w in model.trainable_weights]
    found += [
        (each.activity_regularizer, (2, 3), f"layer '{each.name}'") for each in all_layers(model)
    ]
    for regularizer, shape, owner in found:
        if regularizer is not None:
            far = [float(regularizer(ramp(ops.ones(shape)) * size)) for size in (_FAR, 2 * _FAR)]
            if not math.isclose(far[1], 4 * far[0], rel_tol=1e-2) or getattr(
                regularizer, "l1", False
            ):
                raise _not_squares(f"The regularizer of {owner} is not a sum of squares")


def _not_squares(problem: str) -> ValueError:
    return ValueError(f"{problem}, as Levenberg-Marquardt needs. Use `method='lbfgs'`.")
