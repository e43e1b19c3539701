"""Judge the gradient of every tensor of a subject, at one order."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from kgrad._analysis.probes import attempt
from kgrad._checking import differences
from kgrad._checking.differences import magnitude
from kgrad._checking.report import Finding
from kgrad._checking.subject import Runner, Subject
from kgrad._core.lazy import lazy

_RANDOM_DIRECTIONS = 3
_NUDGE = 2.0**-8
# Gradients this far below the largest are measured apart from it.
_BAND = 2.0**-6
_MAX_BANDS = 5
# A slope within this many times the rounding of the outputs is zero.
_FLAT = 64
_BLUNT = "too flat or rough here for a sharp check"


class Comparison:
    def __init__(
        self,
        subject: Subject,
        order: int,
        rtol: float | None,
        atol: float | None,
        random: np.random.Generator,
    ) -> None:
        self._subject, self._order, self._random = subject, order, random
        self._rtol, self._atol = rtol, atol
        self._forward = Runner(subject.fn, subject.state)
        self._backward = Runner(subject.backward(subject.fn), subject.state)
        self._outputs = self._forward(subject.inputs)
        self._rules = self._forward.trace
        if order == 1 and not all(np.isfinite(output).all() for output in self._outputs):
            raise ValueError(
                "The output of `subject` is not finite at `inputs`, so it has no gradient there. "
                "Pass inputs from its domain."
            )
        # A declared nonlinear rule, such as clipping, is checked where it should not bite.
        size = max(subject.epsilon * 16, 2.0**-20) if self._rules.nonlinear_rules else 1.0
        dtype = "float64" if subject.epsilon < 1e-10 else "float32"
        self.upstreams = [
            np.asarray(size * random.standard_normal(y.shape), dtype) for y in self._outputs
        ]
        self._oracle = None
        if subject.reference is not None:
            self._oracle = Runner(subject.backward(subject.reference), subject.state)
            shapes = [y.shape for y in Runner(subject.reference, subject.state)(subject.inputs)]
            if shapes != [y.shape for y in self._outputs]:
                raise ValueError(
                    "`reference` must return outputs shaped like those of `subject`, "
                    f"{[y.shape for y in self._outputs]}. Received shapes: {shapes}"
                )
        elif self._rules.has_rules:
            self._oracle = Runner(subject.backward(subject.fn), subject.state, bypass_rules=True)

    def findings(self) -> list[Finding]:
        subject = self._subject
        claimed = self._pull(self._backward)
        found = dict(enumerate(self._basic_faults(claimed)))
        rest = [position for position, finding in found.items() if finding is None]
        judged = self._judge(rest, claimed)
        if suspects := [position for position, row in judged.items() if not row.passed]:
            # At a kink or a tie, two right answers can differ. A fault survives a nudge.
            with subject.moved(dict(enumerate(map(self._nudged, subject.values())))):
                if all(np.isfinite(output).all() for output in self._forward(subject.inputs)):
                    again = self._judge(suspects, self._pull(self._backward), (3, 5, 7, 11, 13))
                    judged |= {position: row for position, row in again.items() if row.passed}
        return [found[position] or judged[position] for position in found]

    def _pull(self, runner: Runner, factor: float = 1.0) -> list[np.ndarray]:
        upstreams = [np.asarray(upstream * factor, upstream.dtype) for upstream in self.upstreams]
        return [gradient / factor for gradient in runner([*self._subject.inputs, *upstreams])]

    def _finding(
        self,
        position: int,
        against: str,
        error: float,
        allowed: float,
        note: str = "",
        blunt: bool = False,
    ) -> Finding:
        name = self._subject.names[position]
        return Finding(name, self._order, against, float(error), float(allowed), note, bool(blunt))

    def _basic_faults(self, claimed: list[np.ndarray]) -> list[Finding | None]:
        """Non-finite gradients, and rules that are not linear in their upstream."""
        # Powers of two scale without rounding.
        large = 2.0**16 if self._subject.epsilon < 1e-6 else 4.0
        factors = () if self._rules.nonlinear_rules else (-large, 1 / large)
        scaled = [self._pull(self._backward, factor) for factor in factors]
        faults: list[Finding | None] = []
        for position, gradient in enumerate(claimed):
            fault = None
            if not np.isfinite(gradient).all():
                fault = self._finding(position, "itself", math.inf, 0, "not finite")
            elif scaled:
                gaps = [np.abs(other[position] - gradient) for other in scaled]
                error = max(gap[np.isfinite(gap)].max(initial=0) for gap in gaps)
                allowed = max(1e-3, 16 * self._subject.epsilon) * np.abs(gradient).max()
                if error > allowed + self._floor(position).max():
                    note = "not linear in its upstream; if on purpose, declare `linear=False`"
                    fault = self._finding(position, "itself", error, allowed, note)
            faults.append(fault)
        return faults

    def _judge(
        self, positions: list[int], claimed: list[np.ndarray], scales: Sequence[float] = (3,)
    ) -> dict[int, Finding]:
        expected = noise = None
        if self._oracle is not None:
            # Autodiff cannot follow every forward pass. Finite differences then judge alone.
            pull = functools.partial(self._pull, self._oracle)
            if (expected := pull() if self._subject.reference else attempt(pull)) is not None:
                noise = [np.abs(a - b) for a, b in zip(pull(3.0), expected)]
        # Where a backward pass cancels large terms, another scale rounds differently.
        again = [self._pull(self._backward, scale) for scale in scales]
        judged = {}
        for position in positions:
            gradient, sharp = claimed[position], None
            if expected is not None and noise is not None:
                sharp = self._against_oracle(
                    position, gradient, expected[position], noise[position]
                )
            if sharp is None or (sharp.passed and self._subject.reference is None):
                # Autodiff follows the rules of other decorators too, so differences must confirm a
                # pass.
                coarse = self._against_differences(
                    position,
                    gradient,
                    np.max([np.abs(each[position] - gradient) for each in again], axis=0),
                )
                sharp = coarse if sharp is None or sharp.blunt or not coarse.passed else sharp
            judged[position] = sharp
        return judged

    def _against_oracle(
        self, position: int, claimed: np.ndarray, expected: np.ndarray, noise: np.ndarray
    ) -> Finding | None:
        """Compare entry by entry. `None` if autodiff proves blind to part of the forward pass."""
        autodiff = self._subject.reference is None
        if autodiff and not (np.isfinite(expected).all() and expected.any()):
            return None
        epsilon = self._subject.epsilon
        rtol = max(2e-4, 16 * epsilon) if self._rtol is None else self._rtol
        atol = self._atol
        if atol is None:
            # By column, since columns may differ in scale.
            scale = _by_column(np.abs(expected))
            atol = max(2e-5, 8 * epsilon) * scale + 16 * _by_column(noise) + self._floor(position)
            atol = atol + 8 * epsilon * np.abs(expected).max()
        error, allowed = np.abs(claimed - expected), atol + rtol * np.abs(expected)
        wrong = ~(error <= allowed)
        if wrong.any() and autodiff:
            direction = np.sign(claimed - expected) * wrong
            slope = self._slope(position, direction)
            gaps = [abs(slope.value - np.sum(g * direction)) for g in (claimed, expected)]
            if gaps[0] < gaps[1] / 4 and gaps[1] > slope.uncertainty:
                return None
        at = np.unravel_index(np.argmax(np.nan_to_num(error - allowed, nan=np.inf)), error.shape)
        at = at if wrong.any() else np.unravel_index(np.argmax(error), error.shape)
        note = f"{claimed[at]:.4g} at {list(map(int, at))}, expected {expected[at]:.4g}"
        against = "autodiff" if autodiff else "reference"
        size = _by_column(np.abs(expected))
        blunt = (
            self._atol is None
            and ((atol > size / 2) & (size > _FLAT * self._floor(position))).any()
        )
        note = note if wrong.any() else _BLUNT * bool(blunt)
        return self._finding(position, against, error[at], allowed[at], note, blunt)

    def _against_differences(
        self, position: int, claimed: np.ndarray, noise: np.ndarray
    ) -> Finding:
        whole = self._measure(
            position, claimed, noise, np.ones(claimed.shape, bool), _RANDOM_DIRECTIONS
        )
        if not whole.passed:
            return whole
        # Large gradients drown small ones, so each band of sizes is measured on its own. That
        # includes the largest band if the measurement of the whole was inconclusive.
        bands, findings = list(_bands(claimed)), [whole]
        if whole.blunt and len(bands) > 1:
            findings = [self._measure(position, claimed, noise, bands[0], 1)]
        for band in bands[1:]:
            finding = self._measure(position, claimed, noise, band, 1)
            # Single entries may be small by chance, or zero behind a kink. A whole column of small
            # entries is a feature of another scale, so it is reported if it cannot be measured.
            columns = np.where(_by_column(~band), 0, _by_column(np.abs(claimed)))
            apart = ((columns > 0) & (columns < np.abs(claimed).max() * _BAND**2)).any()
            if not finding.passed or (finding.blunt and apart):
                findings.append(finding)
        return min(findings, key=lambda finding: (finding.passed, not finding.blunt))

    def _measure(
        self, position: int, claimed: np.ndarray, noise: np.ndarray, band: np.ndarray, randoms: int
    ) -> Finding:
        """Move the entries in `band`, along their gradient's signs and then along random ones."""
        part, count, epsilon = claimed * band, math.sqrt(band.sum()), self._subject.epsilon
        # Along the gradient's own signs an error of scale adds up; random signs find the rest.
        directions = [np.where(claimed < 0, -1.0, 1.0) * band]
        if count > 1:
            directions += list(
                (self._random.integers(0, 2, (randoms, *band.shape)) * 2.0 - 1) * band
            )
        rtol = max(2e-3, 32 * epsilon) if self._rtol is None else self._rtol
        floor = float(np.linalg.norm(self._floor(position) * band))
        rounding = 64 * epsilon * np.linalg.norm(part)
        if not band.all():  # If the backward pass cancels large terms, any entry may carry that.
            rounding += 8 * max(0, (noise - 64 * epsilon * np.abs(claimed)).max())
        atol = rounding + floor if self._atol is None else self._atol
        findings, wide = [], False
        for index, direction in enumerate(directions):
            stated = float(np.sum(claimed * direction))
            plain = atol + rtol * (np.abs(part).max() if index else abs(stated))
            plain += 8 * np.sum(noise * band) / (count if index else 1)
            slope, blunt = self._slope(position, direction, wide), False
            if not index:
                # The check is conclusive if it would notice an error of a fifth, or any slope where
                # zero is claimed.
                needed = max(abs(stated) / 5, _FLAT * floor)
                if slope.uncertainty > needed:
                    slope, wide = self._slope(position, direction, True), True
                blunt = slope.uncertainty + rounding > needed
            error, allowed = abs(slope.value - stated), plain + slope.uncertainty
            if error > allowed and (np.abs(slope.by_step - stated) <= plain).any():
                error = float(np.nanmin(np.abs(slope.by_step - stated)))
            if (
                error > allowed
                and wide
                and not (abs(slope.value + stated) <= allowed < abs(stated) / 2)
            ):
                # Long steps pass over ripples, so they prove a fault only if the sign is wrong.
                return self._finding(position, "differences", error, math.inf, _BLUNT, True)
            if (
                allowed < error <= allowed + self._residue * count
                and abs(slope.value) < abs(stated) / 4
            ):
                # Behind a saturated unit, what a rule returns may be nothing but rounding error.
                return self._finding(position, "differences", error, math.inf, _BLUNT, True)
            if error > allowed:
                note = f"slope {stated:.4g} along a test direction, measured {slope.value:.4g}"
                return self._finding(position, "differences", error, allowed, note)
            findings.append(
                self._finding(position, "differences", error, allowed, _BLUNT * bool(blunt), blunt)
            )
        return findings[0]

    def _slope(self, position: int, direction: np.ndarray, wide: bool = False) -> differences.Slope:
        subject, epsilon = self._subject, self._subject.epsilon
        start = subject.get(position).astype("float64")

        def evaluate(step: float) -> np.ndarray:
            subject.set(position, start + step * direction)
            return np.concatenate([output.ravel() for output in self._forward(subject.inputs)])

        upstream = np.concatenate([upstream.ravel() for upstream in self.upstreams])
        with subject.moved({position: start}):
            steps = differences.steps_for(
                start[direction != 0] if direction.any() else start, epsilon, wide
            )
            return differences.slope(evaluate, steps, upstream.astype("float64"), epsilon)

    def _nudged(self, values: np.ndarray) -> np.ndarray:
        size = np.where(values == 0, min(magnitude(values), 1.0), np.abs(values))
        return values + _NUDGE * size * self._random.uniform(-1, 1, values.shape)

    @lazy
    def _residue(self) -> float:
        """What rounding may leave of a gradient that should be zero, as in `1 - y**2` at 1."""
        outputs = max(float(np.abs(output).max(initial=0)) for output in self._outputs)
        upstream = max(magnitude(upstream) for upstream in self.upstreams)
        return 16 * self._subject.epsilon * upstream * min(outputs, 1.0)

    def _floor(self, position: int) -> np.ndarray:
        """The size below which a gradient counts as zero. It is lower for large inputs."""
        sizes = _by_column(np.abs(self._subject.get(position).astype("float64")))
        return self._residue / np.maximum(sizes / 16, 1)


def _by_column(values: np.ndarray) -> np.ndarray:
    """The largest value for each index of the last axis."""
    return values.max(axis=tuple(range(values.ndim - 1)))


def _bands(gradient: np.ndarray) -> Iterator[np.ndarray]:
    """Flags for the entries of one size, from the largest down. The last has all that remain."""
    sizes, left = np.abs(gradient), np.ones(gradient.shape, bool)
    for number in range(_MAX_BANDS):
        band = left & (sizes >= _BAND * sizes[left].max())
        if number == _MAX_BANDS - 1 or (number and _by_column(~left | band).all()):
            band = left
        yield band
        if not (left := left & ~band).any():
            return
