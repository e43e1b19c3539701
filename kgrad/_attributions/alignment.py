"""How a feature map lies over the input. A model may transpose or flip its axes on the way."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.analysis import Analysis
from kgrad._backend import Tensor
from kgrad._backend.keras_internals import graph_of
from kgrad._core.structures import distinct, replace_leaves
from kgrad._core.tensors import at_least_float32
from kgrad._core.types import Structure, TensorFunction
from kgrad._structure.layer_tree import all_layers
from kgrad._structure.stock import stock_name

# A graph that has none of these keeps the axes of its input in their order.
_REORDERING = {
    *("Permute", "Reshape", "Transpose", "Flip", "GetItem", "EinsumDense", "Matmul", "Dot"),
    *("SimpleRNN", "GRU", "LSTM", "RepeatVector"),
}
# A change must move by this share of a map's axis, when it moves from one half of the input's axis
# to the other.
_SMALLEST_SHIFT = 0.05
# Where each place sees the whole input, a change moves a little at random. So other axes than the
# usual ones need this much.
_SMALLEST_OTHER_SHIFT = 0.2


class FeatureMap(NamedTuple):
    #: One call of a layer, or a tuple with one for each frame of a video.
    wrt: str | tuple[str, ...]
    channels_first: bool
    #: The position in `x` of the input that feeds it.
    source: int
    #: For each spatial axis of the map, the axis of that input along which it runs. It is negative
    #: if the map runs backward.
    axes: tuple[int, ...]
    #: For a transformer, the positions of the patches among its tokens, and their grid.
    patches: tuple[int, ...] = ()
    grid: tuple[int, ...] = ()
    #: Behind a crop or padding, the start and the length of what it covers along each of the
    #: input's axes, for an input of the size `viewed`.
    views: tuple[tuple[float, float], ...] = ()
    viewed: tuple[int, ...] = ()

    def arrange(self, point: Structure) -> Tensor:
        """The layer's output, or its gradient, as `(rows, *spatial, channels)` over the input."""
        parts = [point] if isinstance(self.wrt, str) else [point[name] for name in self.wrt]
        maps = [at_least_float32(part) for part in parts]
        maps = [ops.moveaxis(each, 1, -1) if self.channels_first else each for each in maps]
        if self.grid:
            positions = ops.convert_to_tensor(np.reshape(self.patches, self.grid), "int32")
            maps = [ops.take(each, positions, axis=1) for each in maps]
        result = maps[0] if isinstance(self.wrt, str) else ops.stack(maps, axis=1)
        if backward := [at for at, axis in enumerate(self.axes, 1) if axis < 0]:
            result = ops.flip(result, backward)
        order = [0, *(np.argsort(np.abs(self.axes)) + 1).tolist(), len(self.axes) + 1]
        return result if order == sorted(order) else ops.transpose(result, order)

    def size_in(self, x: Structure) -> list[int]:
        """The sizes of the spatial axes of the input."""
        return [tree.flatten(x)[self.source].shape[axis] for axis in sorted(map(abs, self.axes))]


def aligned(analysis: Analysis, features: FeatureMap, output: TensorFunction) -> FeatureMap:
    """`features`, whose `axes` are the usual ones, with those that the model really has.

    `output(x)` computes the map. Each half of each axis of the input is blanked in turn, to see
    where in the map that shows.
    """
    shape = tree.flatten(analysis.x)[features.source].shape
    candidates = [axis for axis, size in enumerate(shape) if axis and size > 1]
    if len(shape) < 3 or (analysis.is_read and not _may_reorder(analysis.model)):
        return features

    def blanked(x: Structure, axis: int, is_second: bool) -> Structure:
        leaf = tree.flatten(x)[features.source].copy()
        half = np.moveaxis(leaf, axis, 0)[:: -1 if is_second else 1][: shape[axis] // 2]
        half[...] = np.where(half == 0, leaf.max() or 1, 0)  # A dark background must change too.
        return replace_leaves(x, [features.source], [leaf])

    def batches(x: Structure) -> list[Structure]:
        return [x, *(blanked(x, *each) for each in itertools.product(candidates, (False, True)))]

    base, *others = analysis.probe(output, 2, batches).value
    spatial = [at for at in range(1, base.ndim - 1) if base.shape[at] > 1]
    centres = np.array([[_centre(np.abs(each - base), at) for at in spatial] for each in others])
    shifts = dict(zip(candidates, centres[1::2] - centres[::2]))

    def sizes(axes: Sequence[int]) -> list[float]:
        return [abs(shifts[axis][at]) for at, axis in enumerate(axes)]

    choices = itertools.permutations(candidates, len(spatial))
    best = max(choices, key=lambda axes: sum(sizes(axes)), default=())
    if min(sizes(best), default=0) < _SMALLEST_OTHER_SHIFT:
        usual = [shifts.get(features.axes[at - 1], np.zeros(len(spatial))) for at in spatial]
        if all(shift[at] >= _SMALLEST_SHIFT for at, shift in enumerate(usual)):
            return features
        raise ValueError(
            f"Changing one half of the input changed no matching half of '{features.wrt}', so "
            "Grad-CAM cannot tell how that map lies over the input. Name an earlier layer with "
            "`wrt`, or use `integrated_gradients`."
        )
    found = {
        at: axis * int(np.sign(shifts[axis][spatial.index(at)])) for at, axis in zip(spatial, best)
    }
    # A map axis of size one shows no movement. It keeps its usual input axis, or takes a free one.
    free = [axis for axis in distinct([*features.axes, *range(1, len(shape))]) if axis not in best]
    axes = [found.get(at) or free.pop(0) for at in range(1, len(features.axes) + 1)]
    return features._replace(axes=tuple(axes))


def _may_reorder(model: keras.Layer) -> bool:
    graphs = [graph for layer in all_layers(model) if (graph := graph_of(layer)) is not None]
    parts = [*all_layers(model), *(op for graph in graphs for op in graph.operations)]
    return any(stock_name(part) in _REORDERING for part in parts)


def _centre(change: np.ndarray, axis: int) -> float:
    """Where along `axis` the change lies, from 0 to 1."""
    profile = np.moveaxis(change, axis, 0).reshape(change.shape[axis], -1).sum(axis=1)
    return (
        float(profile @ np.linspace(0, 1, len(profile)) / profile.sum()) if profile.any() else 0.5
    )
