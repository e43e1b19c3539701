"""Lowerings of the operators that move entries about. They keep the batch out of arguments."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from kgrad._backend.interface import Tensor
from kgrad._export.lowering.building import Node
from kgrad._export.lowering.measuring import ROWS

_SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _reshape(node: Node) -> Tensor | None:
    if node.shape(0) == node.shape() and node.shape().count(-1) < 2:
        return node[0]
    return tf.reshape(node[0], node.shape()) if node.shape().count(-1) < 2 else None


def _broadcast(node: Node) -> Tensor | None:
    want, sizes = node.shape(), node.measured.sizes(node.op.outputs[0])
    have = [1] * (len(want) - len(node.shape(0))) + node.shape(0)
    new = [axis for axis, pair in enumerate(zip(have, want)) if pair == (1, -1)]
    if want.count(-1) > 1 or (new and sizes[new[0]] != ROWS):
        return None
    repeats = [max(size, 1) if old == 1 else 1 for old, size in zip(have, want)]
    tensor = tf.reshape(node[0], have)
    tensor = tf.tile(tensor, repeats) if max(repeats, default=1) > 1 else tensor
    return node.builder.for_each_row(tensor, new[0], len(want)) if new else tensor


def _sum(node: Node) -> Tensor | None:
    """Sum with neighbouring axes joined. LiteRT's fast kernels reject high ranks and unit axes."""
    axes, shape = node.constant(1), node.shape(0)
    if axes is None or shape.count(-1) > 1:
        return None
    summed = {axis % len(shape) for axis in axes.ravel()}
    if len(shape) <= 4 and all(shape[axis] != 1 for axis in summed):
        return (
            tf.reduce_sum(node[0], np.array(sorted(summed), "int32"), node.setting("keep_dims"))
            if summed
            else node[0]
        )
    sizes = [(axis in summed, size) for axis, size in enumerate(shape) if size != 1]
    runs = [
        (flag, math.prod(n for _, n in run))
        for flag, run in itertools.groupby(sizes, lambda p: p[0])
    ]
    joined = tf.reshape(node[0], [max(size, -1) for _, size in runs])
    axes = np.flatnonzero([flag for flag, _ in runs]).astype("int32")
    return tf.reshape(tf.reduce_sum(joined, axes) if axes.size else joined, node.shape())


def _slice(node: Node) -> Tensor | None:
    old, new = (node.measured.sizes(t) for t in (node.op.inputs[0], node.op.outputs[0]))
    begin = node.constant(1)
    if begin is None or any(a != b and b[0] != b[1] for a, b in zip(old, new)):
        return None
    return tf.slice(node[0], begin, node.shape())


def _unslice(node: Node) -> Tensor | None:
    """The gradient of a strided slice: each axis gathers from the upstream, or from a zero."""
    if any(map(node.measured.is_data, node.op.inputs[:4])):
        return None
    shape, *limits = (node.measured.values(tensor)[0] for tensor in node.op.inputs[:4])
    masks = {name: node.setting(name) for name in _SLICE_MASKS}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        positions = np.arange(math.prod(shape)).reshape(shape)
        kept = session.run(tf.strided_slice(positions, *limits, **masks))
    if not kept.size:
        return None
    if not len(shape):
        return tf.reshape(node[4], [])
    taken = [list(dict.fromkeys(each.tolist())) for each in np.unravel_index(kept.ravel(), shape)]
    whole = [indices == list(range(size)) for indices, size in zip(taken, shape)]
    follows = [size < 0 for size in node.shape()]
    if sum(follows) > 1 or not all(np.compress(follows, whole)):
        return None
    result = tf.reshape(node[4], [-1 if f else len(each) for f, each in zip(follows, taken)])
    for axis in np.flatnonzero(np.logical_not(whole)):
        indices, pads = taken[axis], np.zeros((len(shape), 2), "int32")
        if indices == list(range(indices[0], indices[-1] + 1)):
            pads[axis] = indices[0], shape[axis] - 1 - indices[-1]
            result = tf.pad(result, pads)
        else:
            pads[axis, 1], sources = 1, np.full(shape[axis], len(indices), "int32")
            sources[indices] = range(len(indices))
            result = tf.gather(tf.pad(result, pads), sources, axis=int(axis))
    return result


def _roll(node: Node) -> Tensor | None:
    """Lower a roll to gathers, since the slices that `tf2onnx` makes of it do not run."""
    shifts, axes, shape, x = node.constant(1), node.constant(2), node.shape(), node[0]
    if shifts is None or axes is None or any(shape[axis] < 0 for axis in axes.ravel()):
        return None
    for shift, axis in zip(shifts.ravel().tolist(), axes.ravel().tolist()):
        x = tf.gather(x, np.roll(np.arange(shape[axis], dtype="int32"), shift), axis=axis)
    return x


def _segment_sum(node: Node) -> Tensor | None:
    """The gradient of a gather, as a product with one-hot rows."""
    count, ids, rest = node.constant(2), node.shape(1), node.shape()[1:]
    if count is None or -1 in ids or rest.count(-1) > 1:
        return None
    chosen = tf.one_hot(tf.reshape(node[1], [-1]), int(count), axis=0, dtype=node[0].dtype)
    return tf.reshape(chosen @ tf.reshape(node[0], [math.prod(ids), -1]), node.shape())


def _einsum(node: Node) -> Tensor | None:
    """Lower an einsum of two tensors to a batch of matrix products."""
    *operands, result = _spelt_out(node)
    if len(operands) != 2 or any(len(set(each)) < len(each) for each in (*operands, result)):
        return None
    left, right = operands
    sizes = dict(zip(left + right, node.shape(0) + node.shape(1)))
    shared = [axis for axis in result if axis in left and axis in right]
    summed = [axis for axis in left if axis in right and axis not in result]
    rows, columns = ([a for a in result if a in each and a not in shared] for each in operands)
    broadcasts = [sizes[axis] for axis in left] != node.shape(0)
    if broadcasts or len(sizes) > len(result) + len(summed) or [*sizes.values()].count(-1) > 1:
        return None

    def matrices(tensor: Tensor, axes: str, *groups: list[str]) -> Tensor:
        groups = (shared, *groups) if shared else groups
        moved = tf.transpose(tensor, [axes.index(axis) for group in groups for axis in group])
        return tf.reshape(moved, [max(math.prod(sizes[a] for a in group), -1) for group in groups])

    product = matrices(node[0], left, rows, summed) @ matrices(node[1], right, summed, columns)
    order = shared + rows + columns
    whole = tf.reshape(product, [sizes[axis] for axis in order])
    return tf.transpose(whole, [order.index(axis) for axis in result])


def _spelt_out(node: Node) -> list[str]:
    """The axes of each operand and of the result, with a digit for each that `...` stands for."""
    terms = node.setting("equation").decode().replace("->", ",").split(",")
    ranks = [*(len(node.shape(at)) for at in range(len(terms) - 1)), len(node.shape())]
    return [
        term.replace("...", "9876543210"[10 - (rank - len(term) + 3) :])
        for term, rank in zip(terms, ranks)
    ]


LOWERINGS: dict[str, Callable[[Node], Tensor | None]] = {
    "Reshape": _reshape,
    "BroadcastTo": _broadcast,
    "Sum": _sum,
    "Slice": _slice,
    "Roll": _roll,
    "StridedSliceGrad": _unslice,
    "UnsortedSegmentSum": _segment_sum,
    "Einsum": _einsum,
}
