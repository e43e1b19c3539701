"""A trainer around one model, for another way to minimise its compiled loss."""

from typing import Any

import keras
from keras import ops, tree

from kgrad._backend import Tensor, native
from kgrad._backend.keras_internals import compiled_loss, compiled_loss_terms
from kgrad._core.passes import running
from kgrad._core.types import Structure
from kgrad._function.selection import require_preprocess
from kgrad._structure.layer_tree import unwrap
from kgrad._structure.tasks import setting_for
from kgrad.regularizers import GradientRegularizer, Regularized
from kgrad.regularizers._penalized import Penalized, require_stock_steps
from kgrad.trainers.trainer import Trainer


@keras.saving.register_keras_serializable(package="kgrad")
class ModelTrainer(Trainer, Penalized):
    """A `Trainer` that stands for `model`: the base of `SharpnessAware`, `MultiTask` and yours.

    Calling it calls the model. `compute_loss` includes the penalties of a `Regularized` model, and
    queries, callbacks and `export` see the model inside. Compile and fit the wrapper.

    Args:
        model: The model to train. It is `.model`, with the same weights.
        preprocess: For a keras-hub task, whether the data is raw, as in `kgrad.gradient`.

    Raises:
        TypeError: If `model` has its own `train_step` or `compute_loss`, which would be bypassed.

    Examples:
        >>> class SignDescent(kgrad.ModelTrainer):
        ...     def training_step(self, data):
        ...         x, y = data
        ...         loss, gradients = self.compute_gradients(
        ...             lambda: self.compute_loss(x, y, self(x, training=True))
        ...         )
        ...         self.apply_gradients([ops.sign(gradient) for gradient in gradients])
        ...         return {"loss": loss}
        >>> model = SignDescent(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))
        >>> model.compile(keras.optimizers.SGD(0.5), "mse")
        >>> history = model.fit(np.zeros((4, 1)), np.full((4, 1), 9), verbose=0)
        >>> model.model.get_weights()[1].item()
        0.5
    """

    def __init__(
        self, model: keras.Model, *, preprocess: bool | None = None, **kwargs: Any
    ) -> None:
        if not isinstance(model, Regularized):
            remedy = "Write the whole step in a `kgrad.Trainer` instead."
            require_stock_steps(model, type(self).__name__, remedy)
        Penalized.__init__(self, model, **kwargs)
        self.preprocess = setting_for(model, require_preprocess(preprocess))
        self.built = unwrap(model).built

    @property
    def regularizers(self) -> list[GradientRegularizer]:
        """The penalties of `model`, if it is `Regularized`."""
        return self.model.regularizers if isinstance(self.model, Regularized) else []

    @property
    def penalty_trackers(self) -> list[keras.Metric]:
        return self.model.penalty_trackers if isinstance(self.model, Regularized) else []

    @native.untraced
    def call(self, inputs: Structure, training: bool | None = None) -> Structure:
        outputs = super().call(inputs, training)
        if passes := running.kept_passes.get(id(self)):
            passes[0][0].outputs_of_call = tree.flatten(outputs)
        return outputs

    @native.untraced
    def compute_loss_terms(
        self, x: Structure, y: Structure, y_pred: Structure, sample_weight: Structure = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The scalars that `compute_loss` adds up. It logs the same, so call only one of the two.

        Returns:
            Two lists: each output's loss times its weight; and the regularizers, `add_loss` terms
            and penalties. An output of weight 0 has no gradient.
        """
        if (compiled := compiled_loss(self)) is None:
            raise ValueError(f"Compile '{self.name}' with a `loss`, for one output or for each.")
        y, sample_weight = self._targets(x, y, sample_weight)
        compiled(y, y_pred, sample_weight)  # This logs each output's loss.
        terms = compiled_loss_terms(compiled, y, y_pred, sample_weight)
        values = [(ops.sum(term.value()), term.weight == 0) for term in terms]
        of_outputs = [ops.stop_gradient(value) if is_off else value for value, is_off in values]
        added = [*self.losses, *self._penalties(x, y, y_pred, sample_weight, training=True)]
        return of_outputs, [ops.sum(ops.cast(term, of_outputs[0].dtype)) for term in added]

    def _kept_passes(self, y_pred: Structure) -> dict[int, Any] | None:
        # A step may call the model several times, and only the last call's pass is kept.
        passes = super()._kept_passes(y_pred)
        outputs = passes[0][0].outputs_of_call if passes else []
        return passes if list(map(id, outputs)) == list(map(id, tree.flatten(y_pred))) else None

    def _logs(self, phase: str, batch: Structure) -> dict[str, Tensor]:
        with self._sharing_pass():
            return super()._logs(phase, batch)
