"""The base class of the penalties."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, Self

import keras
from keras import ops

from kgrad._analysis.analysis import warn_of_integers_left_out
from kgrad._analysis.integers import as_tensors
from kgrad._analysis.training import mixer_in_training
from kgrad._backend import Tensor, native
from kgrad._backend.keras_scopes import Scope, is_seed_state
from kgrad._core.state import isolated, present_state
from kgrad._core.structures import describe
from kgrad._core.tensors import at_least_float32, dtype_of
from kgrad._core.types import Config, Data, LossLike, Structure, TargetLike, Wrt
from kgrad._data.arrays import as_arrays
from kgrad._data.frames import is_frame
from kgrad._data.preprocessing import targets_for
from kgrad._data.reading import read_batch, tokenizes
from kgrad._function.loss import DataLoss
from kgrad._function.model_function import ModelFunction
from kgrad._function.selection import Selection
from kgrad._settings.configs import deserialize_settings
from kgrad._settings.factor import FactorLayer
from kgrad._structure.layer_tree import require_built, require_layer
from kgrad._structure.tasks import setting_for
from kgrad.regularizers._context import Context, require_one_per_example
from kgrad.regularizers._shared_pass import SharedPass
from kgrad.regularizers._weighting import RowWeights


class GradientRegularizer(FactorLayer):
    """A penalty: `factor` times the batch mean of `per_example(context)`.

    Give it to `kgrad.Regularized`, or call it in a custom training step.

    Args:
        factor: The penalty's weight. A callback can set it during training, with no retrace.
        target, output, wrt, logits, preprocess: As in `kgrad.gradient`.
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
        wrt: Wrt = None,
        logits: bool = False,
        preprocess: bool | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        selection = Selection.of(target, output, wrt, logits, preprocess)
        default_name = (
            re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower().strip("_")
        )
        super().__init__(factor, name=name or default_name, **{"dtype": "float32", **kwargs})
        self.target, self.wrt, self.logits = selection.target.setting, selection.wrt, logits
        self.preprocess = preprocess
        self.output_key = output  # `Layer.output` is taken.
        self.built = True

    def per_example(self, context: Context) -> Tensor:
        """The penalty of each example, shape `(batch,)`.

        `context` has `inputs`, `outputs`, `targets`, `gradient()`, `jacobian()`,
        `pullback(upstream)`, `loss_gradient()`, `call(inputs)` and `loss(inputs)`.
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
        training: bool = False,
    ) -> Tensor:
        """The penalty of `model` on the batch `x`, from an inference pass that changes no state.

        With `training=True`, dropout is active, and its seeds move on.
        """
        if not isinstance(model, keras.Layer) or x is None:
            raise TypeError(
                f"{type(self).__name__} acts on a whole model's gradients, so it cannot be a "
                "`kernel_regularizer` or `activity_regularizer`. Train "
                "`kgrad.Regularized(model, [penalty])`, or call `penalty(model, x)`. "
                f"Received: {describe(model)}"
            )
        inner = require_layer(model)
        require_built(inner)
        self._note_columns(x)
        if tokenizes(inner, x, setting_for(model, self.preprocess)):
            x, y, sample_weight = read_batch(inner, x, y, sample_weight)
        function, x = self._prepare(model, as_arrays(inner, x) if is_frame(x) else x)
        if training:
            shared = _with_dropout(function, lambda: SharedPass(function, x, training=True))
        else:
            with function.analysis.inferring(), isolated(present_state(inner)):
                shared = SharedPass(function, x, training=False)
        y, sample_weight = targets_for(function.model, x, y, sample_weight)
        return self._value(shared, function, DataLoss(loss, y=y), sample_weight)

    def get_config(self) -> Config:
        return {**super().get_config(), **self._selection().get_config()}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        # A subclass with its own constructor need not accept what it never set.
        unset = {"target": None, "output": None, "wrt": None, "logits": False}
        config = {key: value for key, value in config.items() if unset.get(key, ...) is not value}
        return cls(**deserialize_settings(config, "target"))

    def _selection(self) -> Selection:
        return Selection.of(self.target, self.output_key, self.wrt, self.logits, self.preprocess)

    def _note_columns(self, x: Data) -> None:
        """For a penalty that goes by the names of the data's columns."""

    def _prepare(self, model: keras.Layer, x: Structure) -> tuple[ModelFunction, Structure]:
        """The model as this penalty sees it, and `x` as its tensors."""
        function = ModelFunction.at_tensors(model, self._selection(), x)
        function.require_rows_at_point()
        x = as_tensors(function.model, x, differentiated=False)
        if function.wrt is None or any(site.layer is None for site in function.sites(x)):
            x = as_tensors(function.model, x)
        if self.wrt is None:
            warn_of_integers_left_out(function.analysis, f"Penalty '{self.name}'")
        return function, x

    def _value(
        self, shared: SharedPass, function: ModelFunction, loss: DataLoss, sample_weight: Structure
    ) -> Tensor:
        weights = RowWeights.of(function, shared.run, sample_weight)
        context = Context(
            shared, function, dataclasses.replace(loss, sample_weight=weights.for_loss), weights
        )
        values = self.per_example(context)
        require_one_per_example(values, context, type(self).__name__)
        values = at_least_float32(values)
        if weights.rows is not None:
            values = values * ops.cast(weights.rows, dtype_of(values))
        return native.finish_first(ops.cast(self.factor, dtype_of(values)) * ops.mean(values))


def _with_dropout(function: ModelFunction, make: Callable[[], SharedPass]) -> SharedPass:
    """A training pass, of which only the draws of random numbers are kept."""
    if mixer := mixer_in_training(function.analysis):
        raise ValueError(
            f"{mixer} mixes the rows of a batch in training, so an example has no gradient of its "
            "own. Pass `training=False`, or use `LayerNormalization`."
        )
    with Scope() as scope:
        shared = make()
    for variable, value in zip(scope.assigned, scope.effects()[0]):
        if is_seed_state(variable):
            require_live_seed(variable, f"model '{function.model.name}'")
            variable.assign(value)
    return shared


def require_live_seed(state: keras.Variable, owner: str) -> None:
    if native.is_frozen_by_trace(state):
        raise ValueError(
            f"Under `jax.jit`, {owner} would draw the same numbers in every step. Use `kgrad.jit` "
            "or a `kgrad.Trainer`, or call it in a `keras.StatelessScope` that maps its seed."
        )
