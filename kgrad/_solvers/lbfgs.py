"""SciPy's L-BFGS-B (Byrd, Lu, Nocedal and Zhu, 1995)."""

import math
import sys
from collections.abc import Callable

import numpy as np

from kgrad._engine.memory import ResultTooLargeError, total_memory
from kgrad._solvers.objective import CONVERGED, NOT_FINITE, Objective

# The tolerances are off: below a loss of 1, SciPy's are absolute.
_OPTIONS = {"ftol": 0, "gtol": 0, "maxiter": 2**30, "maxfun": 2**30, "maxls": 40}
_SHORTEST_FIRST_STEP = 1e-6
_BALANCING_ROUNDS = 6
# The units are measured again only once the loss has fallen by this share.
_CLEAR_GAIN = 1e-3
_LONGEST_HISTORY, _SHORTEST_HISTORY = 100, 3
# SciPy counts its workspace in 32 bits. Beside two vectors for each step of the history, it holds
# five more and a few small matrices.
_WORKSPACE, _FURTHER_VECTORS = 2**31 - 2**20, 5
# The copies of the weights that SciPy and kgrad hold outside that workspace.
_COPIES = 15


class _NotFinite(Exception):
    pass


def history_for(size: int) -> int:
    """How many steps to remember for `size` weights, within SciPy's limit and half the memory."""
    memory = total_memory() or sys.maxsize
    vectors = min(_WORKSPACE // size, memory // (16 * size) - _COPIES)
    steps = min(_LONGEST_HISTORY, (vectors - _FURTHER_VECTORS) // 2)
    if steps < _SHORTEST_HISTORY:
        raise ResultTooLargeError(
            f"L-BFGS on {size:,} weights has no room to remember {_SHORTEST_HISTORY} steps, in "
            "SciPy's workspace or in half of this machine's memory. Freeze some layers, or use "
            "`fit`."
        )
    return steps


class Lbfgs:
    def __init__(self, objective: Objective, _: int | None) -> None:
        self._objective, self._history = objective, history_for(len(objective.best))
        self.restart()

    def restart(self) -> None:
        self._objective(self._objective.best)

    def solve(self, after_iteration: Callable[[], None]) -> str:
        """Starts afresh from the best weights for as long as that helps. Returns why it stopped."""
        objective, first_step, units = self._objective, 1.0, np.ones(1)
        # The loss when the units were last measured.
        measured_at = math.inf
        while first_step >= _SHORTEST_FIRST_STEP:
            before = objective.lowest
            try:
                self._descend(first_step * units, after_iteration)
            except _NotFinite:
                if objective.lowest < before:
                    after_iteration()
                elif measured_at < math.inf:  # It had stalled already, at finite values.
                    return CONVERGED
                else:
                    first_step /= 10
                continue
            if objective.lowest < before:
                continue
            if (length := self._long_step()) is not None:
                first_step = max(first_step, length) if measured_at == math.inf else 1.0
                after_iteration()
            elif before and before < measured_at - _CLEAR_GAIN * abs(before):
                first_step, units, measured_at = 1.0, self._balanced_units(), before
            else:
                return CONVERGED
        return NOT_FINITE

    def _balanced_units(self) -> np.ndarray:
        """For each weight, about the change that would double the loss.

        Where weights differ widely in scale, the rounding in the stiff ones hides the gain in the
        others. This scales the rows of the Hessian to equal length (Ruiz, 2001), by differences.
        """
        objective, random = self._objective, np.random.default_rng(0)
        start = objective.best
        (loss, gradient), units = objective(start), np.abs(start) + np.abs(start).mean() + 1e-6
        for _ in range(_BALANCING_ROUNDS):
            moves = random.choice([-1e-2, 1e-2], (2, len(start)))
            changes = [objective(start + units * move)[1] - gradient for move in moves]
            lengths = 1e2 * units * np.abs(changes).mean(axis=0) / abs(loss)
            # A weight with no effect keeps its unit, and a change that was not finite shrinks it.
            units = units / np.sqrt(
                np.where(lengths == 0, 1, np.nan_to_num(lengths, nan=1e2)).clip(1e-4, 1e8)
            )
        return units

    def _long_step(self) -> float | None:
        """Take a step down the gradient that clearly lowers the loss, and return its length.

        The line search gives up if the gain of its first step is lost in the rounding of a large
        loss. So this tries lengths that promise all of the loss, a tenth of it, and so on.
        """
        objective = self._objective
        start = objective.best
        loss, gradient = objective(start)
        slope, rounding = np.linalg.norm(gradient), 4 * np.finfo(objective.dtype).eps
        share = 1.0
        while slope and loss and share > rounding:
            length = share * abs(loss) / slope
            objective(start - length * gradient / slope)
            if objective.lowest < loss - rounding * abs(loss):
                return float(length)
            share /= 10
        return None

    def _descend(self, first_step: np.ndarray, after_iteration: Callable[[], None]) -> None:
        from scipy import optimize

        start = self._objective.best

        def evaluate(steps: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = self._objective(start + first_step * steps)
            if not (np.isfinite(loss) and np.isfinite(gradient).all()):
                # SciPy's line search would stop at a loss that is not finite.
                raise _NotFinite
            return loss, first_step * gradient

        optimize.minimize(
            evaluate,
            np.zeros_like(start),
            jac=True,
            method="L-BFGS-B",
            callback=lambda _: after_iteration(),
            options={**_OPTIONS, "maxcor": self._history},
        )
