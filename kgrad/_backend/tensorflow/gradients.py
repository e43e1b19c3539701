"""Corrected gradients of TensorFlow's numerical ops. Each takes the original gradient first."""

import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops

from kgrad._backend import forms
from kgrad._backend.interface import Tensor
from kgrad._backend.missing import missing_derivative
from kgrad._backend.tensorflow.internals import computed_once, flags, in_vectorized_map, under_xla

# Up to this size a determinant is differentiated by its cofactors, whose number grows as n!.
_MAX_COFACTORS = 4
# A product of more zeros than this has no derivative but 0, up to the same order.
_MAX_ZEROS = 4


def through(form: Callable[..., Tensor], sources: Sequence[Tensor], upstream: Tensor) -> Any:
    """The gradients of `form(*sources)`, which is another way to write the op."""
    copies = list(map(tf.identity, sources))
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(copies)
        result = form(*copies)
    gradients = tape.gradient(result, copies, upstream, tf.UnconnectedGradients.ZERO)
    return [tf.ensure_shape(tf.convert_to_tensor(g), x.shape) for g, x in zip(gradients, sources)]


def _with_inputs(op: tf.Operation, inputs: list[Tensor], outputs: Sequence[Tensor] = ()) -> Any:
    """What a gradient function needs of `op`, with other tensors in it."""
    return types.SimpleNamespace(
        inputs=inputs,
        outputs=outputs,
        type=op.type,
        get_attr=op.get_attr,
        skip_input_indices=getattr(op, "skip_input_indices", None),
    )


def in_float32(original: Any, op: tf.Operation, upstream: Tensor) -> Any:
    """On a CPU, these gradients would add up many terms in a type that has 11 bits or fewer."""
    if upstream.dtype not in (tf.float16, tf.bfloat16) or tf.config.list_logical_devices("GPU"):
        return original(op, upstream)

    def cast(tensor: Any, old: tf.DType, new: tf.DType) -> Any:
        return tf.cast(tensor, new) if getattr(tensor, "dtype", None) == old else tensor

    def widened(tensors: Sequence[Any] | None) -> list[Any]:
        return [cast(tensor, upstream.dtype, tf.float32) for tensor in tensors or ()]

    wide = _with_inputs(op, widened(op.inputs), widened(op.outputs))
    gradients = original(wide, tf.cast(upstream, tf.float32))
    return tf.nest.map_structure(lambda g: cast(g, tf.float32, upstream.dtype), gradients)


def power(original: Any, op: tf.Operation, upstream: Tensor) -> Any:
    x, y = op.inputs
    if not x.dtype.is_floating:
        return original(op, upstream)
    # An eager tape says which inputs it does not follow, and a graph prunes by itself.
    is_fixed = 1 in (getattr(op, "skip_input_indices", None) or ())
    of_y = None if is_fixed else original(op, upstream)[1]
    of_x = upstream * forms.power_slope(tf.pow, x, y)
    if y.shape.rank:
        axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(x), s1=tf.shape(y))[0]
        of_x = tf.ensure_shape(tf.reshape(tf.reduce_sum(of_x, axes), tf.shape(x)), x.shape)
    return of_x, of_y


def reciprocal(original: Any, op: tf.Operation, upstream: Tensor) -> Tensor:
    """XLA's kernel forgets the conjugate, and squares a large result before it meets a zero."""
    result = tf.math.conj(op.outputs[0])
    return -(upstream * result) * result if under_xla() else original(op, upstream)


def bias_again(original: Any, op: tf.Operation, upstream: Tensor) -> Tensor:
    """TensorFlow tiles by a computed shape, which XLA cannot differentiate inside a loop."""
    summed = op.inputs[0]
    if not under_xla() or op.get_attr("data_format") != b"NHWC":
        return original(op, upstream)
    return tf.zeros_like(summed) + upstream


def broadcast(original: Any, op: tf.Operation, upstream: Tensor) -> Any:
    """TensorFlow reads the op's shape argument, which in a loop is no constant to XLA."""
    like = _with_inputs(op, [op.inputs[0], tf.shape(upstream)]) if under_xla() else op
    return in_float32(original, like, upstream)


