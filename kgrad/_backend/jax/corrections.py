"""Derivatives that JAX gets wrong or lacks.

Inside kgrad's passes, and on their thread alone, each such op is computed in another way. Each
correction takes the original function and its arguments.
"""

import inspect
import re
from typing import Any

import jax
import jax.numpy as jnp

from kgrad._backend import forms
from kgrad._backend.interface import Tensor
from kgrad._backend.patches import Patches

# With this many terms, the series of `i0` is exact in float64 for arguments below 1.
_BESSEL_TERMS = 10
_NAMED = r"Differentiation rule for '(\w+)' not implemented|(\w+) gradients are only implemented"
_UNNAMED = {
    "Derivatives of non-symmetric eigenvectors": "`eig`",
    "JVP not implemented for full matrices": "`svd` with `full_matrices=True`",
    "does not work for lax.while_loop": "a loop with no fixed length",
    "Pure callbacks do not support JVP": "a call of NumPy or Python",
    "Linearization failed to produce known values": "a kernel, such as one of Pallas",
}


@jax.custom_jvp
def _float_power(x: Tensor, y: Tensor) -> Tensor:
    return jax.lax.pow(x, y)


_float_power.defjvps(
    lambda dx, _, x, y: dx * forms.power_slope(_float_power, x, y),
    # A base below zero has no such derivative, and a fixed exponent must not turn that into NaN.
    lambda dy, result, x, _: dy * forms.exponent_slope(jnp.maximum(x, 0), result),
)


def _power(original: Any, x: Any, y: Any) -> Tensor:
    """With a float for the exponent, a derivative at a base of 0 ends as 0 times infinity."""
    result = original(x, y)
    if isinstance(y, int) or not isinstance(result, jax.core.Tracer):
        return result
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return result
    return _float_power(*(jnp.broadcast_to(t, result.shape).astype(result.dtype) for t in (x, y)))


def _vander(original: Any, x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return original(x, N, increasing)
    exponents = jnp.arange(len(x) if N is None else N, dtype=x.dtype)
    return _power(jnp.power, x[:, None], exponents if increasing else exponents[::-1])


def _i0(original: Any, x: Tensor) -> Tensor:
    """JAX takes the absolute value first, so its second derivative at 0 is 0 and not a half."""
    is_small = jnp.abs(x) < 1
    quarter, series = jnp.square(jnp.where(is_small, x, 0)) / 4, 1.0
    for k in range(_BESSEL_TERMS, 0, -1):
        series = 1 + series * quarter / (k * k)
    return jnp.where(is_small, series, original(jnp.where(is_small, 1, x)))


def _ldexp(original: Any, x: Tensor, n: Tensor) -> Tensor:
    """JAX hands a zero on as it is, with a slope of 1."""
    is_zero = x == 0
    slope = original(jnp.ones_like(x), jnp.where(is_zero, n, 0))
    return jnp.where(is_zero, x * jnp.nan_to_num(slope), original(x, n))


def _det(original: Any, matrix: Tensor) -> Tensor:
    """At a singular matrix, JAX's second derivative is NaN.

    A determinant is affine along any matrix of rank one, so it is the mean of two that are not 0.
    """
    size = matrix.shape[-1]
    if size <= 3 or not jnp.issubdtype(matrix.dtype, jnp.floating):  # Those have closed forms.
        return original(matrix)
    fixed, ramp = jax.lax.stop_gradient(matrix), jnp.arange(1, size + 1, dtype=matrix.dtype)
    scale = jnp.abs(fixed).max((-2, -1), keepdims=True) * (original(fixed) == 0)[..., None, None]
    step = scale * jnp.outer(jnp.sin(ramp), jnp.cos(ramp))
    return (original(matrix + step) + original(matrix - step)) / 2


def _logaddexp(_: Any, x: Any, y: Any) -> Tensor:
    """JAX's needs its `custom_jvp` at a tie, and a `scan` drops those above the first order."""
    high, low = jnp.where(x >= y, x, y), jnp.where(x >= y, y, x)
    is_finite = jnp.isfinite(high)
    gap = jnp.where(is_finite, low, 0) - jnp.where(is_finite, high, 0)
    return high + jnp.log1p(jnp.exp(gap))


def _followed_rule(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a `jax.custom_vjp`, such as `keras.ops.custom_gradient`, with its rule at every order.

    Above the first, JAX differentiates the code that made its outputs, which may round them.
    """
    if function.fwd is None or function.symbolic_zeros or hasattr(function, "follows_itself"):
        return original(function, *args, **kwargs)
    twin = jax.custom_vjp(function.fun, function.nondiff_argnums)
    twin.defvjp(lambda *inputs: (original(twin, *inputs), function.fwd(*inputs)[1]), function.bwd)
    return original(twin, *args, **kwargs)


def _followed_jvp(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Inside a loop, JAX drops a `custom_jvp` above the first order, but keeps a `custom_vjp`."""
    is_traced = any(type(x).__name__ == "DynamicJaxprTracer" for x in jax.tree.leaves(args))
    is_jaxs_own = str(getattr(function.fun, "__module__", "")).startswith("jax.")
    if is_jaxs_own or not is_traced or function.jvp is None:
        return original(function, *args, **kwargs)
    bound = inspect.signature(function.fun).bind(*args, **kwargs)
    bound.apply_defaults()
    moving = [at for at in range(len(bound.args)) if at not in function.nondiff_argnums]

    def plain(values: list[Any]) -> Any:
        given = dict(enumerate(bound.args)) | dict(zip(moving, values))
        return original(function, *given.values())

    twin = jax.custom_vjp(plain)
    twin.defvjp(lambda values: (twin(values), values), lambda xs, up: jax.vjp(plain, xs)[1](up))
    vars(twin)["follows_itself"] = True
    return twin([bound.args[at] for at in moving])


corrections = Patches(
    {
        (jax.custom_jvp, "__call__"): _followed_jvp,
        (jax.custom_vjp, "__call__"): _followed_rule,
        (jnp.linalg, "det"): _det,
        (jnp, "logaddexp"): _logaddexp,
        (jax.nn, "softplus"): lambda _, x: _logaddexp(None, x, 0.0),
        (jax.nn, "log_sigmoid"): lambda _, x: -_logaddexp(None, -x, 0.0),
        (jnp, "sinc"): lambda _, x: forms.sinc(x),
        (jnp, "i0"): _i0,
        (jnp, "ldexp"): _ldexp,
        (jnp, "vander"): _vander,
        (jnp, "power"): _power,
        (jnp, "float_power"): _power,
        (jax.core.Tracer, "__pow__"): _power,
    }
)


def lacking_op(error: Exception) -> str | None:
    """The op for which JAX has no derivative, if that is what `error` says."""
    if found := re.search(_NAMED, str(error)):
        return f"JAX's `{found[1] or found[2]}`"
    return next((op for words, op in _UNNAMED.items() if words in str(error)), None)
