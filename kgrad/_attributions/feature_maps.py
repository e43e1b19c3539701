"""Which layer Grad-CAM looks at, and how its output lies over the input."""

import dataclasses
import functools
import itertools
import math

import keras
import numpy as np
from keras import layers, ops, tree

from kgrad._attributions.layer_calls import LayerCall, layer_calls, on_sample
from kgrad._backend import Tensor
from kgrad._backend.keras_internals import direct_sublayers
from kgrad._core.linearization import Linearization
from kgrad._core.structures import describe, replace_leaves
from kgrad._core.tensors import at_least_float32, ramp
from kgrad._core.types import Structure
from kgrad._engine.query import Query
from kgrad._function.selection import Selection
from kgrad._function.targets import Target
from kgrad._structure.layer_tree import channel_axis, uses_dtype
from kgrad._structure.sites import matching_places, require_call

_PASSIVE = (
    *(layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D, layers.Dropout),
    *(layers.AveragePooling1D, layers.AveragePooling2D, layers.AveragePooling3D),
)
_PROJECTIONS = (layers.Dense, layers.EinsumDense)
_MAX_EXTRA_TOKENS = 16
_TRIED_AT_ONCE = 32


@dataclasses.dataclass(frozen=True)
class FeatureMap:
    #: One call of a layer, or one for each frame of a video.
    names: tuple[str, ...]
    channels_first: bool
    #: The position in `x` of the input that feeds it, and the axes of that which it covers.
    source: int
    axes: tuple[int, ...]
    by_frame: bool = False
    #: For a transformer: the positions of the patches among its tokens, laid out as their grid.
    grid: np.ndarray | None = None
    #: Whether the target was seen to depend on it.
    seen: bool = True

    def arrange(self, parts: dict[str, Tensor]) -> Tensor:
        """The layer's output, or its gradient, as `(rows, *spatial, channels)`."""
        maps = [at_least_float32(parts[name]) for name in self.names]
        maps = [ops.moveaxis(each, 1, -1) if self.channels_first else each for each in maps]
        if self.grid is not None:
            maps = [
                ops.take(each, ops.convert_to_tensor(self.grid, "int32"), axis=1) for each in maps
            ]
        return ops.stack(maps, axis=1) if self.by_frame else maps[0]


def find_feature_map(query: Query, selection: Selection) -> FeatureMap:
    key = "feature map", selection.wrt, selection.output, selection.logits
    return query.remember(key, lambda: _Search(query, selection).result(), lambda found: found.seen)


