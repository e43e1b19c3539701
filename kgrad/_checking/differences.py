"""Finite differences in low precision, with an estimate of their own error.

A whole tensor moves along one direction at a time, so the cost does not grow with its size. Each
output entry then takes its slope from the step that suits it: small where a kink is near, large
where rounding dominates.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

_RATIO = 4
#: How much further a wide ladder of steps goes, at each end.
_WIDENING = 4**6
#: How many standard errors an estimate is allowed to be off by.
_SAFETY = 5.0


@dataclasses.dataclass
class Slope:
    value: float
    uncertainty: float
    #: The plain central difference at each step.
    by_step: np.ndarray


def magnitude(values: np.ndarray) -> float:
    """The root mean square, or 1 for zeros."""
    return float(np.sqrt(np.mean(np.square(values, dtype="float64")))) or 1.0


def steps_for(values: np.ndarray, epsilon: float, wide: bool = False) -> np.ndarray:
    """Falling powers of two, which can be added to `values` without rounding."""
    size, reach = magnitude(values), _WIDENING if wide else 1
    largest = max(size, 1.0) / 4 * reach
    finest = max(
        min(size, 1.0) * max(epsilon, 2.0**-36) * 32 / reach, np.abs(values).max() * epsilon * 4
    )
    count = min(20 + 12 * wide, max(4, int(math.log(largest / finest, _RATIO)) + 1))
    return 2.0 ** math.ceil(math.log2(finest)) * float(_RATIO) ** np.arange(count)[::-1]


def slope(
    evaluate: Callable[[float], np.ndarray], steps: np.ndarray, upstream: np.ndarray, epsilon: float
) -> Slope:
    """The derivative of `upstream @ evaluate(t)` at t = 0."""
    middle = evaluate(0.0)
    above, below = (np.stack([evaluate(sign * step) for step in steps]) for sign in (1, -1))
    h = steps[:, None]
    with np.errstate(all="ignore"):  # Large steps may leave the function's domain.
        central = (above - below) / (2 * h)
        asymmetry = (above + below - 2 * middle) / (2 * h)
        noise = _rounding_noise(middle, central, asymmetry, h, epsilon) / h

        # An output that no step moves does not depend on these entries, however large it is.
        noise *= ((above != middle) | (below != middle)).any(axis=0) | (above == middle).all()
        errors = noise.copy()
        for k in range(len(steps) - 1):
            # A step is only as good as its agreement with every finer one, rounding aside.
            beyond_noise = np.abs(central[k] - central[k + 1 :]) - 3 * noise[k + 1 :]
            # Curvature makes the left and right slopes differ in proportion to the step. A kink
            # makes them differ by a constant.
            kink = np.abs(asymmetry[k] - _RATIO * asymmetry[k + 1]) / (_RATIO - 1)
            neighbour = np.abs(central[k] - central[k + 1])
            errors[k] = np.maximum.reduce([errors[k], neighbour, kink, beyond_noise.max(axis=0)])
        errors = np.nan_to_num(errors[:-1], nan=np.inf, posinf=np.inf)
        best = errors.argmin(axis=0), np.arange(len(middle))
        value = float(upstream @ central[best])
        drift = abs(upstream @ (central[best] - central[1:][best]))
        uncertainty = _SAFETY * float(np.linalg.norm(upstream * errors[best])) + drift
        by_step = central @ upstream
    if not (math.isfinite(value) and math.isfinite(uncertainty)):
        return Slope(0.0, math.inf, by_step)
    return Slope(value, uncertainty, by_step)


def _rounding_noise(
    middle: np.ndarray, central: np.ndarray, asymmetry: np.ndarray, h: np.ndarray, epsilon: float
) -> np.ndarray:
    """How far off each output is by rounding: what its size implies, or the finest steps show."""
    seen = np.maximum(np.abs(np.diff(central[-3:], axis=0)), np.abs(asymmetry[-2:])) * h[-2:]
    seen = np.nan_to_num(seen, posinf=0).max(axis=0)
    typical = np.median(seen[seen > 0]) if seen.any() else 0.0
    return np.maximum.reduce([epsilon * np.abs(middle), seen, np.full_like(seen, typical)])
