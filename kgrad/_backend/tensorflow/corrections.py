"""Gradients that TensorFlow gets wrong, or leaves out in silence.

The replacements act only inside kgrad's pullbacks. Elsewhere, gradients are TensorFlow's own.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kgrad._backend.interface import Tensor
from kgrad._backend.tensorflow.faster import FASTER
from kgrad._backend.tensorflow.internals import flags, gradient_registry, wrap_numpy_function

_NUMPY = "a call of NumPy or Python"
# Declared to have no gradient, though they have one. An eager tape keeps none of their inputs, so
# the number of those stands here.
_UNDECLARED = {"HSVToRGB": 1, "RandomShuffle": 1, "LinSpace": 3, "ExtractGlimpse": 3}


def _resize(op: tf.Operation, upstream: Tensor) -> list[Tensor | None]:
    """The gradient of a resizing, in differentiable ops. TensorFlow's has a zero derivative."""
    image = op.inputs[0]

    def matrix(axis: int) -> Tensor:
        # Resizing is linear and separable, so resizing the identity gives its matrix on one axis.
        old, new = tf.shape(image)[axis], tf.shape(upstream)[axis]
        resized = getattr(tf.raw_ops, op.type)(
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


def _warp(op: tf.Operation, upstream: Tensor) -> list[Tensor | None]:
    """The transpose of a projective warp. TensorFlow gives the inverse warp, which is another map.

    The four pixels that an output mixes differ in the parity of their row and column. So warping
    the pixels of one parity gives one of the four weights, and warping their coordinates says
    whose.
    """
    image, transforms = op.inputs[:2]
    count, height, width, channels = tf.unstack(tf.shape(image), 4)
    rows, columns = tf.meshgrid(tf.range(height), tf.range(width), indexing="ij")
    probe = tf.cast(tf.stack([tf.ones_like(rows), rows, columns], axis=-1), "float32")
    gradient = 0
    for parity in range(4):
        chosen = tf.cast(2 * (rows % 2) + columns % 2 == parity, "float32")[..., None]
        warped = tf.raw_ops.ImageProjectiveTransformV3(
            images=tf.broadcast_to(probe * chosen, [count, height, width, 3]),
            transforms=tf.stop_gradient(transforms),
            output_shape=tf.shape(upstream)[1:3],
            fill_value=0.0,
            interpolation=op.get_attr("interpolation"),
            fill_mode=op.get_attr("fill_mode"),
        )
        weight = warped[..., :1]
        place = tf.cast(tf.round(tf.math.divide_no_nan(warped[..., 1:], weight)), "int32")
        pixel = (tf.range(count)[:, None, None] * height + place[..., 0]) * width + place[..., 1]
        shares = upstream * tf.cast(weight, upstream.dtype)
        gradient += tf.math.unsorted_segment_sum(shares, pixel, count * height * width)
    gradient = tf.reshape(gradient, [count, height, width, channels])
    gradient.set_shape(image.shape)
    return [gradient, *[None] * (len(op.inputs) - 1)]


def _fake_quantized(op: tf.Operation, upstream: Tensor) -> list[Tensor | None]:
    """The gradient as a product with a mask, since TensorFlow's has no derivative of its own."""
    x, *limits = op.inputs
    settings = {name: op.get_attr(name) for name in ("num_bits", "narrow_range")}
    settings |= dict(zip(("min", "max"), limits or map(op.get_attr, ("min", "max"))))
    passed = getattr(tf.raw_ops, f"{op.type}Gradient")(
        gradients=tf.ones_like(x), inputs=x, **settings
    )
    inside = tf.stop_gradient(passed[0] if limits else passed)
    if not limits:
        return [upstream * inside]
    below = tf.cast(x < sum(limits) / 2, x.dtype)
    axes = list(range(len(x.shape) - len(limits[0].shape)))
    of_limits = [tf.reduce_sum(upstream * (1 - inside) * side, axes) for side in (below, 1 - below)]
    return [upstream * inside, *of_limits]


def _missing(op: tf.Operation, *upstreams: Tensor) -> list[None]:
    if any(upstream is not None and upstream.dtype.is_floating for upstream in upstreams):
        _refuse(_NUMPY if "PyFunc" in op.type else f"TensorFlow's {op.type}")
    return _nothing(op)


def _nothing(op: tf.Operation) -> list[None]:
    return [None] * (_UNDECLARED.get(op.type) or len(op.inputs))


def _recorded_numpy(original: Any, function: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Eagerly, `tf.numpy_function` leaves nothing on the tape that could refuse."""
    result = original(function, inputs, *args, **kwargs)
    if not flags.recording or not tf.executing_eagerly():
        return result
    floats = [x for x in inputs if isinstance(x, tf.Tensor) and x.dtype.is_floating]

    @tf.custom_gradient
    def refusing(output: Tensor, *sources: Tensor) -> tuple[Tensor, Any]:
        def gradient(_: Tensor) -> list[None]:
            if flags.pulling:
                _refuse(_NUMPY)
            return [None] * (1 + len(sources))

        return output, gradient

    return tf.nest.map_structure(
        lambda y: refusing(y, *floats) if tf.is_tensor(y) and y.dtype.is_floating else y, result
    )


def _refuse(what: str) -> None:
    if not flags.unchecked:
        raise ValueError(
            f"The way to the output leads through {what}, which has no derivative. Give that step "
            "a rule with `kgrad.custom_gradient`, or put `stop_gradient` on its result to leave it "
            "out."
        )


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor"), _resize),
    **dict.fromkeys(("ImageProjectiveTransformV2", "ImageProjectiveTransformV3"), _warp),
    **{f"FakeQuantWithMinMax{k}": _fake_quantized for k in ("Args", "Vars", "VarsPerChannel")},
}
_REPLACEMENTS |= dict.fromkeys(("PyFunc", "PyFuncStateless", *_UNDECLARED), _missing)


def _dispatch(ours: Any, original: Any, op: tf.Operation, *upstreams: Tensor) -> Any:
    if flags.pulling:
        return ours(op, *upstreams)
    return original(op, *upstreams) if original else _nothing(op)


def _if_faster(faster: Any, original: Any, op: tf.Operation, upstream: Tensor) -> Any:
    """Use the `faster` input gradient in a graph, which prunes the one that it replaces."""
    first, *others = original(op, upstream)
    better = faster(op, upstream) if flags.pulling and not tf.executing_eagerly() else None
    return [first if better is None else better, *others]


@functools.cache
def install() -> None:
    try:
        registry = gradient_registry()
        wrap_numpy_function(_recorded_numpy)
    except NotImplementedError as error:
        warnings.warn(
            f"{error} Until then, derivatives through NumPy calls, image warps, resizing and fake "
            "quantisation may be wrong.",
            stacklevel=2,
        )
        return
    for name, faster in FASTER.items():
        registry[name]["type"] = functools.partial(_if_faster, faster, registry[name]["type"])
    for name in _REPLACEMENTS.keys() & registry.keys():
        entry = registry[name]
        entry["type"] = functools.partial(_dispatch, _REPLACEMENTS[name], entry["type"])
