"""Lowerings of the gradients of convolutions and pooling. Pairs are (height, width)."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from kgrad._backend.interface import Tensor
from kgrad._export.lowering.building import Node
from kgrad._export.lowering.measuring import UnsupportedOperator


class _Window(NamedTuple):
    size: np.ndarray
    strides: np.ndarray
    rates: np.ndarray
    #: The padding above and to the left.
    before: np.ndarray
    #: The sizes of the forward op's input and output.
    source: np.ndarray
    result: np.ndarray

    @classmethod
    def of(cls, node: Node, size: Sequence[int], source: list[int], result: list[int]) -> Self:
        """The window of a node. `source` and `result` are its input and output shapes."""
        rates = node.setting("dilations") if "Conv" in node.op.type else [1] * 4
        strides, rates, old, new = (
            np.array(each[1:3]) for each in (node.setting("strides"), rates, source, result)
        )
        before = np.maximum((new - 1) * strides + (np.array(size) - 1) * rates + 1 - old, 0) // 2
        if node.setting("padding") == b"EXPLICIT":
            before = np.array(node.setting("explicit_paddings")[2:6:2])
        return cls(np.array(size), strides, rates, before, old, new)

    def offsets(self) -> list[np.ndarray]:
        return [self.rates * place for place in itertools.product(*map(range, self.size))]

    def padded(self, x: Tensor, fill: float = 0) -> Tensor:
        span = (self.result - 1) * self.strides + 1 + self.offsets()[-1]
        return _padded(x, self.before, np.maximum(span - self.before - self.source, 0), fill)

    def taps(self, x: Tensor, fill: float = 0) -> Iterator[Tensor]:
        """For each offset in the window, the entries of `x` that it covers as the window slides."""
        span, x = (self.result - 1) * self.strides + 1, self.padded(x, fill)
        for offset in self.offsets():
            rows, columns = map(slice, *np.stack([offset, offset + span, self.strides]).tolist())
            yield x[:, rows, columns]

    def spread(self, parts: list[Tensor], channels: int) -> Tensor:
        """The transpose of `taps`."""
        steps = [offset // self.strides for offset in self.offsets()]
        extent = np.maximum(
            self.result + steps[-1], -(-(self.before + self.source) // self.strides)
        )
        phases: dict[tuple[int, ...], list[Tensor]] = {}
        for offset, step, part in zip(self.offsets(), steps, parts):
            padded = _padded(part, step, extent - step - self.result)
            phases.setdefault(tuple(offset % self.strides), []).append(padded)
        sums = {phase: functools.reduce(tf.add, terms) for phase, terms in phases.items()}
        zeros = tf.zeros_like(sums[0, 0])
        across = [
            _joined([sums.get((row, column), zeros) for column in range(self.strides[1])], 3)
            for row in range(self.strides[0])
        ]
        return self.interleave(across, extent, self.before, channels)

    def interleave(
        self, across: list[Tensor], extent: np.ndarray, start: np.ndarray, channels: int
    ) -> Tensor:
        """Join the phases of a strided result into one image.

        `across[i]` holds the rows whose index is `i` modulo the stride, with neighbouring columns
        packed as channels.
        """
        whole = tf.reshape(_joined(across, 2), [-1, *(extent * self.strides), channels])
        if (extent * self.strides == self.source).all():
            return whole
        return tf.slice(whole, [0, *start, 0], [-1, *self.source, -1])


def _padded(x: Tensor, before: np.ndarray, after: np.ndarray, fill: float = 0) -> Tensor:
    pads = np.array([(0, 0), *zip(before, after), (0, 0)], "int32")
    return tf.pad(x, pads, constant_values=fill) if pads.any() else x


def _joined(tensors: list[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else tf.concat(tensors, axis)


def _dilated(window: _Window, kernel: np.ndarray, size: np.ndarray | None = None) -> np.ndarray:
    """The kernel with its dilation filled in by zeros, and padded with zeros up to `size`."""
    size = window.offsets()[-1] + 1 if size is None else size
    dense = np.zeros((*size, *kernel.shape[2:]), kernel.dtype)
    dense[:: window.rates[0], :: window.rates[1]][: len(kernel), : kernel.shape[1]] = kernel
    return dense


def _is_worth_sharing(kernel: np.ndarray, source: list[int]) -> bool:
    """Whether the kernel is so large that a flipped copy, though faster, is not worth storing."""
    return kernel.size > 2 * math.prod(source[1:]) and kernel.shape[2] == source[3]


def _filters(node: Node, kernel: np.ndarray) -> Tensor:
    """The kernel as LiteRT's convolution stores it, (out, height, width, in)."""
    return node.builder.constant(kernel.transpose(3, 0, 1, 2))


def _convolution(node: Node) -> list[Tensor] | None:
    if (kernel := node.constant(1)) is None:
        return None
    if node.op.type == "Conv2D" and _is_worth_sharing(kernel, node.shape(0)):
        return node.copy([node[0], tf.transpose(_filters(node, kernel), [1, 2, 3, 0])])
    if node.op.type == "Conv2D" and kernel.shape[2] == 1 < node.shape(0)[3]:
        window = _Window.of(node, kernel.shape[:2], node.shape(0), node.shape())
        kernel = _dilated(window, kernel.reshape(*window.size, node.shape(0)[3], -1))
        return [
            tf.nn.depthwise_conv2d(window.padded(node[0]), kernel, node.setting("strides"), "VALID")
        ]
    return node.copy([node[0], tf.constant(kernel)])


