"""Gradients in weights, and passes at other weights."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import keras
from keras import ops

from kgrad._analysis.dry_runs import ensure_built
from kgrad._backend import Tensor, native, steps
from kgrad._backend.keras_scopes import Scope, current_values
from kgrad._core.passes import running, tracing
from kgrad._core.plain_layers import unfused
from kgrad._core.state import Randomness, frozen_randomness, isolated
from kgrad._core.structures import describe, distinct
from kgrad._core.tensors import dtype_of, is_float, shapes_agree
from kgrad._operators.weight_pass import losses_and_gradients, one_loss
from kgrad._structure.layer_tree import all_layers, lacks_weights, require_built

Result = TypeVar("Result")
Weights: TypeAlias = keras.Layer | Sequence[keras.Variable]


@native.untraced
def value_and_weight_gradient(
    f: Callable[[], Any], weights: Weights, *, has_aux: bool = False
) -> tuple[Any, list[Tensor | None]]:
    """The scalar `f()`, and its gradient in each of the `weights`.

    What `f` assigns, such as moving statistics, seeds and metrics, happens once, as in a plain
    call. A tensor that was computed outside `f` is a constant.

    Args:
        f: A function without arguments, which reads the weights.
        weights: A list of variables, or a layer, for its trainable ones.
        has_aux: Whether `f` returns `(value, aux)`, where `aux` is anything else.

    Returns:
        `(value, gradients)`, or `((value, aux), gradients)`. A weight that `f` does not reach gets
        `None`.

    Raises:
        ValueError: If the value is not a scalar, or depends on none of the weights.

    Examples:
        >>> w = keras.Variable(3.0)
        >>> value, (gradient,) = kgrad.ops.value_and_weight_gradient(lambda: w * w, [w])
        >>> ops.convert_to_numpy(gradient).item()
        6.0
    """
    loss = one_loss(f, has_aux)
    layers: list[keras.Layer] = []
    if isinstance(weights, keras.Layer):
        if lacks_weights(weights):
            ensure_built(weights, f)
        layers = all_layers(weights)
    half = any(layer.compute_dtype == "float16" for layer in layers) or None
    with unfused(layers if running.traces else ()):
        (value,), aux, (gradients,) = losses_and_gradients(loss, [_sources(weights)], half=half)
    return (value, aux) if has_aux else value, gradients


@contextlib.contextmanager
def using_weights(
    weights: Weights, values: Sequence[Any], *, discard_updates: bool = False
) -> Iterator[None]:
    """A context in which the `weights` read as `values`, and gradients flow into those.

    The variables themselves never change. Use it for a step ahead, as in meta-learning.

    Args:
        weights: A list of variables, or a layer, for its trainable ones.
        values: One tensor, array or variable for each, in its shape.
        discard_updates: Whether to drop what the body assigns to other variables, such as moving
            statistics, seeds and metrics, and the losses that it adds.

    Returns:
        A context manager.

    Examples:
        >>> w = keras.Variable(3.0)
        >>> with kgrad.ops.using_weights([w], [5.0]):
        ...     square = w * w
        >>> ops.convert_to_numpy(square).item(), w.numpy().item()
        (25.0, 3.0)
    """
    variables = _variables(weights)
    tensors = _as_values_of(variables, values)
    randomness = frozen_randomness() if discard_updates else contextlib.nullcontext
    scope = Scope(zip(variables, tensors), in_place=True)
    with tracing(of_weights=True), randomness(), scope:
        yield
    if not discard_updates:
        scope.forget(variables)
        scope.replay()


def repeatable(f: Callable[..., Result]) -> Callable[..., Result]:
    """`f`, such that each later call starts from the state in which the first call began.

    Use it for a second pass at other weights, which must draw the same dropout masks. The first
    call is a plain one. The later ones read the trainable weights as they are then, and all else
    as the first call found it: seeds, moving statistics, a stateful RNN's states, the buffers of a
    torch module. They change nothing. In a step, call `repeatable` anew for each batch.

    Args:
        f: A function that calls layers.

    Returns:
        A function with the arguments of `f`.

    Examples:
        >>> dropout, x = keras.layers.Dropout(0.5, seed=1), np.ones((1, 20))
        >>> draw = kgrad.ops.repeatable(lambda: dropout(x, training=True))
        >>> bool(ops.all(draw() == draw()))
        True
    """
    if not callable(f):
        raise TypeError(f"`f` must be a function. Received: f={f!r}")
    starts: list[tuple[list[tuple[keras.Variable, Tensor]], Randomness]] = []

    def note_start(scope: Scope, randomness: Randomness) -> None:
        state = [variable for variable in scope.assigned if not variable.trainable]
        starts.append((list(zip(state, map(ops.copy, current_values(state)))), randomness))

    @native.untraced
    def run(*args: Any, **kwargs: Any) -> Result:
        if starts:
            with isolated(*starts[0]):
                return f(*args, **kwargs)
        randomness = frozen_randomness()
        if steps.watches_variables and steps.is_tracing():
            # A scope could not carry what a branch or a loop of a graph assigns out of it.
            with Scope(keeps_values=False) as scope:
                native.trace(lambda _: f(*args, **kwargs), ())
            note_start(scope, randomness)
            return f(*args, **kwargs)
        with Scope(in_place=True) as scope:
            result = f(*args, **kwargs)
        note_start(scope, randomness)
        scope.replay()
        return result

    return run


def _variables(weights: Weights) -> list[keras.Variable]:
    if isinstance(weights, keras.Layer):
        require_built(weights)
        if not (variables := weights.trainable_weights):
            raise ValueError(f"Layer '{weights.name}' has no trainable weights. Is it frozen?")
        return variables
    if not isinstance(weights, list | tuple) or not all(
        isinstance(weight, keras.Variable) for weight in weights
    ):
        raise TypeError(
            "`weights` must be a layer, or a list of Keras variables. For tensors use "
            f"`kgrad.ops.gradient`. Received: weights={describe(weights)}"
        )
    if not weights:
        raise ValueError("`weights` is empty. If its layer is not built yet, pass the layer.")
    if len(distinct(floats := list(filter(is_float, weights)))) < len(floats):
        raise ValueError("`weights` lists a variable twice, as two models that share a layer do.")
    return list(weights)


def _sources(weights: Weights) -> list[keras.Variable]:
    variables = _variables(weights)
    if others := [variable.path for variable in variables if not is_float(variable)]:
        raise TypeError(f"Only floats have a gradient. Leave {others} out of `weights`.")
    return variables


def _as_values_of(variables: list[keras.Variable], values: Sequence[Any]) -> list[Tensor]:
    if not isinstance(values, list | tuple) or len(values) != len(variables):
        raise ValueError(
            f"`values` must be a list with one entry for each of the {len(variables)} weights. "
            f"Received: values={describe(values)}"
        )
    tensors = []
    for variable, present, value in zip(variables, current_values(variables), values):
        if isinstance(value, keras.Variable):
            value = ops.copy(current_values([value])[0])
        tensor = None if value is None else ops.convert_to_tensor(value, dtype_of(present))
        if tensor is None or not shapes_agree(tuple(tensor.shape), tuple(variable.shape)):
            raise ValueError(
                f"The value for '{variable.path}' must have its shape, {tuple(variable.shape)}. "
                f"Received: {describe(tensor)}"
            )
        tensors.append(tensor)
    return tensors
