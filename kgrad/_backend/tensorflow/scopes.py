"""Make a `Scope` reach the TensorFlow code that would otherwise not see it."""

from typing import Any

import keras
import tensorflow as tf

from kgrad._backend.keras_scopes import has_other_values, in_user_scope, scoped_value
from kgrad._backend.patches import Table
from kgrad._backend.tensorflow import internals


def _inlined(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """A `tf.function` would keep for ever what a scope gave it, or took from it, in its trace."""
    python_function = function.python_function
    if internals.is_tensorflows_own(function):
        return original(function, *args, **kwargs)
    if not tf.executing_eagerly():
        python_function = internals.as_traced(function)
    return python_function(*args, **kwargs)


def _recomputed(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """`keras.remat` differentiates only in real variables, and reruns outside the scope."""
    if internals.is_recomputed(function) and has_other_values():
        return function.__wrapped__(*args, **kwargs)
    return original(function, *args, **kwargs)


def _saved_model_call(original: Any, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
    # A probe's stand-in weights may be passed over, but not those that the user has put in place.
    if in_user_scope() and any(scoped_value(weight)[1] is not None for weight in layer.weights):
        raise ValueError(
            f"Layer '{layer.name}' is a loaded SavedModel, which reads its own weights whatever "
            "values are put in their place. Load the model from a `.keras` file instead."
        )
    return original(layer, *args, **kwargs)


def table() -> Table:
    return {
        (type(tf.function(abs)), "__call__"): _inlined,
        (type(tf.recompute_grad(lambda x: x)), "__call__"): _recomputed,
        (keras.layers.TFSMLayer, "call"): _saved_model_call,
    }
