"""Other ways to write an op, with the same values and the right derivatives."""

import math
from collections.abc import Callable

from keras import ops

from kgrad._backend.interface import Tensor

# With this many terms, the series of sin(t) / t is exact in float64 for t below 1.
_SINC_TERMS = 10


def sinc(x: Tensor) -> Tensor:
    """A series near zero, where the derivatives of the quotient cancel or divide by zero."""
    t = x * math.pi
    is_small = ops.abs(t) < 1
    near, far = ops.where(is_small, t, 0.0), ops.where(is_small, 1.0, t)
    series = ops.ones_like(t)
    for k in range(_SINC_TERMS, 0, -1):
        series = 1 - near * near * series / (2 * k * (2 * k + 1))
    return ops.where(is_small, series, ops.sin(far) / far)


def power_slope(power: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """The derivative of `power(x, y)` in `x`. That of 0 ** 0 is 0, where the formula gives NaN."""
    is_constant = ops.logical_and(ops.equal(x, 0), ops.equal(y, 0))
    return y * power(x, ops.where(is_constant, ops.zeros_like(y), y - 1))


def exponent_slope(x: Tensor, result: Tensor) -> Tensor:
    """The derivative of `result = x ** y` in `y`. It is 0 at a base of 0."""
    return result * ops.log(ops.where(ops.equal(x, 0), ops.ones_like(x), x))
