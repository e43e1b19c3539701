"""Lowerings of the operators that act on each entry alone."""

import functools
import math
from collections.abc import Callable

import tensorflow as tf

from kgrad._backend.interface import Tensor
from kgrad._export.lowering.building import Node

_SELU_SCALE, _SELU_FLOOR = 1.0507009873554805, 1.7580993408473768
_SIGN_BIT = -(2**31)


def _where(flags: Tensor, values: Tensor) -> Tensor:
    return tf.where(flags, values, tf.constant(0, values.dtype))


def _tail(x: Tensor) -> Tensor:
    """erfc(|x|) to within 1.5e-7, by formula 7.1.26 of Abramowitz and Stegun."""
    t = 1 / (1 + 0.3275911 * tf.abs(x))
    series = 1.061405429 * t
    for factor in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + factor) * t
    return series * tf.exp(-(x * x))


def _erfc(x: Tensor) -> Tensor:
    tail = _tail(x)
    return tf.where(x < 0, 2 - tail, tail)


def _sigmoid(x: Tensor) -> Tensor:
    """ONNX Runtime's own is accurate only beside 1, so a small result has no right digit."""
    return 1 / (1 + tf.exp(-x))


def _log1p(x: Tensor) -> Tensor:
    """log(1 + x), with a quotient that undoes the rounding of 1 + x."""
    rounded = (1 + x) - 1
    quotient = tf.where(x < 1e7, x / rounded, tf.constant(1, x.dtype))
    return tf.where(tf.abs(x) < 1e-3, x - x * x / 2, _log(1 + x) * quotient)


def _log(x: Tensor) -> Tensor:
    """LiteRT's own gives about 88 for infinity and for NaN."""
    return tf.where(x <= x.dtype.max, tf.math.log(x), x)


def _keeping_nan(result: Tensor, *arguments: Tensor) -> Tensor:
    """`result`, with NaN where an argument has it. Some kernels of the runtimes give a number."""
    for x in arguments:
        result = tf.where(tf.equal(x, x), result, x) if x.dtype.is_floating else result
    return result


def _with_nan_kept(node: Node) -> Tensor:
    data = [node[at] for at in range(len(node.op.inputs)) if node.constant(at) is None]
    return _keeping_nan(node.copy()[0], *data)


def _extreme(node: Node) -> Tensor | None:
    """Lower `Max` and `Min` over axes, so that a NaN among the entries comes through."""
    if not node[0].dtype.is_floating:
        return None
    flags = tf.cast(tf.not_equal(node[0], node[0]), node[0].dtype)
    has_nan = tf.reduce_max(flags, node[1], node.setting("keep_dims")) > 0
    return tf.where(has_nan, tf.constant(math.nan, flags.dtype), node.copy()[0])


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """ONNX rounds a quotient of integers towards zero, and TensorFlow downwards."""
    if x.dtype.is_floating:  # LiteRT's own raises at a divisor of zero.
        return -tf.math.ceil(-(x / y))
    quotient = x // y
    rest = x - quotient * y
    return quotient - tf.cast(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), x.dtype)


def _floor_mod(x: Tensor, y: Tensor) -> Tensor:
    if not x.dtype.is_floating:
        return x - _floor_divide(x, y) * y
    is_unbounded = (tf.abs(y) > y.dtype.max) & (tf.abs(x) <= x.dtype.max)
    return tf.where(is_unbounded, tf.where(x * y < 0, y, x), x % y)


def _one_hot(node: Node) -> list[Tensor]:
    """ONNX counts a negative index from the end, where TensorFlow gives a row of zeros."""
    ids, depth, *values = node.inputs
    return node.copy([tf.where(ids < 0, tf.cast(depth, ids.dtype), ids), depth, *values])


def _expm1(x: Tensor) -> Tensor:
    return tf.where(tf.abs(x) < 1e-2, x * (1 + x * (0.5 + x / 6)), _keeping_nan(tf.exp(x), x) - 1)


