"""Corrected gradients of TensorFlow's ops on images. Each takes the original gradient first."""

import math
from typing import Any

import tensorflow as tf
from keras import ops

from kgrad._backend.interface import Tensor
from kgrad._backend.tensorflow.gradients import through


def resize(_: Any, op: tf.Operation, upstream: Tensor) -> list[Tensor | None]:
    """The gradient of a resizing, in differentiable ops. TensorFlow's has a zero derivative."""
    image = op.inputs[0]
    names = ["align_corners", *([] if op.type == "ResizeArea" else ["half_pixel_centers"])]
    settings = {name: op.get_attr(name) for name in names}

    def matrix(axis: int) -> Tensor:
        # Resizing is linear and separable, so resizing the identity gives its matrix on one axis.
        old, new = tf.shape(image)[axis], tf.shape(upstream)[axis]
        resized = getattr(tf.raw_ops, op.type)(
            images=tf.eye(old)[None, :, None, :], size=[new, 1], **settings
        )
        return tf.cast(resized[0, :, 0, :], upstream.dtype)

    rows = tf.einsum("nyxc,yh->nhxc", upstream, matrix(1))
    gradient = tf.cast(tf.einsum("nhxc,xw->nhwc", rows, matrix(2)), image.dtype)
    gradient.set_shape(image.shape)
    return [gradient, None]


def scaling_again(_: Any, op: tf.Operation, upstream: Tensor) -> list[Tensor | None]:
    """The gradient of the gradient of an antialiased or Lanczos resizing is that resizing."""
    resized, _, scale, translation = op.inputs
    again = tf.raw_ops.ScaleAndTranslate(
        images=upstream,
        size=tf.shape(resized)[1:3],
        scale=scale,
        translation=translation,
        **{name: op.get_attr(name) for name in ("kernel_type", "antialias")},
    )
    return [tf.ensure_shape(again, resized.shape), None, None, None]


def warp(_: Any, op: tf.Operation, upstream: Tensor) -> list[Tensor | None]:
    """The gradient of a projective warp, written out in differentiable ops.

    TensorFlow gives the inverse warp, which is not the transpose, and nothing for the transforms.
    A tape does not keep the fill value, which `composites` has therefore made 0.
    """
    count, height, width, channels = ops.shape(op.inputs[0])
    rows, columns = (tf.range(size, dtype="float32") for size in ops.shape(upstream)[1:3])
    rows, mode = rows[:, None], op.get_attr("fill_mode")

    def warped(image: Tensor, transforms: Tensor) -> Tensor:
        flat = tf.cast(tf.reshape(image, [-1, channels]), upstream.dtype)

        def pixels(y: Tensor, x: Tensor) -> Tensor:
            y, x = tf.cast(y, "int32"), tf.cast(x, "int32")
            inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            place = tf.where(inside, (tf.range(count)[:, None, None] * height + y) * width + x, 0)
            inside = tf.broadcast_to(inside, tf.shape(place))[..., None]
            return tf.where(inside, tf.gather(flat, place), tf.zeros((), flat.dtype))

        a, b, c, d, e, f, g, h = tf.unstack(transforms[:, :, None, None], 8, axis=1)
        scale = g * columns + h * rows + 1
        x = _folded((a * columns + b * rows + c) / scale, width, mode)
        y = _folded((d * columns + e * rows + f) / scale, height, mode)
        if op.get_attr("interpolation") == b"NEAREST":  # The kernel rounds halves away from zero.
            return pixels(*(tf.sign(each) * tf.floor(tf.abs(each) + 0.5) for each in (y, x)))
        top, left = tf.floor(y), tf.floor(x)
        down, right = (tf.cast(each[..., None], flat.dtype) for each in (y - top, x - left))
        upper, lower = (
            (1 - right) * pixels(at, left) + right * pixels(at, left + 1) for at in (top, top + 1)
        )
        return (1 - down) * upper + down * lower

    return [*through(warped, op.inputs[:2], upstream), *[None] * (len(op.inputs) - 2)]


def _folded(coordinate: Tensor, size: Tensor, mode: bytes) -> Tensor:
    """Where TensorFlow's warp reads, for a coordinate that may lie outside the image."""
    if mode == b"CONSTANT":
        return coordinate
    length = tf.cast(size, "float32")
    is_outside = (coordinate < 0) | (coordinate > length - 1)
    if mode == b"REFLECT":
        turned = (coordinate + 0.5) % (2 * length)
        mirrored = tf.where(turned < length, turned, 2 * length - turned) - 0.5
        coordinate = tf.where(is_outside, mirrored, coordinate)
    elif mode == b"WRAP":
        turns = tf.floor(tf.abs(coordinate) / tf.maximum(length - 1, 1))
        shift = length * tf.where(coordinate < 0, turns + 1, -turns)
        coordinate = tf.where(is_outside, coordinate + shift, coordinate)
    return tf.clip_by_value(coordinate, 0, length - 1)


def max_pool_3d(original: Any, op: tf.Operation, upstream: Tensor) -> Tensor:
    """As two poolings in 2-D. TensorFlow's own gives the whole gradient to every near tie."""
    if op.get_attr("data_format") != b"NDHWC":
        return original(op, upstream)
    size, strides = op.get_attr("ksize")[1:4], op.get_attr("strides")[1:4]
    padding = op.get_attr("padding").decode()

    def pooled(x: Tensor) -> Tensor:
        count, depth, height, width, channels = ops.shape(x)
        planes = tf.reshape(x, [-1, height, width, channels])
        planes = tf.nn.max_pool2d(planes, size[1:], strides[1:], padding)
        stacks = tf.reshape(planes, [count, depth, math.prod(ops.shape(planes)[1:3]), channels])
        stacks = tf.nn.max_pool2d(stacks, [size[0], 1], [strides[0], 1], padding)
        return tf.reshape(stacks, ops.shape(upstream))

    return through(pooled, op.inputs[:1], upstream)[0]


def max_pool_again(original: Any, op: tf.Operation, upstream: Tensor) -> list[Tensor | None]:
    """The gradient of the gradient of a max pooling.

    If the pooling keeps the size, the kernel clears its upstream to make room for the result,
    unless a later op still needs that upstream. So one is made to.
    """
    *others, result = original(op, upstream)
    if result.shape.is_compatible_with(upstream.shape):
        rows = [tf.reshape(each, [ops.shape(each)[0], -1]) for each in (result, upstream)]
        shape = ops.shape(result)
        result = tf.reshape(tf.concat(rows, 1)[:, : math.prod(shape[1:])], shape)
    return [*others, result]
