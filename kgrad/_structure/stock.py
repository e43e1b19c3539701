"""The stock layers, ops and losses that compute each row from that row alone, for all weights.

Something counts only if its class is exactly Keras's and its settings keep the first axis apart.
What is missing here is not refused: it is probed as the user's own code is.
`tests/structure/test_stock.py` checks every entry against an experiment.
"""

import inspect
import math
import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import tree

from kgrad._backend.keras_internals import GraphCall
from kgrad._core.taps import is_replaced, untapped
from kgrad._core.types import LossLike, Shape, Structure
from kgrad._structure.layer_tree import all_layers


def _names(text: str) -> frozenset[str]:
    """The words of `text`. One that has a # stands for its forms in 1, 2 and 3 dimensions."""
    return frozenset(word.replace("#", f"{n}D") for word in text.split() for n in (1, 2, 3))


#: These have a kernel or a scale of their own, so their outputs have no fixed sum.
WEIGHTED_LAYERS = _names(
    """BatchNormalization Bidirectional Conv# Conv#Transpose ConvLSTM# Dense DepthwiseConv#
    EinsumDense Embedding GRU GroupNormalization GroupedQueryAttention LSTM LayerNormalization
    MultiHeadAttention RMSNormalization SeparableConv1D SeparableConv2D SimpleRNN"""
) - {"DepthwiseConv3D"}
#: These draw noise in training, and pass their input on in inference.
NOISE_LAYERS = _names("AlphaDropout Dropout GaussianDropout GaussianNoise SpatialDropout#")
LAYERS = (
    WEIGHTED_LAYERS
    | NOISE_LAYERS
    | _names(
        """Activation ActivityRegularization Add AdditiveAttention Attention Average AveragePooling#
    CenterCrop Concatenate Cropping# Dot ELU Flatten GlobalAveragePooling# GlobalMaxPooling#
    Identity LeakyReLU Masking MaxPooling# Maximum Minimum Multiply Normalization PReLU Permute
    ReLU RepeatVector Rescaling Reshape Resizing Softmax Subtract TimeDistributed
    UnitNormalization UpSampling# ZeroPadding#"""
    )
)
#: The layers of keras-hub's BERT-like and ViT encoders, which are made of the layers above.
HUB_LAYERS = _names(
    """MLP PositionEmbedding ReversibleEmbedding TokenAndPositionEmbedding TransformerEncoder
    ViTEncoder ViTEncoderBlock ViTPatchingAndEmbedding"""
)
_HUB_LAYERS_OF_IDS = ("ReversibleEmbedding", "TokenAndPositionEmbedding")
_HUB_MODULES = ("keras_hub.src.layers.modeling.", "keras_hub.src.models.vit.", "keras.")
ELEMENTWISE_OPS = _names(
    """Abs Absolute Add Arctan Arctan2 Cast Ceil Clip Cos Cosh Divide DivideNoNan Elu Equal Erf Exp
    Expm1 Floor Gelu Greater GreaterEqual HardSigmoid HardSilu LeakyRelu Less LessEqual Log Log1p
    LogSigmoid LogicalAnd LogicalNot LogicalOr Maximum Minimum Multiply Negative NotEqual OnesLike
    Power ReLU Reciprocal Relu Relu6 Round Rsqrt Selu Sigmoid Sign Silu Sin Sinh Softplus Softsign
    Sqrt Square StopGradient Subtract Tan Tanh TrueDivide Where ZerosLike"""
)
#: Along the first axis, each of these makes a row depend on the others.
MIXING_OPS = _names("Cumprod Cumsum LogSoftmax Logsumexp Mean Norm Prod Softmax Std Sum Var")
#: These act along the axes in their `axis`, and treat all other axes alike.
AXIS_OPS = MIXING_OPS | _names(
    """All Amax Amin Any Argmax Argmin Concatenate ExpandDims Flip Max Min Normalize Repeat Roll
    Sort Split Squeeze Stack Unstack"""
)
LOSSES = _names(
    """BinaryCrossentropy BinaryFocalCrossentropy CategoricalCrossentropy
    CategoricalFocalCrossentropy CategoricalHinge CosineSimilarity Hinge Huber KLDivergence LogCosh
    MeanAbsoluteError MeanAbsolutePercentageError MeanSquaredError MeanSquaredLogarithmicError
    Poisson SparseCategoricalCrossentropy SquaredHinge"""
)


def stock_name(value: object) -> str | None:
    """The name of the object's class, if that is Keras's own and its `call` is not replaced."""
    is_stock = type(value).__module__.startswith("keras.") and not is_replaced(value, "call")
    return type(value).__name__ if is_stock else None


def hub_name(layer: object) -> str | None:
    """The same for the layers of keras-hub that are listed here."""
    kind = type(layer)
    is_listed = kind.__name__ in HUB_LAYERS and kind.__module__.startswith(_HUB_MODULES)
    return kind.__name__ if is_listed and not is_replaced(layer, "call") else None


def rowless_layers(model: keras.Layer) -> list[keras.Layer]:
    """In a model that can be read, the inner layers whose output serves all rows alike."""
    patchers = (each for each in all_layers(model) if hub_name(each) == "ViTPatchingAndEmbedding")
    return [patcher.position_embedding for patcher in patchers]


def is_stock_function(function: object) -> bool:
    return inspect.isfunction(function) and function.__module__.startswith("keras.")


