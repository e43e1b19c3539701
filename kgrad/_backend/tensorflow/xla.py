"""Which of TensorFlow's graphs go to XLA: those that it runs faster, with the same result.

On a CPU, XLA was measured at up to twice the speed of the plain graph on matrix products, and at
down to a fifth of it on convolutions. So the thresholds here apply only to a CPU.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from kgrad._backend.interface import Tensor
from kgrad._backend.tensorflow.dataflow import needed_for
from kgrad._backend.tensorflow.hardware import has_accelerator

# Below this many multiplications, compiling takes longer than a hundred calls would save.
MIN_MULTIPLICATIONS = 2**25
# XLA takes about as long to compile one op as it saves on this many multiplications.
MULTIPLICATIONS_PER_OP = 2**26
# A vision transformer's patch embedding stays below this share of them.
_MAX_CONVOLUTION_SHARE = 0.02
_MAX_RANK = 4

_PRODUCTS = {"MatMul", "BatchMatMulV2", "Einsum"}
_SOURCES = {"Placeholder", "Const", "ReadVariableOp"}
_OF_SHAPES = {"Shape", "ShapeN", "Size", "Rank"}
# Any input of these may depend on the data. `Selu` is left out, as XLA takes its other slope at 0.
_OF_VALUES = {
    *("Abs", "Add", "AddN", "AddV2", "BiasAdd", "BiasAddGrad", "Cast", "Ceil", "ConcatV2", "Cos"),
    *("DivNoNan", "Elu", "EluGrad", "Equal", "Erf", "Erfc", "Exp", "Expm1", "Floor", "FloorDiv"),
    *("FloorMod", "Greater", "GreaterEqual", "Identity", "IdentityN", "IsFinite", "LeakyRelu"),
    *("LeakyReluGrad", "Less", "LessEqual", "Log", "Log1p", "LogSoftmax", "LogicalAnd"),
    *("LogicalNot", "LogicalOr", "Maximum", "Minimum", "Mul", "Neg", "NoOp", "NotEqual"),
    *("OnesLike", "Pack", "Pow", "RealDiv", "Reciprocal", "ReciprocalGrad", "Relu", "Relu6"),
    *("Relu6Grad", "ReluGrad", "Rsqrt", "RsqrtGrad", "Select", "SelectV2"),
    *("Sigmoid", "SigmoidGrad", "Sign", "Sin", "Softmax", "SoftmaxCrossEntropyWithLogits"),
    *("Softplus", "SoftplusGrad", "Softsign", "SoftsignGrad", "Sqrt", "SqrtGrad", "Square"),
    *("SquaredDifference", "Squeeze", "StopGradient", "StridedSliceGrad", "Sub", "Tanh"),
    *("TanhGrad", "Unpack", "ZerosLike", "Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"),
    *("GatherV2", "ResourceGather", "SparseSoftmaxCrossEntropyWithLogits", "UnsortedSegmentSum"),
    # Keras's `argmax` uses these two.
    *("Bitcast", "BitwiseAnd"),
    *_PRODUCTS,
}
# Only the first input of these may depend on the data. The others give a shape, and XLA would
# compile again for each new value.
_OF_FIRST_VALUE = {
    *("All", "Any", "ArgMax", "BroadcastTo", "Cumsum", "ExpandDims", "Max", "Mean", "Min"),
    *("OneHot", "Pad", "Prod", "Reshape", "ReverseV2", "Slice", "SplitV", "StridedSlice", "Sum"),
    *("Tile", "Transpose"),
}
# These can turn a finite number into one that is not.
_SINGULAR = {
    *("Log", "Log1p", "Pow", "Reciprocal", "ReciprocalGrad", "Rsqrt", "RsqrtGrad", "Sqrt"),
    "SqrtGrad",
}


def compile_as_suits(function: Callable[..., Any], tensors: list[Tensor]) -> tuple[tf.Graph, Any]:
    """The graph of `function` at such `tensors`, and the better way to run it.

    A graph that suits XLA goes there once its runs have done enough work to repay compiling.
    """
    runs_to_wait = 0.0

    def with_check(*arguments: Tensor) -> tuple[Any, Tensor | None]:
        nonlocal runs_to_wait
        result = function(*arguments)
        operations = needed_for([leaf for leaf in tf.nest.flatten(result) if tf.is_tensor(leaf)])
        if not suits_xla(operations):
            return result, None
        if not has_accelerator():
            runs_to_wait = MULTIPLICATIONS_PER_OP * len(operations) / _products(operations)
        return result, _routes_agree(operations)

    plain = tf.function(with_check, autograph=False).get_concrete_function(*tensors)
    if plain.structured_outputs[1] is None:
        return plain.graph, lambda *arguments: plain(*arguments)[0]
    runs, specs = itertools.count(1), list(map(tf.TensorSpec.from_tensor, tensors))

    @functools.cache
    def fused() -> Any:
        wrapper = tf.function(
            lambda *arguments: plain(*arguments), autograph=False, jit_compile=True
        )
        return wrapper.get_concrete_function(*specs)

    def run(*arguments: Tensor) -> Any:
        result, agrees = fused()(*arguments) if next(runs) > runs_to_wait else (None, False)
        return result if agrees else plain(*arguments)[0]

    return plain.graph, run


def suits_xla(operations: list[tf.Operation]) -> bool:
    of_data: set[str] = set()
    convolutions = 0.0
    for op in operations:
        given = [tensor.op.name in of_data for tensor in op.inputs]
        if op.type == "Placeholder" or (any(given) and op.type not in _OF_SHAPES):
            of_data.add(op.name)
            known = op.type in _OF_VALUES or op.type in _SOURCES
            if not (known or (op.type in _OF_FIRST_VALUE and not any(given[1:]))):
                return False
        elif op.op_def.is_stateful or "Random" in op.type or "Call" in op.type:
            return False
        if not all(map(_is_plain, op.outputs)):
            return False
        # A vectorised Hessian of attention crashes XLA's CPU kernels.
        if op.type in _PRODUCTS and op.type != "MatMul" and "pfor" in op.name:
            return False
        if op.type.startswith("Conv2D"):
            convolutions += _multiplications(op)
    products = _products(operations)
    is_dense = products >= MIN_MULTIPLICATIONS and convolutions <= _MAX_CONVOLUTION_SHARE * products
    return is_dense or has_accelerator()


def _products(operations: list[tf.Operation]) -> float:
    """The number of multiplications in the products of matrices."""
    sizes = ([*op.inputs, *op.outputs] for op in operations if op.type in _PRODUCTS)
    return sum(math.sqrt(math.prod(map(_size, tensors))) for tensors in sizes)


def _is_plain(tensor: Tensor) -> bool:
    """Whether XLA treats the dtype as the plain graph does. It rounds half types differently."""
    return (tensor.shape.rank or 0) <= _MAX_RANK and tensor.dtype.name in (
        *("float32", "float64", "int32", "int64", "bool", "resource"),
    )


def _multiplications(op: tf.Operation) -> float:
    """The number of multiplications in a convolution or in one of its gradients."""
    result = op.outputs[0] if op.type == "Conv2D" else op.inputs[2]
    kernel = op.outputs[0] if op.type == "Conv2DBackpropFilter" else op.inputs[1]
    return (_size(result) or math.inf) * (_size(kernel) or math.inf) / (kernel.shape[-1] or 1)


def _size(tensor: Tensor) -> int:
    return tensor.shape.num_elements() or 0


def _routes_agree(operations: list[tf.Operation]) -> Tensor:
    """Whether this batch has none of the values that XLA and the plain graph treat differently.

    XLA clamps an id or a label that is out of range, where the graph raises. And each of the two
    has its own ops in which zero times infinity is zero.
    """
    flags = [tf.constant(True)]
    for op in operations:
        if op.type in _SINGULAR and op.outputs[0].dtype.is_floating:
            flags.append(tf.reduce_all(tf.math.is_finite(op.outputs[0])))
        elif op.type == "RealDiv":
            flags.append(tf.reduce_all(tf.not_equal(op.inputs[1], 0)))
        if op.type == "GatherV2":
            count = tf.shape(op.inputs[0])[op.inputs[2]]
        elif op.type == "ResourceGather":
            count = tf.raw_ops.VariableShape(input=op.inputs[0])[op.get_attr("batch_dims")]
        elif op.type == "SparseSoftmaxCrossEntropyWithLogits":
            count = tf.shape(op.inputs[0])[1]
        else:
            continue
        indices = op.inputs[1]
        flags.append(tf.reduce_all((indices >= 0) & (indices < tf.cast(count, indices.dtype))))
    return tf.reduce_all(flags)
