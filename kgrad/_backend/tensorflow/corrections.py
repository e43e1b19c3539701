"""The table of gradients that TensorFlow gets wrong or lacks, and when each correction acts.

They act in kgrad's pullbacks, and in the backward pass of a tape that has recorded one, as that of
`fit` records a penalty. Elsewhere, gradients are TensorFlow's own.
"""

import functools
import re
import weakref
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from kgrad._backend.interface import Tensor
from kgrad._backend.keras_internals import backend_ops
from kgrad._backend.missing import missing_derivative, pullbacks
from kgrad._backend.patches import Patches, Table
from kgrad._backend.tensorflow import composites, gradients, image_gradients
from kgrad._backend.tensorflow.internals import (
    flagged,
    flags,
    gradient_registry,
    wrap_branch_outputs,
    wrap_numpy_function,
)

_NUMPY = "a call of NumPy or Python"
# Declared to have no gradient, though they have one. An eager tape keeps none of their inputs, so
# the number of those stands here.
_UNDECLARED = {"HSVToRGB": 1, "RandomShuffle": 1, "LinSpace": 3, "ExtractGlimpse": 3}


def _missing(_: Any, op: tf.Operation, *upstreams: Tensor) -> list[None]:
    if any(upstream is not None and upstream.dtype.is_floating for upstream in upstreams):
        _refuse(_NUMPY if "PyFunc" in op.type else f"TensorFlow's `{op.type}`")
    return _nothing(op)


def _nothing(op: tf.Operation, *_: Tensor) -> list[None]:
    return [None] * (_UNDECLARED.get(op.type) or len(op.inputs))


def _unregistered(op: tf.Operation, *_: Tensor) -> None:
    raise LookupError(f"gradient registry has no entry for: {op.type}")