def loss_keeps_rows(loss: LossLike) -> bool:
    """Whether a loss treats each row apart. It may be a name, a function or a `keras.Loss`."""
    loss = keras.losses.get(loss)
    if is_stock_function(loss):
        return loss.__name__.replace("_", "") in {name.lower() for name in LOSSES}
    axis = loss.get_config().get("axis", -1) if stock_name(loss) in LOSSES else 0
    return isinstance(axis, int) and (axis == -1 or axis > 0)


def layer_keeps_rows(layer: keras.Layer, ranks: Sequence[int]) -> bool:
    """Whether a stock layer keeps the rows apart in inference, on tensors of these ranks."""
    name, rank = stock_name(layer), ranks[0]
    if hub_name(layer):
        inner = all_layers(layer)
        is_known = all(hub_name(each) or stock_name(each) in LAYERS for each in inner)
        # Each takes a batch of sequences, of ids or of vectors, or else of images.
        has_rows = rank > (1 if hub_name(layer) in _HUB_LAYERS_OF_IDS else 2)
        return is_known and has_rows and all(map(_has_plain_settings, inner))
    if name not in LAYERS or (rank < 2 and name not in ("Embedding", "Flatten", "Reshape")):
        return False
    # With no axis for the steps, these take the rows for the steps.
    if name.endswith("Attention") and min(ranks[:2]) < 3:
        return False
    if name in ("CenterCrop", "Resizing") and rank < 4:  # That is one image, whose height is first.
        return False
    if name == "TimeDistributed":
        return layer_keeps_rows(layer.layer, [rank - 1])
    if name == "EinsumDense" and not _einsum_keeps_rows(layer.equation, rank):
        return False
    if name == "Rescaling" and max(np.ndim(layer.scale), np.ndim(layer.offset)) >= rank:
        return False
    axes = [vars(layer).get(key) for key in ("axis", "axes", "_attention_axes")]
    return not _has_first_axis(axes, rank) and all(map(_has_plain_settings, all_layers(layer)))


def op_keeps_rows(call: GraphCall) -> bool:
    """Whether an op of a Functional graph keeps the rows apart, if its inputs have them first."""
    op, name, shape = call.operation, stock_name(call.operation), call.inputs[0].shape
    result, arguments = call.outputs[0].shape, [*call.args, *call.kwargs.values()]
    if name in ELEMENTWISE_OPS:
        settings = [value for value in vars(op).values() if hasattr(value, "shape")]
        return all(_broadcasts_by_row(each, len(result)) for each in arguments + settings)
    if name == "Matmul" and len(call.inputs) == 1:  # The rows meet a constant matrix.
        return arguments[0] is call.inputs[0] and len(shape) > 1 and len(_shape(arguments[1])) <= 2
    if name == "Matmul":
        return len(shape) == len(call.inputs[1].shape) > 2
    if name == "GetItem":
        return len(call.inputs) == 1 and _key_keeps_rows(arguments[1], len(shape))
    if len(tree.flatten(arguments)) != len(call.inputs):
        return False
    if name in AXIS_OPS:
        rank = len(result if name in ("ExpandDims", "Stack") else shape)
        return op.axis is not None and not _has_first_axis(op.axis, rank)
    if name == "Reshape":
        sizes = [*shape[1:], *result[1:]]
        is_known = None not in sizes and tree.flatten(op.newshape)[:1] == [-1]
        return is_known and math.prod(shape[1:]) == math.prod(result[1:])
    return name == "Transpose" and op.axes is not None and op.axes[0] % len(shape) == 0


def mixes_rows(call: GraphCall) -> bool:
    """Whether a stock layer or op is set to act along the rows."""
    op, name = call.operation, stock_name(call.operation)
    if name == "BatchNormalization":
        return call.kwargs.get("training") is True and op.trainable
    if name not in (
        ("Softmax", "LayerNormalization") if isinstance(op, keras.Layer) else MIXING_OPS
    ):
        return False
    return op.axis is None or _has_first_axis(op.axis, len(call.inputs[0].shape))


def _has_plain_settings(layer: keras.Layer) -> bool:
    activations = [untapped(v) for k, v in list(vars(layer).items()) if k.endswith("activation")]
    return (
        (stock_name(layer) or hub_name(layer)) is not None
        and layer.quantization_mode is None
        and not getattr(layer, "stateful", False)
        and all(each is None or is_stock_function(each) for each in activations)
    )


def _has_first_axis(axes: Structure, rank: int) -> bool:
    return any(axis is not None and axis % rank == 0 for axis in tree.flatten(axes))


def _einsum_keeps_rows(equation: str, rank: int) -> bool:
    x, kernel, y = re.split(",|->", equation)
    if x.startswith("..."):
        return y.startswith("...") and rank > len(x) - len("...")
    return x[0] == y[0] and x[0] not in kernel


def _shape(constant: Any) -> Shape:
    return tuple(constant.shape) if hasattr(constant, "shape") else np.shape(constant)


def _broadcasts_by_row(argument: Any, rank: int) -> bool:
    """Whether broadcasting this argument to `rank` leaves each row with its own values.

    A symbolic tensor of lower rank would line its rows up with another axis. A constant must not
    vary along the rows.
    """
    if any(isinstance(leaf, keras.KerasTensor) for leaf in tree.flatten(argument)):
        return len(getattr(argument, "shape", ())) == rank
    return len(_shape(argument)) < rank or _shape(argument)[0] == 1


def _key_keeps_rows(key: Any, rank: int) -> bool:
    parts = list(key) if isinstance(key, list | tuple) else [key]
    if not all(part is None or part is ... or isinstance(part, int | slice) for part in parts):
        return False
    indexed = sum(isinstance(part, int | slice) for part in parts)
    return parts[0] == slice(None) or (parts[0] is ... and indexed < rank)