def _select(flags: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return (flags & x) | (~flags & y) if x.dtype.is_bool else tf.where(flags, x, y)


def _select_rows(node: Node) -> Tensor:
    """Lower the older `Select`, whose condition may have one flag for each row."""
    extra = len(node.shape()) - len(node.shape(0))
    return _select(
        tf.reshape(node[0], node.shape(0) + [1] * extra) if extra else node[0], node[1], node[2]
    )


def _add(node: Node) -> Tensor | None:
    """Lower the sum of an image and a scalar, which `tf2onnx` mistakes for a bias and fails on."""
    for image, scalar in ((0, 1), (1, 0)):
        if len(node.shape(image)) == 4 and not node.shape(scalar):
            return node[image] - -node[scalar]
    return None


def _sign_bit(node: Node) -> Tensor | None:
    """Lower the bit cast by which Keras's `argmax` tells 0.0 from -0.0."""
    bits, mask = node.op.inputs[0].op, node.constant(1)
    if bits.type != "Bitcast" or mask is None or mask.size > 1 or mask != _SIGN_BIT:
        return None
    x = node.lowered(bits.inputs[0])
    return tf.cast((x < 0) | (1 / x < 0), "int32") * _SIGN_BIT


def _angle(node: Node) -> Tensor:
    """Lower `Atan2` with TensorFlow's values at the signed zeros, which `tf2onnx` does not keep."""
    y, x = node.inputs
    is_corner = (tf.abs(x) > x.dtype.max) & (tf.abs(y) > y.dtype.max)
    y, x = (tf.where(is_corner, tf.sign(each), each) for each in (y, x))
    on_axis = tf.cast((x < 0) | (1 / x < 0), x.dtype) * math.pi
    angle = tf.where(tf.equal(y, 0), on_axis, node.copy([tf.abs(y), x])[0])
    return _keeping_nan(tf.where((y < 0) | (1 / y < 0), -angle, angle), x)


def _leaky_slope(node: Node) -> Tensor:
    return tf.where(node[1] > 0, node[0], node[0] * node.setting("alpha"))


# The arguments are TensorFlow's: `up` is the upstream, and `y` the result of the forward op.
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "ReluGrad": lambda up, x: _where(x > 0, up),
    "Relu6Grad": lambda up, x: _where((x > 0) & (x < 6), up),
    "EluGrad": lambda up, y: tf.where(y < 0, up * (y + 1), up),
    "SeluGrad": lambda up, y: tf.where(y < 0, up * (y + _SELU_FLOOR), up * _SELU_SCALE),
    "SoftplusGrad": lambda up, x: up * _sigmoid(x),
    "SoftsignGrad": lambda up, x: up / tf.square(1 + tf.abs(x)),
    "SigmoidGrad": lambda y, up: up * y * (1 - y),
    "TanhGrad": lambda y, up: up * (1 - y * y),
    # In these three, TensorFlow lets an upstream of zero win over an infinite slope.
    "SqrtGrad": lambda y, up: _where(tf.not_equal(up, 0), up * 0.5 / y),
    "RsqrtGrad": lambda y, up: _where(tf.not_equal(up, 0), up * -0.5 * y * y * y),
    "ReciprocalGrad": lambda y, up: _where(tf.not_equal(up, 0), -up * y * y),
    "Sigmoid": _sigmoid,
    "Reciprocal": lambda x: 1 / x,
    "Erfc": _erfc,
    "Erf": lambda x: tf.sign(x) * (1 - _tail(x)),
    "Log1p": _log1p,
    "Expm1": _expm1,
    "Softplus": lambda x: tf.nn.relu(x) + _log1p(tf.exp(-tf.abs(x))),
    "Softsign": lambda x: x / (1 + tf.abs(x)),
    "Selu": lambda x: tf.where(x < 0, _SELU_FLOOR * _expm1(x), _SELU_SCALE * x),
    "DivNoNan": lambda x, y: _where(tf.not_equal(y, 0), x / y),
    "MulNoNan": lambda x, y: _where(tf.not_equal(y, 0), x * y),
    "IsFinite": lambda x: tf.abs(x) <= x.dtype.max,
    "IsInf": lambda x: tf.abs(x) > x.dtype.max,
    "Log": _log,
    # LiteRT's `rsqrt` is NaN at zero, and its converter would make one of a division by a root.
    "Sqrt": lambda x: tf.where(tf.equal(x, 0), x, tf.sqrt(x)),
    "Rsqrt": lambda x: tf.where(tf.equal(x, 0), 1 / x, tf.math.rsqrt(x)),
    "FloorDiv": _floor_divide,
    "FloorMod": _floor_mod,
    "SelectV2": _select,
    "AddN": lambda *terms: functools.reduce(tf.add, terms),
    **dict.fromkeys(
        (
            "Identity",
            "IdentityN",
            "StopGradient",
            "PreventGradient",
            "EnsureShape",
            "CheckNumerics",
        ),
        lambda *tensors: tensors,
    ),
}


def _of_inputs(formula: Callable[..., Tensor]) -> Callable[[Node], Tensor]:
    return lambda node: formula(*node.inputs)


LOWERINGS = {name: _of_inputs(formula) for name, formula in _FORMULAS.items()}
LOWERINGS |= {
    "Atan2": _angle,
    "BitwiseAnd": _sign_bit,
    "LeakyReluGrad": _leaky_slope,
    "AddV2": _add,
    "Select": _select_rows,
    "OneHot": _one_hot,
    **dict.fromkeys(("Exp", "Maximum", "Minimum"), _with_nan_kept),
    **dict.fromkeys(("Max", "Min"), _extreme),
}
