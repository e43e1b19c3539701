"""A pass of which only the shapes are wanted leaves out the arithmetic of stock layers."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
from keras import activations, ops

from kgrad._analysis.analysis import Analysis
from kgrad._backend import Tensor, native
from kgrad._core.passes import Tap
from kgrad._core.taps import tapped, untapped
from kgrad._core.tensors import dtype_of
from kgrad._core.types import Shape
from kgrad._structure.chains import ELEMENTWISE
from kgrad._structure.layer_tree import all_layers
from kgrad._structure.stock import stock_name

# Each maps one tensor to a new one of the same dtype, whose shape it can tell beforehand.
_SKIPPED = re.compile(
    r"(Einsum)?Dense|(Batch|Layer)Normalization|ReLU"
    r"|(Conv|DepthwiseConv|SeparableConv|MaxPooling|AveragePooling|ZeroPadding)[123]D"
)


@contextlib.contextmanager
def shapes_only(analysis: Analysis) -> Iterator[None]:
    """A context for a dry run that takes no derivative. The user's own code gets real values."""
    layers = filter(_can_be_skipped, all_layers(analysis.model) if analysis.is_read else ())
    taps = [
        Tap(layer, "call", functools.partial(_zeros, layer), around=True, is_innermost=True)
        for layer in layers
    ]
    with native.not_recording(), tapped(taps):
        yield


def _can_be_skipped(layer: keras.Layer) -> bool:
    # A sigmoid or a softmax must run, to be found as the head of an output.
    activation = untapped(vars(layer).get("activation", activations.linear))
    is_plain = activation in ELEMENTWISE and activation is not activations.sigmoid
    return is_plain and _SKIPPED.fullmatch(stock_name(layer) or "") is not None


def _zeros(layer: keras.Layer, call: Callable[..., Tensor], args: Sequence[Tensor]) -> Tensor:
    if dtype_of(args[0]) != layer.compute_dtype:
        return call(*args)
    return ops.zeros(_output_shape(layer, tuple(args[0].shape)), layer.compute_dtype)


def _output_shape(layer: keras.Layer, shape: Shape) -> Shape:
    if not isinstance(layer, keras.layers.EinsumDense):
        return layer.compute_output_shape(shape)
    # This layer would give the shape for which it was built. A product of no rows costs nothing.
    operands = np.empty((0, *shape[1:]), bool), np.broadcast_to(False, layer.kernel.shape)
    return (shape[0], *np.einsum(layer.equation, *operands).shape[1:])
