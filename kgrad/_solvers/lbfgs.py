"""SciPy's L-BFGS-B (Byrd, Lu, Nocedal and Zhu, 1995)."""

import contextlib
from collections.abc import Callable

import numpy as np

from kgrad._solvers.objective import CONVERGED, NOT_FINITE, Objective

# The tolerances are off: below a loss of 1, SciPy's are absolute.
_OPTIONS = {"maxcor": 100, "ftol": 0, "gtol": 0, "maxiter": 2**30, "maxfun": 2**30, "maxls": 40}
_SHORTEST_FIRST_STEP = 1e-6


class _NotFinite(Exception):
    pass


class Lbfgs:
    def __init__(self, objective: Objective, _: int | None) -> None:
        self._objective = objective
        objective(objective.best)

    def solve(self, after_iteration: Callable[[], None]) -> str:
        """Starts afresh from the best weights for as long as that helps. Returns why it stopped."""
        first_step = 1.0
        while first_step >= _SHORTEST_FIRST_STEP:
            before = self._objective.lowest
            with contextlib.suppress(_NotFinite):
                self._descend(first_step, after_iteration)
                if self._objective.lowest == before:
                    return CONVERGED
                continue
            if self._objective.lowest < before:
                after_iteration()
            else:
                first_step /= 10
        return NOT_FINITE

    def _descend(self, first_step: float, after_iteration: Callable[[], None]) -> None:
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
            options=_OPTIONS,
        )
