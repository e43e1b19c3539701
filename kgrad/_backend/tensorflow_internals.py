"""Private TensorFlow names that kgrad relies on; `tests/backend` pins each."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.ops import _gradient_registry
from tensorflow.python.ops.parallel_for.control_flow_ops import _pfor_impl

Tensor = Any


class _Flags(threading.local):
    #: Whether one of kgrad's pullbacks is running.
    pulling = False
    vectorizing = False


flags = _Flags()


def under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def inline_vectorized_range(fn: Callable[[Tensor], Tensor], count: int) -> Tensor:
    """`tf.vectorized_map` over a range, in the current graph.

    Under XLA the public function wraps its work in a nested function. Differentiating that makes
    its inputs compile-time constants, so a training step recompiles for every new value.
    """
    return _pfor_impl(fn, count, fallback_to_while_loop=True, warn=False)


@contextlib.contextmanager
def differentiable_resize_gradients() -> Iterator[None]:
    """On this thread, take the gradient of image resizing with ops that have gradients too.

    TensorFlow declares its own bilinear one non-differentiable, which silently zeroes second
    derivatives. Outside this context, gradients are TensorFlow's own.
    """
    before, flags.pulling = flags.pulling, True
    try:
        yield
    finally:
        flags.pulling = before


def _resize_gradient(name: str, original: Any, op: Any, upstream: Tensor) -> list[Tensor | None]:
    if not flags.pulling:
        return original(op, upstream)
    image = op.inputs[0]

    def matrix(axis: int) -> Tensor:
        # Resizing is linear and separable, so resizing the identity gives its matrix on one axis.
        old, new = tf.shape(image)[axis], tf.shape(upstream)[axis]
        resized = getattr(tf.raw_ops, name)(
            images=tf.eye(old)[None, :, None, :],
            size=[new, 1],
            align_corners=op.get_attr("align_corners"),
            half_pixel_centers=op.get_attr("half_pixel_centers"),
        )
        return tf.cast(resized[0, :, 0, :], upstream.dtype)

    rows = tf.einsum("nyxc,yh->nhxc", upstream, matrix(1))
    gradient = tf.cast(tf.einsum("nhxc,xw->nhwc", rows, matrix(2)), image.dtype)
    gradient.set_shape(image.shape)
    return [gradient, None]


for _name in ("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor"):
    _entry = _gradient_registry._registry[_name]
    _entry["type"] = functools.partial(_resize_gradient, _name, _entry["type"])
