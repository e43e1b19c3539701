"""The base class of the penalties."""

import re
from typing import Any, Self

import keras
from keras import ops

from kgrad._backend import Tensor, native
from kgrad._core.state import on_the_side
from kgrad._core.structures import describe, is_list_of_numbers
from kgrad._core.tensors import as_matrix, at_least_float32, dtype_of
from kgrad._core.types import Config, LossLike, Structure, TargetLike
from kgrad._models.function import ModelFunction
from kgrad._models.inputs import as_arrays
from kgrad._models.integers import as_tensors
from kgrad._models.layer_tree import require_built
from kgrad._models.loss import DataLoss, per_output
from kgrad._models.selection import Selection
from kgrad._settings.configs import deserialize_settings
from kgrad._settings.factor import FactorLayer
from kgrad.regularizers._context import Context, require_one_per_example
from kgrad.regularizers._shared_pass import SharedPass


class GradientRegularizer(FactorLayer):
    """A penalty: `factor` times the batch mean of `per_example(context)`.

    Give it to `kgrad.Regularized`, or call it in a custom training step.

    Args:
        factor: The penalty's weight. A callback can set it during training, with no retrace.
        target, output, wrt, logits: As in `kgrad.gradient`.
        name: Its name in the logs; by default that of the class, in snake case.

    Examples:
        >>> class Sparse(kgrad.GradientRegularizer):
        ...     def per_example(self, context):
        ...         return ops.sum(ops.abs(context.gradient()), axis=1)
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: -3 * x)])
        >>> ops.convert_to_numpy(Sparse(0.5)(model, np.ones((4, 2)))).item()
        3.0
    """

    _minimum_factor = 0.0

    def __init__(
        self,
        factor: float,
        *,
        target: TargetLike = None,
        output: str | int | None = None,
        wrt: str | None = None,
        logits: bool = False,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        selection = Selection.of(target, output, wrt, logits)
        default_name = (
            re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower().strip("_")
        )
        super().__init__(factor, name=name or default_name, **{"dtype": "float32", **kwargs})
        self.target, self.wrt, self.logits = selection.target.setting, wrt, logits
        self.output_key = output  # `Layer.output` is taken.
        self.built = True

    def per_example(self, context: Context) -> Tensor:
        """The penalty of each example, shape `(batch,)`.

        `context` has `inputs`, `outputs`, `gradient()`, `jacobian()`, `pullback(upstream)` and
        `loss_gradient()`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define `per_example(self, context)`."
        )

    @native.untraced
    def __call__(
        self,
        model: Any,
        x: Structure = None,
        y: Structure = None,
        *,
        loss: LossLike = None,
        sample_weight: Structure = None,
    ) -> Tensor:
        """The penalty of `model` on the batch `x`, from an inference pass that changes no state."""
        if not isinstance(model, keras.Layer) or x is None:
            raise TypeError(
                f"{type(self).__name__} acts on a whole model's gradients, so it cannot be a "
                "`kernel_regularizer` or `activity_regularizer`. Train "
                "`kgrad.Regularized(model, [penalty])`, or call `penalty(model, x)`. "
                f"Received: {describe(model)}"
            )
        function = self._function(model)
        require_built(function.model)
        x = self._tensors(function, as_arrays(function.model, x) if hasattr(x, "columns") else x)
        shared = on_the_side(function.model, lambda: SharedPass(function, x, training=False))
        return self._value(shared, function, DataLoss(y, loss), sample_weight)

    def get_config(self) -> Config:
        return {**super().get_config(), **self._selection().get_config()}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        # A subclass with its own constructor need not accept what it never set.
        unset = {"target": None, "output": None, "wrt": None, "logits": False}
        config = {key: value for key, value in config.items() if unset.get(key, ...) is not value}
        return cls(**deserialize_settings(config, "target"))

    def _selection(self) -> Selection:
        return Selection.of(self.target, self.output_key, self.wrt, self.logits)

    def _function(self, model: keras.Layer) -> ModelFunction:
        return ModelFunction.of(model, self._selection())

    def _tensors(self, function: ModelFunction, x: Structure) -> Structure:
        x = as_tensors(function.model, x, differentiated=False)
        return x if function.inner_layer(x) else as_tensors(function.model, x)

    def _value(
        self, shared: SharedPass, function: ModelFunction, loss: DataLoss, sample_weight: Structure
    ) -> Tensor:
        context = Context(shared, function, loss)
        values = self.per_example(context)
        require_one_per_example(values, context, type(self).__name__)
        values = at_least_float32(values)
        if isinstance(sample_weight, dict | list | tuple) and not is_list_of_numbers(sample_weight):
            position = function.output_position(shared.run.outputs)
            sample_weight = per_output(function.model, shared.run.outputs, sample_weight)[position]
        if sample_weight is not None:
            weights = ops.convert_to_tensor(sample_weight, dtype_of(values))
            values = values * (
                ops.mean(as_matrix([weights]), axis=1) if len(weights.shape) else weights
            )
        return native.finish_first(ops.cast(self.factor, dtype_of(values)) * ops.mean(values))
