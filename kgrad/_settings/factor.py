"""A scalar setting that a callback can change during training, with no retrace."""

import math
from typing import Any

import keras

from kgrad._backend import native
from kgrad._backend.keras_scopes import stored_value
from kgrad._core.types import Config
from kgrad._settings.arguments import require_number


class FactorLayer(keras.Layer):
    """A layer with a `factor`, kept in a non-trainable weight."""

    _minimum_factor = -math.inf

    def __init__(self, factor: float, **kwargs: Any) -> None:
        initial = require_number("factor", factor, minimum=self._minimum_factor)
        super().__init__(**kwargs)
        self._initial_factor = initial
        self._factor = self.add_weight(
            name="factor",
            shape=(),
            initializer=keras.initializers.Constant(initial),
            trainable=False,
            autocast=False,
        )

    @property
    def factor(self) -> keras.Variable:
        """The factor. Set it with `layer.factor = value` or `layer.factor.assign(value)`."""
        if native.is_lent(self._factor):
            raise RuntimeError(
                f"JAX's `fit` holds the factor of '{self.name}' between batches, so a change now "
                "would be lost. In the callback, read `self.model` first: that hands it back."
            )
        return self._factor

    @factor.setter
    def factor(self, value: float) -> None:
        self.factor.assign(require_number("factor", value, minimum=self._minimum_factor))

    def get_config(self) -> Config:
        factor = self._initial_factor
        if stored_value(self._factor) is not None and not native.is_lent(self._factor):
            # Through `str`, 0.1 stays 0.1 rather than its float32 expansion.
            factor = float(str(self._factor.numpy()))
        return {**super().get_config(), "factor": factor}
