"""Integrate along one row's path, by halving the panels of Simpson's rule where they are worst.

A pass gives the target's value as well as its gradient. So a panel knows its own error: the shares
must add up to the change of the target across it. Errors of single shares can cancel in that sum.
They show in how far the shares moved when the panel's parent was halved.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

MAX_POINTS = 513
#: A row holds the shares of this many points between rounds. Others are computed again if needed.
MAX_HELD = 64
FLOAT32_ROUNDING = 1e-6
# A half type's spacing is about this share of the error that its arithmetic gathers.
_SPACING = 0.3
_FIRST_PANELS = 4
#: How much of the move of the shares counts as the error that is left in each half.
_SHARE_OF_MOVE = 3 / 16
# Where the shares cancel, the change of the target is no measure, and this part of the largest is.
_SHARE_OF_LARGEST = 0.1


class _Point(NamedTuple):
    value: float
    #: The gradient times the length of the path, as a vector.
    shares: np.ndarray


@dataclasses.dataclass
class _Panel:
    start: float
    stop: float
    #: It is infinite until the panel has been measured, and if its gradients are not finite.
    error: float = math.inf

    @property
    def middle(self) -> float:
        return (self.start + self.stop) / 2

    @property
    def positions(self) -> tuple[float, float, float]:
        return self.start, self.middle, self.stop

    @property
    def halves(self) -> list["_Panel"]:
        return [_Panel(self.start, self.middle), _Panel(self.middle, self.stop)]

    @property
    def can_be_halved(self) -> bool:
        quarter = (self.middle + self.stop) / 2
        return float(np.float32(quarter)) == quarter and quarter > 1e-30


class Path:
    """Ask it which `positions` it wants, `add` what the model gives there, and `advance`.

    Args:
        tolerance: The error to reach, as a share of the target's change.
        rounding: The relative error of the model's arithmetic.
    """

    def __init__(self, tolerance: float, rounding: float) -> None:
        self._tolerance, self._rounding = tolerance, rounding
        self._points: dict[float, _Point] = {}
        self._panels: list[_Panel] = []
        edges = np.linspace(0, 1, _FIRST_PANELS + 1).tolist()
        #: The panels that the next `advance` halves.
        self._chosen = list(map(_Panel, edges, edges[1:]))
        self._total: np.ndarray = np.zeros(())
        #: The change of the target from the baseline to the data.
        self.change = math.nan
        #: How many points have been evaluated.
        self.steps = 0
        self._values: list[float] = []

    @property
    def positions(self) -> list[float]:
        """Where the next round needs the gradient, from 0 to 1. It is empty at the end."""
        wanted = {at for panel in self._chosen for half in panel.halves for at in half.positions}
        return sorted(wanted - self._points.keys())

    @property
    def shares(self) -> np.ndarray:
        is_finite = all(math.isfinite(panel.error) for panel in self._panels)
        return self._total if is_finite else self._total * math.nan

    @property
    def is_accurate(self) -> bool:
        """What rounding may explain ends the halving, but it is no part of the tolerance."""
        errors = sum(panel.error for panel in self._panels), abs(self._total.sum() - self.change)
        return max(*errors, self._resolution / 2) <= self._allowed + self._float32_error

    def add(self, position: float, value: float, shares: np.ndarray) -> None:
        self._points[position] = _Point(float(value), shares)
        self.steps += 1
        self._values += [float(value)] * math.isfinite(value)

    def choose_another(self) -> bool:
        """Have the next round halve one more panel, the worst. Return whether there was one."""
        # A panel needs two new points, or five if its own have been dropped.
        has_room = self.steps + len(self.positions) + 5 <= MAX_POINTS
        has_room &= len(self._chosen) < MAX_HELD // 4
        left = (at for at, panel in enumerate(self._panels) if panel.can_be_halved)
        if not has_room or (at := next(left, None)) is None:
            return False
        self._chosen.append(self._panels.pop(at))
        return True

    def advance(self) -> None:
        """Halve the chosen panels, and choose those whose errors alone exceed the tolerance."""
        if is_first := not self._total.ndim:
            self.change = self._points[1].value - self._points[0].value
            self._measure_rounding()
        with np.errstate(invalid="ignore", over="ignore"):
            for panel in self._chosen:
                self._halve(panel, is_counted=not is_first)
        self._chosen = []
        self._panels.sort(key=lambda panel: -panel.error)
        while math.isfinite(self.change) and self._open_error > self._allowed:
            if not self.choose_another():
                break
        held = [at for panel in self._chosen + self._panels for at in panel.positions]
        kept = list(dict.fromkeys(at for at in held if at in self._points))[:MAX_HELD]
        self._points = {at: self._points[at] for at in kept if self._chosen}

    def _measure_rounding(self) -> None:
        """A large offset adds to the error only if the target itself is rounded to a half type."""
        values = np.array(self._values or [0], "float32")
        size = float(np.abs(values).max())
        with np.errstate(over="ignore"):
            is_rounded = not (values.view("uint32") & 0xFFFF).any()
            is_rounded |= bool((values.astype("float16") == values).all())
        self._float32_error = FLOAT32_ROUNDING * size
        is_half = is_rounded and self._rounding > FLOAT32_ROUNDING
        #: The distance between two values that the target can take.
        self._resolution = _SPACING * self._rounding * size if is_half else 0.0
        spread = self._rounding * min(size, float(np.ptp(values)))
        self._noise = max(spread, self._resolution, self._float32_error)

    @property
    def _allowed(self) -> float:
        largest = _SHARE_OF_LARGEST * np.abs(self._total).max()
        return self._tolerance * max(abs(self.change), largest)

    @property
    def _open_error(self) -> float:
        return sum(panel.error for panel in self._panels if panel.can_be_halved)

    def _halve(self, panel: _Panel, is_counted: bool) -> None:
        before, (left, right) = self._integral(panel)[0], panel.halves
        (of_left, left.error), (of_right, right.error) = map(self._integral, (left, right))
        after = of_left + of_right
        self._total = self._total + after - (before if is_counted else 0)
        moved = _SHARE_OF_MOVE * float(np.linalg.norm(after - before))
        left.error, right.error = max(left.error, moved), max(right.error, moved)
        self._panels += [left, right]

    def _integral(self, panel: _Panel) -> tuple[np.ndarray, float]:
        """The panel's shares, and by how much they miss the change of the target across it."""
        first, middle, last = (self._points[at] for at in panel.positions)
        width, change = panel.stop - panel.start, last.value - first.value
        by_middle = width * middle.shares.astype("float64")
        by_simpson = (2 * by_middle + width * (first.shares + last.shares) / 2) / 3
        of_middle, of_simpson = (abs(each.sum() - change) for each in (by_middle, by_simpson))
        # The gradient may be singular at an end, or as good as that, where the middle's is not.
        is_singular = not math.isfinite(of_simpson) or of_simpson > 16 * (of_middle + abs(change))
        shares, error = (by_middle, of_middle) if is_singular else (by_simpson, of_simpson)
        if not math.isfinite(error):
            return np.zeros_like(shares), math.inf
        return shares, max(0.0, error - self._noise)
