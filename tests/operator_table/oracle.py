"""Directional derivatives from differences of the forward pass, with no autodiff."""

import contextlib
import itertools
from typing import NamedTuple

import keras
import numpy as np

from tests.helpers.runtime import BACKEND

#: By order, the step at which rounding and curvature do about equal harm in float64.
_FINE_STEPS = {1: 1e-6, 2: 2e-5, 3: 4e-4}
_COARSE_STEPS = {1: (1e-3, 1e-2), 2: (1e-2, 3e-2), 3: (2e-2, 5e-2)}


class Estimate(NamedTuple):
    value: float
    uncertainty: float


@contextlib.contextmanager
def in_float64():
    with contextlib.ExitStack() as stack:
        if BACKEND == "jax":
            import jax

            flag = "jax_explicit_x64_dtypes"
            stack.callback(jax.config.update, flag, getattr(jax.config, flag))
        stack.callback(keras.config.set_x64_mode, keras.config.x64_mode())
        keras.config.set_x64_mode("explicit_x64")
        if BACKEND == "jax":
            stack.enter_context(jax.enable_x64())
        for setter in (keras.config.set_floatx, keras.config.set_dtype_policy):
            stack.callback(setter, "float32")
            setter("float64")
        yield


def _mixed_difference(function, x, directions, step):
    total = 0.0
    for signs in itertools.product((1, -1), repeat=len(directions)):
        total += np.prod(signs) * function(x + step * np.dot(signs, directions))
    return total / (2 * step) ** len(directions)


def fine(function, x, directions, aside):
    """The derivative along all the `directions`, for a function that is exact to float64.

    It is also taken at two distances to each side of `x`, along `aside`. Those values lie on a
    parabola unless `x` is a kink. A longer step shows whether the step was short enough.
    """
    step = _FINE_STEPS[len(directions)]
    far_left, left, middle, right, far_right = (
        _mixed_difference(function, x + side * 4 * step * aside, directions, step)
        for side in range(-2, 3)
    )
    jump = 2 * (right - left) - (far_right - far_left)
    bend, far_bend = left + right - 2 * middle, far_left + far_right - 2 * middle
    longer = _mixed_difference(function, x, directions, 2 * step)
    return Estimate(middle, abs(jump) + abs(4 * bend - far_bend) + abs(longer - middle))


def coarse(function, x, directions):
    """The same for a function that rounds to float32. Its steps are too long to see a kink."""
    estimates, rounding = [], np.finfo("float32").eps * (1 + abs(function(x)))
    for step in _COARSE_STEPS[len(directions)]:
        short, middle, long = (
            _mixed_difference(function, x, directions, step * factor) for factor in (1, 1.5, 2)
        )
        value = (4 * short - long) / 3  # This is Richardson's extrapolation.
        spread = 2 * max(abs(long - short), abs(middle - short))
        estimates.append(Estimate(value, spread + rounding / step ** len(directions)))
    return min(estimates, key=lambda each: np.nan_to_num(each.uncertainty, nan=np.inf))
