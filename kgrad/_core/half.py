"""Pull back through float16, in which small gradients underflow and large ones overflow."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from kgrad._backend import Tensor
from kgrad._backend.patches import LastingPatches
from kgrad._core.passes import running
from kgrad._core.tensors import at_least_float32

# The largest upstream entry is brought to each of these in turn; float16 ends near 2**16.
_SCALES = (2.0**8, 2.0**15)
# For weights, the sum of the upstream's entries is brought to this one first.
_SUM_SCALE = 2.0**12
# A derivative through a scale is divided by it, so a larger one would push that out of range.
_MAX_NESTED_SCALE = 2.0**12


def recovered_pull(
    pull: Callable[[list[Tensor]], list[Tensor]],
    upstreams: list[Tensor],
    *,
    is_nested: bool,
    of_weights: bool,
) -> list[Tensor]:
    """`pull(upstreams)`, with each entry taken from the largest scale at which it is finite.

    `is_nested` says that whoever differentiates the result scales its own upstream too. That
    derivative then also goes through a scaled pass. Otherwise it goes through the plain one.
    """
    upstreams = list(map(at_least_float32, upstreams))
    given = list(map(ops.stop_gradient, upstreams))
    unit = _inverse(functools.reduce(ops.maximum, [ops.max(ops.abs(each)) for each in given]))
    factors = [unit * scale for scale in _SCALES]
    if of_weights and any(len(each.shape) for each in given):
        # A weight's gradient adds up all positions, and may overflow at both of those.
        for_sums = _inverse(sum(ops.sum(ops.abs(each)) for each in given)) * _SUM_SCALE
        factors.insert(0, ops.minimum(ops.maximum(for_sums, 1), factors[0]))

    def scaled(tensors: list[Tensor], factor: Tensor) -> list[Tensor]:
        return [at_least_float32(g) / factor for g in pull([each * factor for each in tensors])]

    trials = [list(map(ops.stop_gradient, scaled(given, each))) for each in factors]
    factor = ops.ones_like(unit)
    for tried, trial in zip(factors, trials if is_nested else ()):
        is_finite = ops.all(ops.stack([ops.all(ops.isfinite(each)) for each in trial]))
        factor = ops.where(is_finite, ops.minimum(tried, unit * _MAX_NESTED_SCALE), factor)
    gradients = scaled(upstreams, factor) if is_nested else pull(upstreams)
    best = list(map(at_least_float32, gradients))
    for trial in trials:
        best = [ops.where(ops.isfinite(new), new, old) for new, old in zip(trial, best)]
    return [
        gradient + ops.stop_gradient(ops.cast(value, gradient.dtype) - gradient)
        for gradient, value in zip(gradients, best)
    ]


def _inverse(size: Tensor) -> Tensor:
    """About 1 / size, as a power of two, so that scaling rounds nothing."""
    return ops.power(2.0, -ops.ceil(ops.log2(ops.maximum(size, 1e-20))))


def _convert_input(original: Any, policy: keras.DTypePolicy, *args: Any, **kwargs: Any) -> Any:
    if policy.compute_dtype == "float16":
        for trace in running.traces:
            trace.half |= trace.finds_half
    return original(policy, *args, **kwargs)


#: Tells the open traces when a tensor enters a float16 layer, which a plain function would hide.
noting_half = LastingPatches(
    {(keras.DTypePolicy, "convert_input"): _convert_input}, when=lambda: running.traces
)