def extremum(original: Any, op: tf.Operation, upstream: Tensor) -> Any:
    """XLA may compute the arguments anew for each use, and round them to both sides of a tie."""
    if not under_xla() or flags.vectorizing or in_vectorized_map():
        return original(op, upstream)
    return original(_with_inputs(op, computed_once(map(tf.stop_gradient, op.inputs))), upstream)


def softplus(_: Any, op: tf.Operation, upstream: Tensor) -> Tensor:
    """Far from zero, the third derivative of TensorFlow's own overflows."""
    return upstream * tf.sigmoid(op.inputs[0])


def cumulative_product(original: Any, op: tf.Operation, upstream: Tensor) -> Any:
    """By products of doubling spans. TensorFlow divides by the factors, and masks the zeros."""
    if (axis := tf.get_static_value(op.inputs[1])) is None:
        return original(op, upstream)
    axis = int(axis) % op.inputs[0].shape.rank
    flipped = [axis] if op.get_attr("reverse") else []

    def shifted(x: Tensor, span: int) -> Tensor:
        head, tail = (x[(*[slice(None)] * axis, slice(end))] for end in (span, -span))
        return tf.ensure_shape(tf.concat([tf.ones_like(head), tail], axis), x.shape)

    def scanned(x: Tensor) -> Tensor:
        x = tf.reverse(x, flipped) if flipped else x
        x = shifted(x, 1) if op.get_attr("exclusive") else x
        for step in range(((x.shape[axis] or 2**30) - 1).bit_length()):
            x *= shifted(x, 2**step)
        return tf.reverse(x, flipped) if flipped else x

    return through(scanned, op.inputs[:1], upstream)[0], None


def product(original: Any, op: tf.Operation, upstream: Tensor) -> Any:
    """As TensorFlow's own, but with the sizes that `cumulative_product` needs left known."""
    x, axes = op.inputs[0], tf.get_static_value(op.inputs[1])
    if axes is None or not x.dtype.is_floating or not x.shape.rank:
        return original(op, upstream)
    others, rest = tf.ones_like(x), x
    for axis in np.ravel(axes).tolist():
        for reverse in (False, True):
            others *= tf.math.cumprod(rest, axis, exclusive=True, reverse=reverse)
        rest = tf.reduce_prod(rest, axis, keepdims=True)
    return others * tf.reshape(upstream, ops.shape(rest)), None


def segment_product(_: Any, op: tf.Operation, upstream: Tensor) -> Any:
    """The product of the other entries. That of the zeros among them is by Newton's identities."""
    x, ids, count = op.inputs

    def spread(values: Tensor) -> Tensor:
        # A negative id belongs to no segment, and reads a row of zeros.
        padded = tf.concat([values, tf.zeros_like(values[:1])], 0)
        return tf.gather(padded, tf.where(ids < 0, tf.cast(count, ids.dtype), ids))

    def of_others(values: Tensor) -> Tensor:
        return spread(tf.math.unsorted_segment_sum(values, ids, count)) - values

    is_zero = tf.equal(x, 0)
    zeros, rest = tf.where(is_zero, x, 0), tf.where(is_zero, tf.ones_like(x), x)
    sums = list(map(of_others, itertools.accumulate([zeros] * _MAX_ZEROS, tf.multiply)))
    symmetric = [tf.ones_like(x)]
    for k in range(1, _MAX_ZEROS + 1):
        symmetric.append(sum((-1) ** i * symmetric[k - 1 - i] * sums[i] for i in range(k)) / k)
    number = of_others(tf.cast(is_zero, x.dtype))
    of_zeros = sum(tf.where(number == k, each, 0) for k, each in enumerate(symmetric))
    others = spread(upstream * tf.math.unsorted_segment_prod(rest, ids, count)) / rest
    return others * of_zeros, None, None


def bincount(_: Any, op: tf.Operation, upstream: Tensor) -> Any:
    ids, size, weights = op.inputs
    found = tf.gather(upstream, tf.minimum(ids, size - 1), batch_dims=upstream.shape.rank - 1)
    return None, None, tf.where(ids < size, found, 0) if weights.shape != [0] else None