class _Search:
    def __init__(self, query: Query, selection: Selection) -> None:
        self._query, self._selection = query, dataclasses.replace(selection, target=Target())
        self._calls = layer_calls(query)
        self._inputs = [
            () if leaf is None else leaf.shape[1:] for leaf in tree.flatten(query.source.first)
        ]
        self._has_images = any(len(shape) > 2 for shape in self._inputs)

    def result(self) -> FeatureMap:
        if self._selection.wrt is not None:
            return self._describe(self._named())
        candidates = self._candidates()
        if not candidates:
            raise ValueError(
                "Grad-CAM needs a convolution or a grid of patches, and model "
                f"'{self._query.model.name}' has none. Name a layer that gives a feature map with "
                "`wrt`, or use `integrated_gradients`."
            )
        influence: dict[str, np.ndarray | None] = {}
        for end, call in reversed(list(enumerate(candidates, 1))):
            if call.name not in influence:
                influence |= self._influence(candidates[max(0, end - _TRIED_AT_ONCE) : end])
            if (moved := influence[call.name]) is None:
                continue
            if self._is_tokens(call):
                grid = self._grid(call)
                moved = np.zeros(0) if grid is None else moved[grid]
            # Of a last block that only hands on its class token, nothing or one place is read.
            if np.count_nonzero(moved) > self._is_tokens(call):
                return self._describe(call)
        connected = [call for call in candidates if influence[call.name] is not None]
        return dataclasses.replace(self._describe((connected or candidates)[-1]), seen=False)

    def _named(self) -> LayerCall:
        model, wrt = self._query.model, self._selection.wrt
        places = matching_places(model, wrt) if isinstance(wrt, str) else []
        if len(places) == 1 and isinstance(places[0].repeated_by, layers.TimeDistributed):
            wrt = f"{wrt}:0"
        function = self._query.function_for(dataclasses.replace(self._selection, wrt=wrt))
        site, *others = function.sites(self._query.source.first)
        calls = [
            call for call in self._calls if site.place and call.place.layer is site.place.layer
        ]
        if site.place:
            require_call(site, len(calls))
        if others or not calls or not 2 <= len(calls[site.call or 0].shape or ()) <= 4:
            raise ValueError(
                "`wrt` must name a layer whose output is one feature map, with channels and one to "
                f"three spatial axes. Received: wrt={wrt!r}"
            )
        return calls[site.call or 0]

    def _candidates(self) -> list[LayerCall]:
        calls = self._calls
        weighted = [
            at
            for at, call in enumerate(calls)
            if call.place.layer.weights and not direct_sublayers(call.place.layer)
        ]
        if not weighted:
            return []
        first, last = (calls[at].place.layer for at in (weighted[0], weighted[-1]))
        # If the output is itself a map, its last weights make the classes, and are no features.
        is_dense = (
            first is not last
            and len(calls[weighted[-1]].shape or ()) > 1
            and len(calls[-1].shape or ()) > 1
        )
        calls = calls[weighted[0] : weighted[-1] if is_dense else None]
        counts = {call.shape[0] for call in calls if call.shape and self._is_tokens(call)}

        def is_map(call: LayerCall) -> bool:
            shape, layer = call.shape or (), call.place.layer
            layer = layer.layer if isinstance(layer, layers.TimeDistributed) else layer
            spatial = shape[1:] if self._channels_first(call) else shape[:-1]
            if (
                not 1 <= len(spatial) <= 3
                or math.prod(spatial) < 2
                or isinstance(layer, (keras.Model, layers.Reshape, layers.Permute, *_PASSIVE))
            ):
                return False
            if self._is_tokens(call):
                return not isinstance(layer, _PROJECTIONS) and self._grid(call) is not None
            # Attention has tensors of these ranks too, with an axis for the tokens.
            return not (len(spatial) > 1 and max(spatial) in counts and self._follows_tokens(call))

        return list(filter(is_map, calls))

    def _follows_tokens(self, call: LayerCall) -> bool:
        earlier = self._calls[: self._calls.index(call)]
        return any(
            self._is_tokens(each) and each.shape and each.shape[0] in (call.shape or ())[:-1]
            for each in earlier
        )

    def _is_tokens(self, call: LayerCall) -> bool:
        return self._has_images and len(call.shape or ()) == 2

    def _channels_first(self, call: LayerCall) -> bool:
        if self._is_tokens(call):
            return False
        own = vars(call.place.layer).get("data_format")
        return own == "channels_first" if own else channel_axis(self._query.model) == 0

    def _influence(self, calls: list[LayerCall]) -> dict[str, np.ndarray | None]:
        """For each call, how far the output depends on each place of its first axis."""
        names = tuple(call.name for call in calls)
        function = self._query.function_for(dataclasses.replace(self._selection, wrt=names))

        def compute(x: Structure) -> Structure:
            point, run = function.open(x)

            def forward(value: Structure) -> tuple[Tensor, None]:
                y, head = function.pick(run(value))
                return y if head.logits is None else head.logits, None

            linearized = Linearization(forward, point, half=uses_dtype(function.model, "float16"))
            sizes = [
                ops.sum(ops.abs(g), (0, *range(2, len(g.shape))))
                for g in linearized.pull([ramp(linearized.y)])
            ]
            return linearized.like_x(sizes, drop_unconnected=True)

        return on_sample(self._query, compute, moved=True)[1]

    @functools.cached_property
    def _constant_tokens(self) -> dict[int, np.ndarray]:
        """By the number of tokens, which are the same for every image when they first appear."""
        firsts = {
            call.shape[0]: call.name
            for call in reversed(self._calls)
            if call.shape and self._is_tokens(call)
        }
        function = self._query.function_for(Selection(wrt=tuple(firsts.values())))
        values = on_sample(self._query, lambda x: function.open(x)[0], moved=True)[1]
        return {
            count: (values[name][0] == values[name][-1]).all(axis=-1)
            for count, name in firsts.items()
        }

    def _grid(self, call: LayerCall) -> np.ndarray | None:
        count = (call.shape or (0,))[0]
        earlier = [
            each
            for each in self._calls[: self._calls.index(call)]
            if len(each.shape or ()) > 2 and not self._follows_tokens(each)
        ]
        outlines = [
            (each.shape or ())[1:] if self._channels_first(each) else (each.shape or ())[:-1]
            for each in earlier[-1:]
        ]
        images = [
            shape[1:] if channel_axis(self._query.model) == 0 else shape[:-1]
            for shape in self._inputs
            if len(shape) > 2
        ]
        patches = np.flatnonzero(~self._constant_tokens[count])
        options = [
            patches,
            *(np.arange(extra, count) for extra in range(min(_MAX_EXTRA_TOKENS, count))),
        ]
        for positions, outline in itertools.product(options, outlines + images):
            scale = (len(positions) / math.prod(outline)) ** (1 / len(outline))
            shape = [round(size * scale) for size in outline]
            if 1 < math.prod(shape) == len(positions) and all(
                abs(size * scale - n) < 1e-6 for size, n in zip(outline, shape)
            ):
                return positions.reshape(shape)
        return None

    def _describe(self, call: LayerCall) -> FeatureMap:
        grid = self._grid(call) if self._is_tokens(call) else None
        if (
            grid is None
            and self._is_tokens(call)
            and not any(len(shape) in (1, 2) for shape in self._inputs)
        ):
            raise ValueError(
                f"The {(call.shape or (0,))[0]} tokens of '{call.name}' do not form a grid over "
                "the image. Name a layer that gives a feature map, or the patches, with `wrt`."
            )
        by_frame = call.place.repeated_by is not None
        names = (
            tuple(each.name for each in self._calls if each.place is call.place)
            if by_frame
            else (call.name,)
        )
        rank = (len(call.shape or ()) - 1 if grid is None else grid.ndim) + by_frame
        first = self._channels_first(call)
        source = self._source(call, rank)
        shape = self._inputs[source]
        leading = first or (grid is not None and channel_axis(self._query.model) == 0)
        spatial = [
            axis
            for axis in range(len(shape))
            if len(shape) == rank or axis != (int(by_frame) if leading else len(shape) - 1)
        ]
        return FeatureMap(
            names, first, source, tuple(axis + 1 for axis in spatial[-rank:]), by_frame, grid
        )

    def _source(self, call: LayerCall, rank: int) -> int:
        """The input that feeds the layer: one with channels, or else one without, as tokens."""
        fitting = [at for at, shape in enumerate(self._inputs) if len(shape) >= rank]
        if not fitting:
            raise ValueError(
                f"Grad-CAM resizes its map to an input with {rank} spatial axes, and there is "
                f"none. Reshape outside the model. Received: x={describe(self._query.source.first)}"
            )
        if len(fitting) > 1:
            fitting = self._feeding(call, fitting) or fitting
        return max(
            fitting, key=lambda at: (len(self._inputs[at]) == rank + 1, math.prod(self._inputs[at]))
        )

    def _feeding(self, call: LayerCall, positions: list[int]) -> list[int]:
        """Those of the inputs whose values the layer's output changes with."""
        function = self._query.function_for(Selection(wrt=call.name))

        def compute(x: Structure) -> list[Tensor]:
            leaves, before = tree.flatten(x), function.open(x)[0]
            changed = [replace_leaves(x, [at], [ops.flip(leaves[at], (0, 1))]) for at in positions]
            return [ops.any(function.open(each)[0] != before, keepdims=True) for each in changed]

        flags = on_sample(self._query, compute, moved=True)[1]
        return [at for at, flag in zip(positions, flags) if flag.any()]
