"""Sharpness-aware minimisation (Foret and others, 2021), and its adaptive form (Kwon and others).

It uses only kgrad's public names, so a copy of this file is a start for a method of your own.
"""

import math
from typing import Any

import keras
from keras import ops

from kgrad.ops import repeatable, using_weights
from kgrad.trainers.model_trainer import ModelTrainer


@keras.saving.register_keras_serializable(package="kgrad")
class SharpnessAware(ModelTrainer):
    """Trains `model` along the gradient at `w + rho * g / |g|`, which favours flat minima.

    A step takes two passes. Logs, moving statistics and seeds are those of the first, at `w`. Where
    the gradient `g` is zero, the second pass is at `w` too.

    Args:
        model: The model to train, which may be `Regularized`.
        rho: How far uphill to look.
        adaptive: Whether to measure that distance relative to each weight's size. The offset is
            then `rho * w * w * g / |w * g|`, and `rho` should be some ten times larger.
        **kwargs: As for `ModelTrainer`.

    Examples:
        >>> dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        >>> model = kgrad.SharpnessAware(keras.Sequential([keras.Input((1,)), dense]), rho=0.5)
        >>> model.compile(keras.optimizers.SGD(0.25), "mse")
        >>> model.fit(np.ones((4, 1)), np.zeros((4, 1)), verbose=0).history
        {'loss': [1.0]}
        >>> dense.kernel.numpy().item()  # 1 - 0.25 * 2 * (1 + 0.5)
        0.25
    """

    def __init__(
        self, model: keras.Model, *, rho: float = 0.05, adaptive: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(model, **kwargs)
        # It is set past Keras's tracking, so that the trainer's weights stay those of the model.
        untracked: Any = vars(self)
        untracked["_rho"] = keras.Variable(0.0, dtype="float32", trainable=False, name="rho")
        self.rho, self.adaptive = rho, adaptive

    @property
    def rho(self) -> keras.Variable:
        """How far uphill to look. A callback can set it, as in `model.rho = 0.1`."""
        return self._rho

    @rho.setter
    def rho(self, value: float) -> None:
        if isinstance(value, str) or not 0 <= float(value) < math.inf:
            raise ValueError(
                f"`rho` must be a finite number of at least 0. Received: rho={value!r}"
            )
        self._rho.assign(float(value))

    def get_config(self) -> dict[str, Any]:
        # Through `str`, 0.1 stays 0.1 rather than its float32 expansion.
        return {**super().get_config(), "rho": float(str(self._rho.numpy()))}

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["setting_rho"] = self._rho.numpy()

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        if "setting_rho" in store.keys():  # noqa: SIM118 (a store is not a dict)
            self._rho.assign(store["setting_rho"][...])

    def training_step(self, data: Any) -> dict[str, Any]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)

        @repeatable  # Both passes start from the same state, and draw the same dropout masks.
        def loss() -> tuple[Any, Any]:
            y_pred = self(x, training=True)
            return self.compute_loss(x, y, y_pred, sample_weight), y_pred

        (value, y_pred), gradients = self.compute_gradients(loss, has_aux=True)
        with using_weights(*self._uphill(gradients), discard_updates=True):
            _, gradients = self.compute_gradients(loss, has_aux=True)
        self.apply_gradients(gradients)
        return {"loss": value, **self.compute_metrics(x, y, y_pred, sample_weight)}

    def _uphill(self, gradients: list[Any]) -> tuple[list[keras.Variable], list[Any]]:
        """The weights that have a gradient, and their values at the distance `rho`."""
        weights, scaled, offsets = [], [], []
        for weight, gradient in zip(self.trainable_weights, gradients):
            # What a float8 layer gets in place of some gradients is a statistic.
            if gradient is not None and not weight.overwrite_with_gradient:
                weights.append(weight)
                scaled.append(weight.value * gradient if self.adaptive else gradient)
                offsets.append(weight.value * scaled[-1] if self.adaptive else gradient)
        norm = ops.sqrt(sum(ops.sum(ops.square(ops.cast(each, "float32"))) for each in scaled))
        length = ops.divide_no_nan(self._rho.value, norm)
        return weights, [w.value + ops.cast(length, w.dtype) * o for w, o in zip(weights, offsets)]
