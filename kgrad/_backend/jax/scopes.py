"""Make a `Scope` whole on JAX, and keep the weights that `fit` takes out of the variables."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras

from kgrad._backend.keras_scopes import in_own_scope
from kgrad._backend.keras_training import KeepsOwnWeights, take_back
from kgrad._backend.patches import LastingPatches, Table
from kgrad._backend.private_names import private


def _copied_state(original: Any, model: keras.Model, **kinds: bool) -> Any:
    """A step uses up the arrays that it is given, and in a scope its results never replace them."""
    return jax.tree.map(jnp.copy, original(model, **{**kinds, "purge_model_variables": False}))


def table() -> Table:
    private("keras", "Model._get_jax_state", "call `predict` or `evaluate` with other weights")
    return {(keras.Model, "_get_jax_state"): _copied_state}


def _traced_afresh(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """`jax.checkpoint` would find its last trace of `function`, with the weights of that time."""
    return original(lambda *args, **kwargs: function(*args, **kwargs), *args, **kwargs)


def remat_table() -> Table:
    # The private function also serves a wrapper that was made before the scope began.
    tracer = sys.modules.get("jax._src.ad_checkpoint"), "_trace_to_jaxpr"
    return {tracer if hasattr(*tracer) else (jax, "checkpoint"): _traced_afresh}


def _take_back_unused(model: keras.Model, state: Any) -> None:
    if not any(value.is_deleted() for values in state for value in values):
        take_back(model, state)


def _make_function(name: str, original: Any, model: keras.Model, *args: Any, **kwargs: Any) -> None:
    """If a step fails while it is traced, as when kgrad refuses it, Keras drops the state."""
    if in_own_scope():
        table()  # This raises if the weights cannot be kept.
    before = getattr(model, name)
    original(model, *args, **kwargs)
    if (function := getattr(model, name)) is before or isinstance(model, KeepsOwnWeights):
        return

    def run(state: Any, batches: Iterator[Any]) -> Any:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(_take_back_unused, model, state)
            result = function(state, batches)
            on_failure.pop_all()
        return result

    setattr(model, name, run)


surviving_errors = LastingPatches(
    {
        (keras.Model, f"make_{name}"): functools.partial(_make_function, name)
        for name in ("train_function", "test_function", "predict_function")
    },
    when=lambda: True,
)
