"""An equilibrium layer, differentiated by the implicit function theorem (Bai and others, 2019)."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
from keras import ops, tree

from kgrad._backend import Tensor, native
from kgrad._backend.keras_internals import call_without_node, serialize_shared
from kgrad._core.linearization import Linearization
from kgrad._core.masks import with_mask
from kgrad._core.passes import running
from kgrad._core.protocols import Iterates
from kgrad._core.state import frozen_randomness, isolated, present_values
from kgrad._core.structures import describe
from kgrad._core.tensors import as_matrix, at_least_float32, shapes_agree, split_axis
from kgrad._core.types import Config, Shape, Structure
from kgrad._rules.decorator import custom_gradient
from kgrad._settings.arguments import require_count, require_number
from kgrad._settings.configs import deserialize_settings
from kgrad.layers import _anderson

_Map = Callable[[Tensor, Any], Tensor]
_HALF_TOLERANCE = {"float16": 2e-3, "bfloat16": 1.6e-2}


@keras.saving.register_keras_serializable(package="kgrad")
class FixedPoint(keras.Layer, Iterates):
    """Returns the `z` for which `z = layer(z, x)`, found from zeros by Anderson acceleration.

    Use it for an equilibrium model, which applies one layer until its state stops changing.

    The backward pass solves a second fixed point instead of retracing the solver's steps, so
    training memory does not grow with them.

    Args:
        layer: Called as `layer(z, x)`, or as `layer([z, x])` if it takes one argument.
        max_steps: The most steps of each solve, forward and backward.
        tolerance: A row has converged when `|layer(z, x) - z|` is at most this share of `|z|`.
        state_shape: The shape of one example's `z`; that of `x` by default.
        on_failure: For rows that do not converge: "nan" returns NaN, and "warn" the best `z`
            found. Both also print a warning, except under TensorFlow's XLA.

    Attributes:
        residual: A weight that holds the worst row's residual in the last training batch.

    Examples:
        >>> halve = keras.layers.Lambda(lambda pair: 0.5 * pair[0] + pair[1])
        >>> layer = kgrad.FixedPoint(halve, max_steps=20, tolerance=1e-6)
        >>> round(ops.convert_to_numpy(kgrad.ops.gradient(layer, [[3.0]])).item(), 4)
        2.0
    """

    def __init__(
        self,
        layer: keras.Layer,
        *,
        max_steps: int = 50,
        tolerance: float = 1e-4,
        state_shape: Sequence[int] | None = None,
        on_failure: str = "nan",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(layer, keras.Layer):
            raise TypeError(f"`layer` must be a Keras layer or model. Received: layer={layer!r}")
        if on_failure not in ("warn", "nan"):
            raise ValueError(
                f"`on_failure` must be 'warn' or 'nan'. Received: on_failure={on_failure!r}"
            )
        self.layer, self.on_failure = layer, on_failure
        self.max_steps = require_count("max_steps", max_steps)
        self.tolerance = require_number("tolerance", tolerance, minimum=0)
        self.state_shape = None
        if state_shape is not None:
            sizes = state_shape if isinstance(state_shape, Sequence) else [state_shape]
            self.state_shape = tuple(require_count("state_shape", size) for size in sizes)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        shape = self.compute_output_shape(input_shape)
        z, x = (keras.KerasTensor(each, self.compute_dtype) for each in (shape, input_shape))
        result = call_without_node(self.layer, lambda: self._apply(z, x, training=False))
        if tree.is_nested(result) or not shapes_agree(result.shape, shape):
            raise ValueError(
                f"`layer` must return a state shaped like the one it gets, {shape}. If the state "
                f"differs in shape from the input, pass `state_shape`. It gave {describe(result)}."
            )
        self.residual = self.add_weight(
            name="residual",
            shape=(),
            initializer="zeros",
            trainable=False,
            autocast=False,
            aggregation="mean",
        )

    def call(self, inputs: Tensor, training: bool = False, mask: Tensor | None = None) -> Tensor:
        inputs, variables = ops.cast(inputs, self.compute_dtype), self.layer.variables
        # A mask fits the state only if that has the input's leading axes.
        state_mask = self.compute_mask(inputs, mask)

        randomness = frozen_randomness()

        def step(z: Tensor, parameters: Structure) -> Tensor:
            x, values = parameters
            # Seeds stand still too, so that every step sees the same dropout mask.
            with isolated(zip(variables, values), randomness):
                z = with_mask(ops.cast(z, self.compute_dtype), state_mask)
                return at_least_float32(self._apply(z, with_mask(x, mask), training))

        shape = ops.shape(inputs)
        shape = shape if self.state_shape is None else (shape[0], *self.state_shape)
        start = at_least_float32(ops.zeros(shape, self.compute_dtype))
        tolerance = max(self.tolerance, _HALF_TOLERANCE.get(self.compute_dtype, 0.0))
        solver = _Solver(self.name, self.max_steps, tolerance, self.on_failure == "nan")
        values = [value for _, value in present_values(variables, self.layer)]
        z, residual = _implicit(start, (inputs, values), step, solver)
        z = ops.cast(z, self.compute_dtype)
        if training:
            self.residual.assign(ops.stop_gradient(ops.max(residual)))
            # Take one more step for its side effects: seeds advance, and `add_loss` terms count.
            self._apply(with_mask(z, state_mask), inputs, training)
        return z

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> Tensor | None:
        if previous_mask is None or self.state_shape is None:
            return previous_mask
        steps = tuple(previous_mask.shape[1:])
        fits = len(steps) < len(self.state_shape) and shapes_agree(
            steps, self.state_shape[: len(steps)]
        )
        return previous_mask if fits else None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (
            tuple(input_shape) if self.state_shape is None else (input_shape[0], *self.state_shape)
        )

    def get_config(self) -> Config:
        return {
            **super().get_config(),
            "layer": serialize_shared(self.layer),
            "max_steps": self.max_steps,
            "tolerance": self.tolerance,
            "state_shape": self.state_shape,
            "on_failure": self.on_failure,
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**deserialize_settings(config, "layer"))

    def _apply(self, z: Tensor, x: Structure, training: bool) -> Structure:
        parameters = inspect.signature(self.layer.call).parameters.values()
        required = [
            p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
        ]
        arguments = (z, x) if len(required) > 1 else ([z, x],)
        return self.layer(*arguments, training=training)


@dataclasses.dataclass(frozen=True)
class _Solver:
    name: str
    max_steps: int
    tolerance: float
    poison: bool
    direction: str = "forward"

    def __call__(self, step: Callable[[Tensor], Tensor], start: Tensor) -> tuple[Tensor, Tensor]:
        def flat_step(matrix: Tensor) -> Tensor:
            return ops.stop_gradient(as_matrix([step(split_axis(matrix, 1, [start])[0])]))

        z, residual = _anderson.solve(flat_step, as_matrix([start]), self.max_steps, self.tolerance)
        failed = ops.logical_not(residual <= self.tolerance)
        if not running.probing:
            native.warn_if(
                failed,
                f"The {self.direction} solve of FixedPoint '{self.name}' did not converge to "
                f"{self.tolerance:g} in {self.max_steps} steps. Raise `max_steps` or `tolerance`, "
                "or make the inner layer a contraction.",
            )
        if self.poison:
            z = ops.where(failed[:, None], ops.zeros_like(z) + float("nan"), z)
        return split_axis(z, 1, [start])[0], residual


@custom_gradient
def _implicit(start: Tensor, parameters: Structure, step: _Map, solver: _Solver) -> tuple[Any, Any]:
    """The `z` with `z = step(z, parameters)`, and each row's residual."""
    frozen = tree.map_structure(ops.stop_gradient, parameters)
    solution = solver(lambda z: step(z, frozen), ops.stop_gradient(start))

    def grad(upstream: Tensor, _: Tensor, outputs: Structure) -> tuple[None, Any]:
        # The adjoint v = upstream + v dstep/dz is a fixed point too. Solving it with this very
        # function is what makes the higher derivatives right.
        def adjoint_step(v: Tensor, given: Structure) -> Tensor:
            upstream, z, parameters = given
            linearized = Linearization(lambda state: (step(state, parameters), None), z)
            return upstream + linearized.pull([v])[0]

        z, backward = outputs[0], dataclasses.replace(solver, direction="backward")
        v, _ = _implicit(ops.zeros_like(z), (upstream, z, parameters), adjoint_step, backward)
        linearized = Linearization(lambda given: (step(z, given), None), parameters)
        return None, linearized.like_x(linearized.pull([v]))

    return solution, grad
