"""The same input gradients as TensorFlow's own, in ops that were measured to be faster.

Each gives `None` where it has nothing better.
"""

import tensorflow as tf

from kgrad._backend.interface import Tensor
from kgrad._backend.tensorflow.internals import has_plain_cpu_kernels

# A flipped kernel needs enough channels for its product, and enough places to pay for the flip.
MIN_CHANNELS, MIN_PLACES = 16, 192


def _convolution(op: tf.Operation, upstream: Tensor) -> Tensor | None:
    """As a convolution with the flipped kernel."""
    (x, kernel), padding = (tensor.shape for tensor in op.inputs), op.get_attr("padding")
    if not (
        x.is_fully_defined()
        and kernel.is_fully_defined()
        and op.get_attr("data_format") == b"NHWC"
        and padding != b"EXPLICIT"
        and {*op.get_attr("strides"), *op.get_attr("dilations")} == {1}
        and kernel[0] * kernel[1] > 1
        and kernel[2] == x[3] >= MIN_CHANNELS
        and x.num_elements() // x[3] >= MIN_PLACES
        and has_plain_cpu_kernels()
    ):
        return None
    pads = [[n // 2, (n - 1) // 2] if padding == b"SAME" else [n - 1] * 2 for n in kernel[:2]]
    flipped = tf.transpose(tf.reverse(op.inputs[1], [0, 1]), [0, 1, 3, 2])
    return tf.nn.conv2d(upstream, flipped, 1, [[0, 0], *pads, [0, 0]])


def _tile(op: tf.Operation, upstream: Tensor) -> Tensor | None:
    """For a broadcast, as in the gradient of a mean: a sum that does not double the rank."""
    shape, repeats = op.inputs[0].shape, tf.get_static_value(op.inputs[1])
    if repeats is None or not shape.rank or not isinstance(upstream, tf.Tensor):
        return None
    axes = [axis for axis, count in enumerate(repeats) if count != 1]
    is_broadcast = all(shape[axis] == 1 for axis in axes)
    return tf.reduce_sum(upstream, axes, keepdims=True) if is_broadcast else None


FASTER = {"Conv2D": _convolution, "Tile": _tile}
