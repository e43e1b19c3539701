"""Levenberg-Marquardt, in float64 and in the smaller of the spaces of weights and of residuals."""

from collections.abc import Callable

import numpy as np

from kgrad._engine.memory import require_bytes
from kgrad._solvers.jacobian import OutputJacobian
from kgrad._solvers.objective import CONVERGED, NOT_FINITE, Objective
from kgrad._solvers.squares import Point, Squares

_FIRST_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 1e-3, 1e-18, 1e8
_CORRECTIONS = 3
# A correction that is longer than this share of its step is not to be trusted.
_MAX_CORRECTION = 0.75

#: Takes the residuals and the gradient of the rest, and gives the step.
_Solve = Callable[[np.ndarray, np.ndarray], np.ndarray]


class LevenbergMarquardt:
    def __init__(self, objective: Objective, batch_size: int | None) -> None:
        self._objective, self._squares = objective, Squares(objective)
        self._batch_size, self._wanted = batch_size, np.zeros(0, bool)
        self.restart()

    def restart(self) -> None:
        """Start from the objective's best weights, and assume nothing more of its loss."""
        objective, before = self._objective, self._wanted
        self._point = self._squares.at(objective.best)
        self._wanted = self._squares.curvatures(self._point, check=True) > 0
        #: The Hessian of the terms that are not residuals, such as regularizers. It is a vector if
        #: it is diagonal, and otherwise a matrix that BFGS updates learn.
        self._rest = self._squares.rest_curvatures(self._point)
        rows, size = int(np.count_nonzero(self._wanted)), len(objective.best)
        side = size if self._rest is None else min(rows, size)
        require_bytes(
            f"Levenberg-Marquardt on {rows:,} residuals and {size:,} weights",
            8 * (2 * rows * size + 4 * side**2),
            "Use `method='lbfgs'`, or fewer rows or weights",
        )
        self._learns = self._rest is None
        if not np.array_equal(before, self._wanted):
            self._jacobian = OutputJacobian(self._squares, self._wanted, self._batch_size)

    def solve(self, after_iteration: Callable[[], None]) -> str:
        """Iterate until the loss stops falling, and return the reason for stopping."""
        damping = None
        while True:
            point = self._point
            roots = np.sqrt(self._squares.curvatures(point)[self._wanted])
            jacobian = self._jacobian(point.weights)
            jacobian *= roots[:, None]
            system = _System(jacobian, self._rest)
            if not np.isfinite(system.scale):
                return NOT_FINITE
            damping = _FIRST_DAMPING * system.scale if damping is None else damping
            candidate, gain_ratio, damping = self._search(system, damping, roots)
            if not candidate.loss < point.loss:
                if gain_ratio is None:  # Rounding hides the gain, but the step still adds digits.
                    self._objective.best = candidate.weights
                return CONVERGED if np.isfinite(candidate.loss) else NOT_FINITE
            damping /= 10 if gain_ratio is None or abs(gain_ratio - 1) < 1e-2 else 3
            if self._learns:
                self._rest = _secant(
                    self._rest, candidate.weights - point.weights, candidate.rest - point.rest
                )
            self._point = candidate
            after_iteration()

    def _search(
        self, system: "_System", damping: float, roots: np.ndarray
    ) -> tuple[Point, float | None, float]:
        """Repeat `_try` with other dampings until the loss falls or none is left to try.

        It returns the result of the last try, and the damping that it used.
        """
        least, rising = _LEAST_DAMPING * system.scale, False
        damping = max(damping, least)
        while True:
            candidate, gain_ratio = self._try(system, damping, roots)
            exhausted = (
                (rising or damping <= least)
                if gain_ratio is None
                else damping > _MOST_DAMPING * system.scale
            )
            if candidate.loss < self._point.loss or exhausted:
                return candidate, gain_ratio, damping
            # Where weights differ in scale, too much damping can make the gain too small to see.
            rising = gain_ratio is not None
            damping = damping * 3 if rising else max(least, damping / 100)

    def _try(
        self, system: "_System", damping: float, roots: np.ndarray
    ) -> tuple[Point, float | None]:
        """The best point along one step and its corrections, and the gain ratio there.

        The gain ratio is the actual fall of the loss over the predicted one. It is `None` if both
        are below the rounding of the loss.

        A correction solves again, with the same factors, for the residuals where the step ended.
        That follows a curved valley at a small part of the cost of a new Jacobian.
        """
        start = best = self._point
        failed = start._replace(loss=np.inf)
        try:
            solve = system.factor(damping)
        except np.linalg.LinAlgError:
            return failed, 0.0
        step, predicted, found = np.zeros_like(start.weights), 0.0, failed
        for turn in range(1 + _CORRECTIONS):
            residuals = np.divide(best.slopes[self._wanted], roots, where=roots > 0, out=0 * roots)
            change = solve(residuals, best.rest + damping * step)
            if not turn:
                gradient = residuals @ system.jacobian + start.rest
                predicted = change @ (damping * change - gradient) / 2
                length = np.linalg.norm(change)
            elif np.linalg.norm(change) > _MAX_CORRECTION * length:
                break
            step = step + change
            best = self._squares.at(start.weights + step)
            finite = np.isfinite(best.slopes).all() and np.isfinite(best.rest).all()
            if not (finite and best.loss < found.loss):
                break
            found = best
        rounding = 4 * np.finfo(self._objective.dtype).eps * abs(start.loss)
        if max(predicted, found.loss - start.loss) <= rounding:
            return found, None
        return found, (start.loss - found.loss) / max(predicted, 1e-300)


