"""Read and set Keras masks. Where they are stored is private, so two tiny layers do it."""

import keras
from keras import ops

from kgrad._backend import NAME, Tensor
from kgrad._core.tensors import is_float
from kgrad._core.types import Structure


class _MaskReader(keras.Layer):
    def call(self, inputs: Tensor, mask: Tensor | None = None) -> list[Tensor | None]:
        return [mask]

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> None:
        return None


class _MaskWriter(keras.Layer):
    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return inputs

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> Structure:
        return previous_mask


_read = _MaskReader(name="read_mask", autocast=False, dtype="float32")
_write = _MaskWriter(name="write_mask", autocast=False, dtype="float32")
# In Keras's NNX mode, a layer that is made outside a trace may not have its first call inside one.
if getattr(keras.config, "is_nnx_enabled", bool)():
    for _layer in (_read, _write):
        _layer(ops.zeros(1))


def get_mask(tensor: Tensor) -> Tensor | None:
    # Only JAX's tensors take no attributes; elsewhere this spares eager code a layer call.
    return _read(tensor)[0] if NAME == "jax" else getattr(tensor, "_keras_mask", None)


def with_mask(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """Put `mask` on `tensor` itself, and return it."""
    return tensor if mask is None else _write(tensor, mask=mask)


def stopped(leaf: Structure) -> Structure:
    """`stop_gradient` that keeps the mask, and leaves alone what is no float tensor."""
    return with_mask(ops.stop_gradient(leaf), get_mask(leaf)) if is_float(leaf) else leaf