def _recorded_numpy(original: Any, function: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Eagerly, `tf.numpy_function` leaves nothing on the tape that could refuse."""
    result = original(function, inputs, *args, **kwargs)
    if not flags.recording or not tf.executing_eagerly():
        return result
    floats = [x for x in inputs if isinstance(x, tf.Tensor) and x.dtype.is_floating]

    @tf.custom_gradient
    def refusing(output: Tensor, *sources: Tensor) -> tuple[Tensor, Any]:
        def gradient(_: Tensor) -> list[None]:
            _refuse(_NUMPY)
            return [None] * (1 + len(sources))

        return output, gradient

    return tf.nest.map_structure(
        lambda y: refusing(y, *floats) if tf.is_tensor(y) and y.dtype.is_floating else y, result
    )


def _separate_outputs(original: Any, graphs: list[tf.Graph], kept: list[list[Tensor]]) -> Any:
    """Give each value that a branch keeps for its gradient an output of its own.

    TensorFlow lets branches share outputs. A mask then gets a gradient for the sake of a float in
    another branch, and the third derivative fails when it adds two of those.
    """
    if not flags.correcting:
        return original(graphs, kept)
    outputs = []
    for at, graph in enumerate(graphs):
        with graph.as_default():
            earlier = [tf.raw_ops.OptionalNone() for values in kept[:at] for _ in values]
        outputs.append(earlier + kept[at])
    return original(graphs, outputs)


def _refuse(what: str) -> None:
    # The user's own tape may pass over such an op elsewhere in the model, as it always could.
    if flags.pulling and not flags.unchecked:
        raise missing_derivative(what, 1)


def _each(names: str, correction: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), correction)


#: By the type of an op. Each takes the original gradient, the op and its upstreams.
_GRADIENTS: dict[str, Callable[..., Any]] = {
    **_each(
        "ResizeArea ResizeBilinear ResizeBicubic ResizeNearestNeighbor", image_gradients.resize
    ),
    "ScaleAndTranslateGrad": image_gradients.scaling_again,
    **_each("ImageProjectiveTransformV2 ImageProjectiveTransformV3", image_gradients.warp),
    "MaxPool3D": image_gradients.max_pool_3d,
    "MaxPoolGrad": image_gradients.max_pool_again,
    **_each("Bincount DenseBincount", gradients.bincount),
    "BiasAddGrad": gradients.bias_again,
    "BroadcastTo": gradients.broadcast,
    "Cumprod": gradients.cumulative_product,
    **_each("MatrixDeterminant LogMatrixDeterminant", gradients.determinant),
    **_each("Maximum Minimum", gradients.extremum),
    "Pow": gradients.power,
    "Prod": gradients.product,
    "Reciprocal": gradients.reciprocal,
    "Softplus": gradients.softplus,
    **_each("Svd SelfAdjointEigV2", gradients.decomposition),
    "UnsortedSegmentProd": gradients.segment_product,
    "XlaDynamicUpdateSlice": gradients.slice_update,
    **{
        f"FakeQuantWithMinMax{kind}": gradients.fake_quantized
        for kind in ("Args", "Vars", "VarsPerChannel")
    },
    **_each(
        """AddV2 BatchMatMulV2 BiasAdd Conv2D Conv2DBackpropInput Conv3D
        Conv3DBackpropInputV2 DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput Einsum MatMul
        Mean Mul RealDiv Sub Tile""",
        gradients.in_float32,
    ),
    **_each(" ".join(("PyFunc", "PyFuncStateless", *_UNDECLARED)), _missing),
}


def _composites() -> Table:
    table: Table = {
        (backend_ops("math"), "irfft"): composites.irfft,
        (backend_ops("math"), "rfft"): composites.rfft,
        (backend_ops("nn"), "celu"): composites.celu,
        (backend_ops("nn"), "ctc_loss"): composites.ctc_loss,
        (backend_ops("numpy"), "fmod"): composites.fmod,
        (backend_ops("numpy"), "sinc"): composites.sinc,
        (keras.layers.RandomCrop, "transform_images"): composites.random_crop,
        (tf.nn, "softmax_cross_entropy_with_logits"): composites.softmax_cross_entropy,
        (tf.raw_ops, "ImageProjectiveTransformV3"): composites.warp,
        (tf, "while_loop"): composites.while_loop,
    }
    # An older Keras lacks some of these ops.
    return {place: form for place, form in table.items() if hasattr(*place)}


#: What changes in the forward pass.
forward = Patches(_composites)


def lacking_op(error: Exception) -> str | None:
    """The op for which TensorFlow has no gradient, if that is what `error` says."""
    if "of a variable without handle data" in str(error):
        return "a loop in a loaded SavedModel, such as an LSTM's (load its `.keras` file instead)"
    found = re.search(r"registry has no entry for: (\w+)|\(op type: (\w+)\)", str(error))
    return found and f"TensorFlow's `{found[1] or found[2]}`"


def _dispatch(correction: Any, original: Any, op: tf.Operation, *upstreams: Tensor) -> Any:
    return correction(original, op, *upstreams) if flags.correcting else original(op, *upstreams)


def _follow_tapes() -> None:
    """Have each tape correct its backward pass if one of kgrad's pullbacks ran after it began."""
    enter, gradient = tf.GradientTape.__enter__, tf.GradientTape.gradient
    began_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    @functools.wraps(enter)
    def noting(tape: Any) -> Any:
        began_at.setdefault(tape, pullbacks.count)
        return enter(tape)

    @functools.wraps(gradient)
    def correcting(tape: Any, *args: Any, **kwargs: Any) -> Any:
        # An unknown tape began before kgrad's first pass, which is when this is installed.
        order = pullbacks.order_since(began_at.get(tape, 0))
        if flags.correcting or not order:
            return gradient(tape, *args, **kwargs)
        try:
            with flagged("correcting"):
                return gradient(tape, *args, **kwargs)
        except LookupError as error:
            if (op := lacking_op(error)) is None:
                raise
            raise missing_derivative(op, order + 1) from error

    tf.GradientTape.__enter__, tf.GradientTape.gradient = noting, correcting


@functools.cache
def install() -> None:
    """Raises if a private name has moved: without the corrections, some gradients are wrong."""
    registry = gradient_registry()
    wrap_numpy_function(_recorded_numpy)
    wrap_branch_outputs(_separate_outputs)
    for name, correction in _GRADIENTS.items():
        entry = registry.setdefault(name, {"type": _unregistered, "location": None})
        entry["type"] = functools.partial(_dispatch, correction, entry["type"] or _nothing)
    _follow_tapes()