def slice_update(_: Any, op: tf.Operation, upstream: Tensor) -> Any:
    """Under XLA, the gradient of every slice is this op, so any second derivative may need it."""
    _, update, start = op.inputs
    size = tf.shape(update, start.dtype)
    start = tf.clip_by_value(start, 0, tf.shape(upstream, start.dtype) - size)
    widths = tf.stack([start, tf.shape(upstream, start.dtype) - size - start], 1)
    kept = tf.where(tf.pad(tf.ones_like(update), widths) > 0, tf.zeros_like(upstream), upstream)
    of_update = tf.ensure_shape(tf.slice(upstream, start, size), update.shape)
    return tf.ensure_shape(kept, upstream.shape), of_update, None


def determinant(original: Any, op: tf.Operation, *upstreams: Tensor) -> Tensor:
    """TensorFlow goes through an SVD, whose own derivatives fail at equal singular values."""
    matrix, size = op.inputs[0], op.inputs[0].shape[-1]
    if not matrix.dtype.is_floating:
        return original(op, *upstreams)
    is_log, upstream = op.type == "LogMatrixDeterminant", upstreams[-1]
    if not is_log and size and size <= _MAX_COFACTORS:
        return through(_by_cofactors, [matrix], upstream)[0]
    result = op.outputs[-1]
    is_singular = tf.equal(result, -np.inf if is_log else 0)[..., None, None]
    safe = tf.where(is_singular, tf.eye(ops.shape(matrix)[-1], dtype=matrix.dtype), matrix)
    scale = upstream if is_log else upstream * result
    regular = scale[..., None, None] * tf.linalg.inv(safe, adjoint=True)
    slope = tf.stop_gradient(original(op, *upstreams[:-1], tf.ones_like(upstream)))

    @tf.custom_gradient
    def without_derivative(x: Tensor) -> tuple[Tensor, Any]:
        def gradient(up: Tensor) -> Tensor:
            zeros = tf.zeros_like(up)
            return _refused(tf.not_equal(up, 0), zeros, "`det` of a singular matrix", 2)

        return tf.zeros_like(x), gradient

    singular = upstream[..., None, None] * (slope + without_derivative(matrix))
    return tf.where(is_singular, singular, regular)


def _by_cofactors(matrix: Tensor) -> Tensor:
    rows = [tf.unstack(row, axis=-1) for row in tf.unstack(matrix, axis=-2)]
    terms = (
        float(np.linalg.det(np.eye(len(rows))[list(order)]))
        * functools.reduce(tf.multiply, (row[at] for row, at in zip(rows, order)))
        for order in itertools.permutations(range(len(rows)))
    )
    return functools.reduce(tf.add, terms)


def decomposition(original: Any, op: tf.Operation, *upstreams: Tensor) -> Tensor:
    """Where values repeat, TensorFlow leaves out the turning of their vectors, in silence."""
    gradient, values = original(op, *upstreams), tf.math.real(op.outputs[0])
    if not op.get_attr("compute_uv" if op.type == "Svd" else "compute_v"):
        return gradient
    count = ops.shape(values)[-1]
    rounding = 8 * np.finfo(values.dtype.as_numpy_dtype).eps
    allowed = rounding * tf.reduce_max(tf.abs(values), -1, keepdims=True)[..., None]
    is_near = tf.abs(values[..., None] - values[..., None, :]) <= allowed
    repeats = tf.reduce_sum(tf.cast(is_near, "int32"), -1) > 1
    is_used = functools.reduce(
        tf.logical_or, (tf.reduce_any(tf.not_equal(up[..., :count], 0), -2) for up in upstreams[1:])
    )
    is_lost = tf.reduce_any(repeats & is_used, -1)[..., None, None]
    return _refused(is_lost, gradient, "an SVD or an `eigh` with repeated values", 1)


def _refused(where: Tensor, gradient: Tensor, op: str, order: int) -> Tensor:
    """Fail when the graph runs. XLA drops assertions, and is left with NaN."""
    message = str(missing_derivative(op, order))
    checks = [] if flags.unchecked else [tf.Assert(~tf.reduce_any(where), [message])]
    with tf.control_dependencies(checks):
        # As a factor, the NaN also reaches every higher derivative.
        return gradient * tf.cast(tf.where(where, np.nan, 1.0), gradient.dtype)


def fake_quantized(_: Any, op: tf.Operation, upstream: Tensor) -> list[Tensor | None]:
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
