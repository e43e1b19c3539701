"""Low-rank adaptation (Hu and others, 2021) and quantisation for `Linear`, as `Dense` has them."""

from typing import Any

import keras
from keras import ops

from kgrad._backend import Tensor
from kgrad._backend.keras_internals import unlocked
from kgrad._settings.arguments import require_count


class LowRankAdaptable(keras.Layer):
    """A layer whose `_kernel` can be frozen, and trained through the product of two factors."""

    def enable_lora(
        self,
        rank: int,
        lora_alpha: float | None = None,
        a_initializer: str | keras.Initializer = "he_uniform",
        b_initializer: str | keras.Initializer = "zeros",
    ) -> None:
        """Freeze the kernel, and train `lora_alpha / rank * a @ b` on top of it."""
        rank = require_count("rank", rank)
        for refused, reason in (
            (
                self.kernel_constraint,
                "has a `kernel_constraint`, which LoRA cannot keep; remove it",
            ),
            (not self.built, "is not built yet; call it once first"),
            (self.lora_enabled, "has LoRA enabled already"),
        ):
            if refused:
                raise ValueError(f"Cannot enable LoRA: layer '{self.name}' {reason}.")
        inputs, units = self._kernel.shape
        options = {"dtype": "float32", "regularizer": self.kernel_regularizer}
        with unlocked(self):
            self.lora_kernel_a = self.add_weight(
                name="lora_kernel_a", shape=(inputs, rank), initializer=a_initializer, **options
            )
            self.lora_kernel_b = self.add_weight(
                name="lora_kernel_b", shape=(rank, units), initializer=b_initializer, **options
            )
        self._kernel.trainable = False
        self.lora_enabled: bool = True
        self.lora_rank: int | None = rank
        self.lora_alpha: float | None = rank if lora_alpha is None else lora_alpha

    def quantize(self, *args: Any, **kwargs: Any) -> None:
        """Refuses, and changes nothing. `model.quantize` goes on to the other layers."""
        raise NotImplementedError(
            f"`Linear` layer '{self.name}' cannot be quantised: its rule needs a float kernel. "
            "Copy its weights into a `Dense` with `set_weights`, and quantise that."
        )

    def save_own_variables(self, store: Any) -> None:
        if not self.lora_enabled:
            return super().save_own_variables(store)
        # Merged, so that the file also loads into a layer without LoRA.
        update = self._lora_scale * ops.matmul(self.lora_kernel_a, self.lora_kernel_b)
        for index, value in enumerate(
            [ops.add(self._kernel, update), *[self.bias] * self.use_bias]
        ):
            store[str(index)] = ops.convert_to_numpy(value)

    def load_own_variables(self, store: Any) -> None:
        if not self.lora_enabled:
            return super().load_own_variables(store)
        for index, variable in enumerate([self._kernel, *[self.bias] * self.use_bias]):
            variable.assign(store[str(index)])
        for factor in (self.lora_kernel_a, self.lora_kernel_b):
            factor.assign(ops.zeros(factor.shape))

    @property
    def _lora_scale(self) -> float:
        return (self.lora_alpha or 0) / (self.lora_rank or 1)

    def _lora_gradients(self, kernel_gradient: Tensor) -> dict[str, Tensor]:
        scaled = self._lora_scale * kernel_gradient
        return {
            "lora_kernel_a": ops.matmul(scaled, ops.transpose(self.lora_kernel_b)),
            "lora_kernel_b": ops.matmul(ops.transpose(self.lora_kernel_a), scaled),
        }
