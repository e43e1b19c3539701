"""A rule that is not linear must see the gradient of the loss itself, without loss scaling.

Keras scales the loss after the forward pass. So each such rule leaves a `Scale` behind, which the
optimizer's `scale_loss` then fills in.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from kgrad._backend import Tensor
from kgrad._backend.patches import LastingPatches
from kgrad._core.tensors import at_least_float32


class Scale:
    """What the loss is multiplied by in the backward pass of one call. Calling it gives that."""

    def __init__(self) -> None:
        self.value: Tensor | None = None
        _noting.install()
        _thread.waiting.add(self)

    def __call__(self) -> Tensor | None:
        return self.value


class _Thread(threading.local):
    def __init__(self) -> None:
        #: Those of the calls since a loss was last scaled.
        self.waiting: weakref.WeakSet[Scale] = weakref.WeakSet()


_thread = _Thread()


@contextlib.contextmanager
def own_scales() -> Iterator[Callable[[Tensor | None], None]]:
    """A context for a pass that scales its own upstreams. It gives a function to say by what."""
    outer, own = _thread.waiting, weakref.WeakSet[Scale]()

    def set_all(value: Tensor | None) -> None:
        for scale in own if value is not None else ():
            scale.value = value

    _thread.waiting = own
    try:
        yield set_all
    finally:
        outer |= _thread.waiting
        _thread.waiting = outer


def unscaled(upstreams: list[Tensor], scale: Tensor) -> tuple[list[Tensor], Tensor]:
    """The upstreams of the loss itself, and the factor that scales the rule's gradients again.

    After an overflow the factor is NaN, so that the rule cannot hide it from the optimizer.
    """
    wide = [at_least_float32(u) if "float16" in str(u.dtype) else u for u in upstreams]
    is_finite = ops.all(ops.stack([ops.all(ops.isfinite(ops.abs(each))) for each in wide]))
    factor = ops.where(ops.logical_or(is_finite, scale == 1), scale, float("nan"))
    return [each / ops.cast(scale, each.dtype) for each in wide], factor


def _scale_loss(original: Any, optimizer: keras.Optimizer, loss: Tensor) -> Tensor:
    scaled, waiting, _thread.waiting = original(optimizer, loss), _thread.waiting, weakref.WeakSet()
    if scaled is not loss:
        value = ops.stop_gradient(original(optimizer, ops.ones((), "float32")))
        for scale in waiting:
            scale.value = value
    return scaled


_noting = LastingPatches(
    {
        (keras.Optimizer, "scale_loss"): _scale_loss,
        (keras.optimizers.LossScaleOptimizer, "scale_loss"): _scale_loss,
    },
    when=lambda: _thread.waiting,
)
