"""Kernels that autodiff cannot follow, such as Pallas's, inside a function that has a rule.

The forward pass of such a function runs under autodiff, which would fail at the kernel, though the
rule makes its derivative needless. So the kernel gets a derivative that fails only if it is used.
"""

import contextlib
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from kgrad._backend.interface import Tensor
from kgrad._backend.patches import Patches, Table

Result = TypeVar("Result")
#: By module, the primitive that it defines. Another release may keep it elsewhere.
_PRIMITIVES = {"jax._src.pallas.pallas_call": "pallas_call_p", "jax._src.ffi": "ffi_call_p"}
# This is how JAX words its failure to differentiate one.
_FAILURE = "Linearization failed to produce known values|cannot be differentiated"


def with_refusal(primals: list[Tensor], outputs: list[Tensor], message: str) -> list[Tensor]:
    """Attach a rule that raises, but only if a derivative needs it."""

    @jax.custom_vjp
    def identity(primals: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        return outputs

    def forward(*arguments: Any) -> Any:
        return identity(*custom_vjp_primal_tree_values(arguments)), None

    def backward(_: Any, upstreams: list[Any]) -> Any:
        if not all(isinstance(upstream, SymbolicZero) for upstream in upstreams):
            raise NotImplementedError(message)
        return None, None

    identity.defvjp(forward, backward, symbolic_zeros=True)
    return identity(primals, jax.lax.stop_gradient(outputs))


def _bind(original: Any, *arguments: Tensor, **parameters: Any) -> list[Tensor]:
    floats = [x for x in arguments if jnp.issubdtype(jnp.result_type(x), jnp.inexact)]
    with jax.disable_jit(False):
        outputs = original(*jax.lax.stop_gradient(arguments), **parameters)
    return with_refusal(
        floats,
        list(outputs),
        "This needs the derivative of a kernel that autodiff cannot follow. For one order more, "
        "have the rule use its `outputs` argument, and decorate each kernel that it calls with "
        "`kgrad.custom_gradient` too.",
    )


def _table() -> Table:
    with contextlib.suppress(ImportError):
        import jax.experimental.pallas  # noqa: F401
    found = (getattr(sys.modules.get(module), name, None) for module, name in _PRIMITIVES.items())
    return {(primitive, "bind"): _bind for primitive in found if primitive is not None}


_opaque = Patches(_table)


def past_kernels(run: Callable[[], Result]) -> Result:
    with _opaque.applied():
        try:
            return run()
        except ValueError as error:
            if not re.search(_FAILURE, str(error)):
                raise
        with jax.disable_jit():  # `jax.jit` had traced the kernel before, without the patch.
            return run()
