"""A model around another, which has its weights, metrics and masks."""

from typing import Any

import keras

from kgrad._backend import Tensor
from kgrad._backend.keras_internals import own_metrics
from kgrad._core.protocols import Wraps
from kgrad._core.types import Config, Structure


class Wrapper(keras.Model, Wraps):
    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        # Take the model's dtype policy, so that `compile` scales the loss as it would for that
        # model.
        super().__init__(**{"dtype": model.dtype_policy, "autocast": False, **kwargs})
        self.model = model
        self.supports_masking = True

    @property
    def output_names(self) -> list[str]:
        return self.model.output_names

    @property
    def metrics(self) -> list[keras.Metric]:
        # Keras skips the metrics of a nested model, though this one may update its own in `call`.
        return super().metrics + own_metrics(self.model)

    def build(self, input_shape: Structure) -> None:
        """Nothing to do: the inner model builds when it is first called."""

    def get_build_config(self) -> Config | None:
        return {"built": True} if self.built else None

    def build_from_config(self, config: Config) -> None:
        self.built = True  # Otherwise loading would skip the optimizer's state.

    def compute_mask(self, inputs: Structure, previous_mask: Tensor) -> None:
        return None  # The outputs keep the masks that the inner model gave them.
