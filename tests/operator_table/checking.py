"""Compare kgrad's derivatives of one case with the oracle, at each point and order.

The gradient of order k is that of the one before it, along a random direction through all
arguments. So it holds the mixed derivatives too. Each argument's part of it is tested on its own.
"""

import contextlib
import functools
import re
import warnings

import numpy as np
from keras import tree

import kgrad
from tests.helpers.assertions import to_numpy
from tests.operator_table import oracle
from tests.operator_table.subject import MODES, Subject, compiled, derivatives, describe

ORDERS = 3
#: The words by which kgrad's own refusal of a derivative is known.
REFUSAL = re.compile(r"has no derivative.*`kgrad\.custom_gradient`", re.DOTALL)
_TOLERANCE, _UNCLEAR = 2e-3, 2e-2


class Check:
    """With `native`, that function takes the gradients in place of kgrad."""

    def __init__(self, case, native=None):
        self.case, self._native = case, native
        self.subject = Subject(case)
        self._estimates, self._ordinary = {}, None

    def run(self, mode, highest=ORDERS):
        """What happened at each order up to `highest`, and the details of what went wrong."""
        subject = self.subject
        forward = compiled(lambda x: (subject.scalar(x), subject.outputs(x)), mode)
        values, self._ordinary = {}, np.nan
        for name, x in subject.points.items():
            try:
                value, outputs = tree.map_structure(to_numpy, forward(x))
            except Exception as error:  # Keras lacks it here, or the point is outside its domain.
                if name == "ordinary":
                    return {"orders": ["no forward pass"] * highest, "details": [describe(error)]}
                continue
            if (abs(outputs) < 1e6).all():
                values[name] = value
            if name == "ordinary":
                self._ordinary = outputs
        orders, details, found = [], [], {}
        for order in range(highest, 0, -1):
            try:
                found = self._derivatives(order, mode, values)
                break
            except Exception as error:  # Any error but kgrad's own refusal is a finding.
                orders.insert(0, "refused" if REFUSAL.search(str(error)) else "error")
                details = [f"order {order}: {describe(error)}"]
        for order in range(highest - len(orders), 0, -1):
            verdicts = {
                name: self._judge(name, order, found[name], value, forward)
                for name, value in values.items()
            }
            if (
                isinstance(verdicts.get("saturated"), str)
                and np.isfinite(found["saturated"][order - 1]).all()
            ):
                # Arguments near 100 multiply the rounding of float32 by as much, at each order.
                again = self._saturated_in_float64(order, mode)
                verdicts["saturated"] = self._judge(
                    "saturated", order, again, values["saturated"], forward
                )
            wrong = [f"order {order}, {n}: {v}" for n, v in verdicts.items() if isinstance(v, str)]
            if wrong:
                orders.insert(0, "NaN" if all(" gave nan " in each for each in wrong) else "wrong")
            else:
                orders.insert(0, "right" if verdicts.get("ordinary") else "unclear")
            details = wrong + details
        return {"orders": orders, "details": details}

    def _directions(self, name):
        directions = self.case.random("directions").uniform(-1, 1, (ORDERS, self.subject.size))
        if name.endswith("tied"):  # Moving all tied entries together has a true derivative.
            flags = [np.full(spec.shape, spec.low is None).ravel() for spec in self.subject.specs]
            directions[:] = np.concatenate(flags)
        return directions

    def _saturated_in_float64(self, order, mode):
        with oracle.in_float64():
            return self._derivatives(order, mode, ["saturated"], "float64")["saturated"]

    def _derivatives(self, order, mode, names, dtype="float32"):
        """By point, the gradient of each order. Above the first, forward mode follows them."""
        subject = self.subject if dtype == "float32" else Subject(self.case, dtype)
        scalar, points = subject.scalar, self.subject.points

        def compute(x, directions):
            if self._native:
                return derivatives(scalar, order, x, directions, self._native)
            pushed = [kgrad.ops.jvp(scalar, x, directions[0])[1]] if order > 1 else []
            return derivatives(scalar, order, x, directions) + pushed

        program = compiled(compute, mode)
        return {
            name: to_numpy(
                program(points[name].astype(dtype), self._directions(name).astype(dtype))
            )
            for name in names
        }

    def _claims(self, name, order, found):
        """By what is tested: the directions of a derivative, and the number that was found."""
        directions, gradient = self._directions(name), found[order - 1].astype("float64")
        tests = {"all arguments": directions[-1]}
        if not name.endswith("tied"):
            random, tests = self.case.random(f"tests {order}"), {}
            for at, part in enumerate(self.subject.parts):
                tests[f"argument {at}"] = test = np.zeros(self.subject.size)
                test[part] = _away_from_zero(random, len(test[part]))
        claims = {w: ([*directions[: order - 1], t], gradient @ t) for w, t in tests.items()}
        if order == 2 and np.ndim(found[-1]) == 0:
            claims["forward mode"] = [directions[0]], float(found[-1])
        return claims

    def _judge(self, name, order, found, value, forward):
        """True if it agrees, `None` if the oracle cannot tell, or else what is wrong."""
        claims = self._claims(name, order, found)
        estimates = {
            what: self._estimate(name, what, along, value, forward)
            for what, (along, _) in claims.items()
        }
        # A sum along a direction may cancel, so errors are also set against the whole gradient.
        norm = np.linalg.norm(np.nan_to_num(found[order - 1].astype("d"), posinf=0, neginf=0))
        largest = max(abs(each.value) for each in estimates.values())
        floor = 0.2 * largest + 0.1 * min(norm, 100 * largest + 100) + 0.1
        if not all(e.uncertainty <= _UNCLEAR * (abs(e.value) + floor) for e in estimates.values()):
            return None
        may_be_kink, lower = name != "ordinary" and order > 1, found[: order - 1]
        if may_be_kink and self._judge(name, order - 1, lower, value, forward) is None:
            return None
        for what, (expected, uncertainty) in estimates.items():
            claim = claims[what][1]
            if not abs(claim - expected) <= _TOLERANCE * (abs(expected) + floor) + uncertainty:
                return f"{what} gave {claim:.4g} for {expected:.4g}"
        return True

    def _estimate(self, name, what, directions, value, forward):
        x, key = self.subject.points[name].astype("float64"), (name, what, len(directions))
        aside = _away_from_zero(self.case.random("aside"), len(x))
        aside = directions[0] if name.endswith("tied") else aside
        if (precise := self._precise) is not None:
            if key not in self._estimates:
                with oracle.in_float64(), np.errstate(all="ignore"):
                    self._estimates[key] = precise(x), oracle.fine(precise, x, directions, aside)
            precise_value, estimate = self._estimates[key]
            if np.isclose(precise_value, value, 1e-4, 1e-4):
                return estimate
        if name not in ("ordinary", "tied"):
            return oracle.Estimate(0.0, np.inf)
        # XLA may draw other noise from a seed, and then its value shows another function.
        other = (*key, round(float(value), 3))
        if other not in self._estimates:
            self._estimates[other] = oracle.coarse(
                lambda point: float(to_numpy(forward(point.astype("f"))[0])), x, directions
            )
        return self._estimates[other]

    @functools.cached_property
    def _precise(self):
        """The scalar in float64, or `None` if some step of it has only float32."""
        x = self.subject.points["ordinary"].astype("float64")
        with oracle.in_float64(), contextlib.suppress(Exception), warnings.catch_warnings():
            subject, mode = Subject(self.case, "float64"), MODES[len(MODES) // 2]
            program = compiled(lambda point: (subject.scalar(point), subject.outputs(point)), mode)

            def scalar(point):
                return float(to_numpy(program(point)[0]))

            # Through float32, a tiny step is lost in rounding.
            direction = self.case.random("precision").uniform(0.5, 1, len(x))
            slopes = [(scalar(x + h * direction) - scalar(x)) / h for h in (1e-9, 1e-7, 1e-5)]
            # Noise is drawn differently in float64, and that makes it another function.
            is_same = np.allclose(to_numpy(program(x)[1]), self._ordinary, 1e-4, 2e-5)
            if is_same and np.ptp(slopes) < 1e-2 * abs(slopes[-1]) + 1e-4:
                return scalar
        return None


def _away_from_zero(random, size):
    return random.uniform(0.5, 1, size) * random.choice([-1, 1], size)