class _System:
    """`(J'J + rest + damping) step = -(J'r + g)`."""

    def __init__(self, jacobian: np.ndarray, rest: np.ndarray | None) -> None:
        rows, size = jacobian.shape
        self.jacobian, self._rest = jacobian, np.zeros(size) if rest is None else rest
        self._dual = rest is not None and rest.ndim == 1 and rows < size
        self._gram = jacobian @ jacobian.T if self._dual else jacobian.T @ jacobian
        trace = self._rest.sum() if self._rest.ndim == 1 else np.trace(self._rest)
        #: The mean eigenvalue.
        self.scale = (np.trace(self._gram) + trace) / size or 1.0

    def factor(self, damping: float) -> _Solve:
        from scipy import linalg

        jacobian, rest = self.jacobian, self._rest
        if self._dual:  # By Woodbury's identity.
            inverse = 1 / (rest + damping)
            matrix = (jacobian * inverse) @ jacobian.T if rest.any() else self._gram / damping
            matrix[np.diag_indices_from(matrix)] += 1
        else:
            matrix = self._gram + rest if rest.ndim == 2 else self._gram.copy()
            matrix[np.diag_indices_from(matrix)] += damping + (rest if rest.ndim == 1 else 0)
        factors = np.linalg.cholesky(matrix).T, False

        def solve(residuals: np.ndarray, gradient: np.ndarray) -> np.ndarray:
            if not self._dual:
                return -linalg.cho_solve(
                    factors, residuals @ jacobian + gradient, check_finite=False
                )
            inner = linalg.cho_solve(
                factors, residuals - jacobian @ (inverse * gradient), check_finite=False
            )
            return -inverse * (gradient + inner @ jacobian)

        return solve


def _secant(matrix: np.ndarray | None, step: np.ndarray, change: np.ndarray) -> np.ndarray | None:
    """The BFGS update of a Hessian, from the `change` of the gradient along `step`."""
    if (curvature := change @ step) <= 1e-10 * np.linalg.norm(change) * np.linalg.norm(step):
        return matrix
    matrix = np.eye(len(step)) * curvature / (step @ step) if matrix is None else matrix
    image = matrix @ step
    return matrix + np.outer(change, change / curvature) - np.outer(image, image / (image @ step))
