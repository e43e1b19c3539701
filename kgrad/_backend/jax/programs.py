"""Functions under `jax.jit`, with the variables that they use as further arguments."""

import contextlib
import re
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from kgrad._backend.interface import Program, Tensor, Tier, WeightsInUseError
from kgrad._backend.jax.control_flow import with_assignments
from kgrad._backend.keras_scopes import Scope, stored_value

_QUICK_COMPILING: dict[str, Any] = {"xla_backend_optimization_level": 0}
# XLA's older way to emit CPU code takes half the time. Other releases may not know the option.
if jax.__version_info__[:2] == (0, 10):
    _QUICK_COMPILING["xla_cpu_use_fusion_emitters"] = False
_thread = threading.local()


def program(tier: Tier, keeps_effects: bool) -> Program:
    def pure(values: list[Tensor], arrays: list[Tensor]) -> tuple[Any, dict[int, Tensor]]:
        """The result, and by their positions the new values of the variables."""
        fn, variables = _thread.subject
        in_branches = with_assignments.applied() if keeps_effects else contextlib.nullcontext()
        with Scope(zip(variables, values)) as scope, in_branches:
            result = fn([jnp.asarray(array) for array in arrays])
        if not keeps_effects:
            return result, {}
        require_carried(scope, variables)
        present = enumerate(zip(variables, scope.values_of(variables)))
        return result, {at: x for at, (variable, x) in present if id(variable) in scope.assignments}

    # A brief program is compiled too, since eagerly each op would be compiled on its own.
    # What these options save and cost was measured only on a CPU.
    is_quick = tier is Tier.BRIEF and jax.default_backend() == "cpu"
    options = {"compiler_options": _QUICK_COMPILING} if is_quick else {}
    compiled = pure if tier is Tier.WITHOUT_XLA else jax.jit(pure, **options)

    def run(fn: Any, variables: Sequence[keras.Variable], arrays: list[Any]) -> Any:
        values = [stored_value(each) if keeps_effects else each.value for each in variables]
        if any(value is None for value in values):
            raise WeightsInUseError
        _thread.subject = fn, variables
        try:
            result, assigned = compiled(values, arrays)
        finally:
            _thread.subject = None
        for at, value in assigned.items():
            variables[at].assign(value)
        return result

    return run


def require_carried(scope: Scope, variables: Sequence[keras.Variable]) -> None:
    known = set(map(id, variables))
    if strays := [each.path for each in scope.used if id(each) not in known]:
        raise ValueError(
            f"The step uses the variables {strays[:5]}, which it did not use when kgrad first "
            "traced it, so JAX would freeze them. Create them once, outside the step. In a "
            "`Trainer`, make them or their layer an attribute."
        )


def fingerprint(traced: Any) -> Hashable:
    """The ops and numbers of a jaxpr. The addresses of its functions are new in each trace."""
    # Random keys have no bytes, and come from numbers that do.
    numbers = (x for x in traced.consts if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key))
    text = re.sub("0x[0-9a-f]+", "", str(traced.jaxpr))
    return text, tuple(hash(np.asarray(x).tobytes()) for x in numbers)
