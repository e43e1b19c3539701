"""Which part of the input a feature map covers, behind a crop or padding."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops, tree

from kgrad._attributions.alignment import FeatureMap
from kgrad._attributions.layer_calls import LayerCall
from kgrad._backend import Tensor
from kgrad._backend.keras_internals import graph_of
from kgrad._core.linearization import Linearization
from kgrad._core.structures import replace_leaves
from kgrad._core.tensors import at_least_float32, is_float, ramp
from kgrad._core.types import Structure
from kgrad._data.preprocessing import Preprocessed
from kgrad._function.model_function import ModelFunction
from kgrad._structure.layer_tree import all_layers
from kgrad._structure.stock import stock_name

# Changes of either sign and size, so that no unit stays saturated or dead for all of them.
_CHANGES = (1.0, -1.0, 30.0, -30.0)


def may_crop_or_pad(function: ModelFunction, calls: Sequence[LayerCall]) -> bool:
    """A task's own resizing is known from its converter."""
    model = function.model
    if isinstance(model, Preprocessed) or not function.analysis.is_read:
        return not isinstance(model, Preprocessed)
    graphs = [graph for layer in all_layers(model) if (graph := graph_of(layer)) is not None]
    slices = [op for graph in graphs for op in graph.operations if stock_name(op) == "GetItem"]
    if any(len(op.output.shape) > 2 for op in slices):
        return True
    layers = [call.site.layer for call in calls]
    return any(map(_changes_view, layers, [*layers[1:], None]))


def _changes_view(layer: keras.Layer, following: keras.Layer | None) -> bool:
    name = stock_name(layer) or ""
    if name.startswith("ZeroPadding"):  # A window without padding of its own uses it up.
        window = getattr(following, "kernel_size", None) or getattr(following, "pool_size", 1)
        totals = np.reshape(layer.padding, (-1, 2)).sum(axis=1)
        return getattr(following, "padding", "") != "valid" or bool((totals >= window).any())
    keeps_ratio = (getattr(layer, f"{way}_to_aspect_ratio", False) for way in ("crop", "pad"))
    return "Crop" in name or any(keeps_ratio)


def with_views(
    features: FeatureMap,
    at_map: ModelFunction,
    at_calls: ModelFunction,
    calls: Sequence[tuple[LayerCall, bool]],
) -> FeatureMap:
    """`features` with its `views`. `calls` are the maps up to it, and whether channels come first.

    The input's entries with a gradient show a crop. Cells that never change show padding.
    """
    analysis, source = at_map.analysis, features.source
    if not is_float(tree.flatten(analysis.sample(1))[source]):
        return features

    def compute(x: Structure) -> Structure:
        leaf = tree.flatten(x)[source]
        moved = [replace_leaves(x, [source], [leaf + c * (2 + ramp(leaf))]) for c in _CHANGES]
        first, *others = (at_calls.open(each)[0] for each in (x, *moved)) if calls else [{}]
        changes = {name: sum(ops.abs(y[name] - first[name]) for y in others) for name in first}
        return sum(reach(each) for each in (x, *moved[:2])), changes

    def reach(x: Structure) -> Tensor:
        def output(value: Tensor) -> tuple[Tensor, None]:
            return features.arrange(at_map.open(replace_leaves(x, [source], [value]))[0]), None

        linearized = Linearization(output, tree.flatten(x)[source])
        return ops.abs(at_least_float32(linearized.pull([ramp(linearized.y)])[0]))

    gradient, changes = analysis.probe(compute, 2).value
    size, views = features.size_in(analysis.x), []
    cells = [
        np.moveaxis(changes[c.site.path], 1, -1) if on else changes[c.site.path] for c, on in calls
    ]
    for at, axis in enumerate(sorted(map(abs, features.axes))):
        low, high = _live_range(gradient, axis)
        # A stride may leave less than a cell unread, and a maximum may pass an edge over.
        cell = (high - low) / (min(each.shape[at + 1] for each in cells) if cells else size[at])
        low, high = (0 if low < cell else low), (size[at] if size[at] - high < cell else high)
        before, after = _margins(cells, [call for call, _ in calls], at + 1)
        if (before or after) and list(features.axes) != sorted(map(abs, features.axes)):
            raise ValueError(
                f"The input is padded and turned on its way to '{features.wrt}', so Grad-CAM "
                "cannot tell where its cells lie. Pad the data outside the model."
            )
        views.append((low - before * (high - low), (1 + before + after) * (high - low)))
    is_whole = views == [(0, length) for length in size]
    return features if is_whole else features._replace(views=tuple(views), viewed=tuple(size))


def _margins(cells: list[np.ndarray], calls: list[LayerCall], axis: int) -> tuple[float, float]:
    """The padding before and after the input, each as a share of what lies between.

    It counts if it outlasts a layer with weights. The layer before that shows its true width.
    """
    for at, call in enumerate(calls):
        if call.site.layer.weights and _live_range(cells[at], axis) != (0, cells[at].shape[axis]):
            shares = []
            for each in cells[max(at - 1, 0) : at + 1]:
                low, high = _live_range(each, axis)
                shares.append((low / (high - low), (each.shape[axis] - high) / (high - low)))
            return max(shares, key=sum)
    return 0.0, 0.0


def _live_range(values: np.ndarray, axis: int) -> tuple[int, int]:
    """From the first place along `axis` that is not zero, to after the last."""
    live = np.flatnonzero(np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1).any(axis=1))
    return (int(live[0]), int(live[-1]) + 1) if len(live) else (0, values.shape[axis])
