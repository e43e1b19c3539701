"""Penalties on the whole Jacobian, which random probes can estimate."""

from typing import Any

import keras
from keras import ops

from kgrad._backend import Tensor
from kgrad._core.tensors import as_matrix
from kgrad._core.types import Config
from kgrad._settings.arguments import optional_count
from kgrad.regularizers._context import Context, jacobian_squares
from kgrad.regularizers.gradient_regularizer import GradientRegularizer, require_live_seed


class ProbedRegularizer(GradientRegularizer):
    def __init__(
        self,
        factor: float,
        *,
        num_probes: int | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(factor, **kwargs)
        self.num_probes, self.seed = optional_count("num_probes", num_probes), seed
        if self.num_probes is not None:
            self.seed_generator = keras.random.SeedGenerator(seed)

    def get_config(self) -> Config:
        return {**super().get_config(), "num_probes": self.num_probes, "seed": self.seed}

    def _squares(self, context: Context, *, centered: bool) -> Tensor:
        return jacobian_squares(context, centered=centered, probes=self._probes(context))

    def _probes(self, context: Context) -> Tensor | None:
        if self.num_probes is None:
            return None
        require_live_seed(self.seed_generator.state, f"'{self.name}'")
        outputs = as_matrix([context.outputs])
        shape = (self.num_probes, *ops.shape(outputs))
        # Random signs have the least variance of all probes with independent entries.
        heads = keras.random.uniform(shape, seed=self.seed_generator) < 0.5
        return ops.cast(heads, outputs.dtype) * 2 - 1