def _convolution_gradient(node: Node) -> Tensor | None:
    if (kernel := node.constant(1)) is None:
        return None
    window = _Window.of(node, node.shape(1)[:2], node.shape(), node.shape(2))
    inputs, outputs = kernel.shape[2:]
    if _is_worth_sharing(kernel, node.shape()):
        filters = tf.reshape(_filters(node, kernel), [outputs, -1])
        product = tf.reshape(node[2], [-1, outputs]) @ filters
        product = tf.reshape(product, [-1, *window.result, kernel.size // outputs])
        return window.spread(tf.split(product, len(window.offsets()), 3), inputs)
    groups = node.shape()[3] // inputs
    if inputs == 1 < groups:
        return _by_channel(window, node[2], kernel.reshape(*window.size, groups, -1))
    upstreams = tf.split(node[2], groups, 3) if groups > 1 else [node[2]]
    pairs = zip(upstreams, np.split(kernel, groups, 3))
    return _joined([_by_flipped_kernel(window, *pair) for pair in pairs], 3)


def _by_flipped_kernel(window: _Window, upstream: Tensor, kernel: np.ndarray) -> Tensor:
    """The input gradient as one convolution, with a channel group for each phase of the stride."""
    strides, (inputs, outputs) = window.strides, kernel.shape[2:]
    size = window.offsets()[-1] // strides + 1
    dense = _dilated(window, kernel, size * strides)
    phased = dense.reshape(size[0], strides[0], size[1], strides[1], inputs, outputs)
    flipped = phased[::-1, :, ::-1].transpose(0, 2, 5, 1, 3, 4).reshape(*size, outputs, -1)
    skipped, start = np.divmod(window.before, strides)
    extent = -(-(start + window.source) // strides)
    padded = _padded(upstream, size - 1 - skipped, extent + skipped - window.result)
    result = tf.nn.conv2d(padded, flipped, 1, "VALID")
    across = tf.split(result, int(strides[0]), 3) if strides[0] > 1 else [result]
    return window.interleave(across, extent, start, inputs)


def _by_channel(window: _Window, upstream: Tensor, kernel: np.ndarray) -> Tensor:
    """The transpose of a depthwise convolution."""
    reach, (channels, copies) = window.offsets()[-1], kernel.shape[2:]
    apart = (window.result - 1) * window.strides + 1
    if (window.strides > 1).any():
        single = window._replace(size=np.ones(2, int), before=np.zeros(2, int), source=apart)
        upstream = single.spread([upstream], channels * copies)
    padded = _padded(upstream, reach - window.before, window.source + window.before - apart)
    dense = _dilated(window, kernel.reshape(*window.size, -1, 1))
    result = tf.nn.depthwise_conv2d(padded, dense[::-1, ::-1].copy(), [1] * 4, "VALID")
    if copies == 1:
        return result
    return tf.reshape(
        tf.reduce_sum(tf.reshape(result, [-1, copies]), 1), [-1, *window.source, channels]
    )


def _depthwise_gradient(node: Node) -> Tensor | None:
    window, kernel = (
        _Window.of(node, node.shape(1)[:2], node.shape(), node.shape(2)),
        node.constant(1),
    )
    return None if kernel is None else _by_channel(window, node[2], kernel)


def _average_gradient(node: Node) -> Tensor:
    window = _Window.of(node, node.setting("ksize")[1:3], node.shape(), node.shape(1))
    counts = []  # The padding does not count in the average.
    for size, stride, _, before, source, result in zip(*window):
        starts = np.arange(result) * stride - before
        counts.append(np.minimum(starts + size, source) - np.maximum(starts, 0))
    dtype = node[1].dtype.as_numpy_dtype
    shares = node[1] * (1 / np.outer(*counts))[..., None].astype(dtype)
    return _by_channel(window, shares, np.ones((*window.size, node.shape()[3], 1), dtype))


def _maxima(node: Node) -> tuple[_Window, list[Tensor]]:
    """For each offset in the window, flags for the windows whose largest entry is there."""
    window = _Window.of(node, node.setting("ksize")[1:3], node.shape(0), node.shape(1))
    return window, [tf.equal(tap, node[1]) for tap in window.taps(node[0], node[0].dtype.min)]


def _maximum_gradient(node: Node) -> Tensor:
    """The gradient of max pooling. The first of equal entries gets it all, as in TensorFlow."""
    (window, hits), left, parts = _maxima(node), node[2], []
    zero = tf.constant(0, left.dtype)
    for hit in hits[:-1]:
        parts.append(tf.where(hit, left, zero))
        left = left - parts[-1]
    return window.spread([*parts, left], node.shape()[3])


def _at_maxima(node: Node) -> Tensor:
    window, hits = _maxima(node)
    *earlier, result = window.taps(node[2])
    for hit, tap in reversed(list(zip(hits, earlier))):
        result = tf.where(hit, tap, result)
    return result


def _unsupported(node: Node) -> Tensor:
    raise UnsupportedOperator(node.op.type, node.op.name)


def _if_channels_last(lowering: Callable[[Node], Tensor]) -> Callable[[Node], Tensor | None]:
    return lambda node: lowering(node) if node.setting("data_format") == b"NHWC" else None


LOWERINGS = {
    name: _if_channels_last(lowering)
    for name, lowering in {
        "Conv2D": _convolution,
        "DepthwiseConv2dNative": _convolution,
        "Conv2DBackpropInput": _convolution_gradient,
        "DepthwiseConv2dNativeBackpropInput": _depthwise_gradient,
        "AvgPoolGrad": _average_gradient,
        "MaxPoolGrad": _maximum_gradient,
        "MaxPoolGradGrad": _at_maxima,
    }.items()
}
# `tf2onnx` would take this for a bilinear resizing.
LOWERINGS["ResizeArea"] = _unsupported
