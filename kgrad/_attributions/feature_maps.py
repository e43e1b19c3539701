"""Which layer Grad-CAM looks at, and how its output lies over the input."""

import dataclasses
import functools
import itertools
import math

import keras
import numpy as np
from keras import layers, ops, tree

from kgrad._analysis.cache import Cache, remembered
from kgrad._analysis.verdicts import Until, Verdict
from kgrad._attributions.alignment import FeatureMap, aligned
from kgrad._attributions.layer_calls import LayerCall, layer_calls
from kgrad._attributions.views import may_crop_or_pad, with_views
from kgrad._backend import Tensor
from kgrad._backend.keras_internals import direct_sublayers
from kgrad._core.linearization import Linearization
from kgrad._core.structures import describe, replace_leaves
from kgrad._core.tensors import ramp
from kgrad._core.types import Structure
from kgrad._data.rows import count_rows
from kgrad._function.interception import require_call
from kgrad._function.model_function import ModelFunction
from kgrad._structure.layer_tree import channel_axis, uses_dtype
from kgrad._structure.sites import matching_sites

_PASSIVE = (
    *(layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D, layers.Dropout),
    *(layers.AveragePooling1D, layers.AveragePooling2D, layers.AveragePooling3D),
)
_PROJECTIONS = (layers.Dense, layers.EinsumDense)
_MAX_EXTRA_TOKENS = 16
_TRIED_AT_ONCE = 32


@remembered
def find_feature_map(function: ModelFunction) -> Verdict[FeatureMap]:
    """The layer that `wrt` names, or else the last feature map that the output depends on."""
    return _Search(function).result()


class _Search:
    def __init__(self, function: ModelFunction) -> None:
        self._function, self._analysis, self._model = function, function.analysis, function.model
        self._calls, self._channel_axis = layer_calls(self._analysis), channel_axis(self._model)
        leaves = tree.flatten(self._analysis.x)
        self._inputs = [() if leaf is None else leaf.shape[1:] for leaf in leaves]
        self._has_images = any(len(shape) > 2 for shape in self._inputs)
        # Keep the first call for each number of tokens, because attention has not mixed those yet.
        self._first_tokens = {e.shape[0]: e for e in reversed(self._calls) if self._is_tokens(e)}
        self._varying_tokens: dict[int, np.ndarray] = {}

    def result(self) -> Verdict[FeatureMap]:
        if self._function.wrt is not None:
            return Verdict(self._describe(self._named()), "`wrt` names it")
        candidates = self._candidates()
        if not candidates:
            raise ValueError(
                "Grad-CAM needs a convolution or a grid of patches, and model "
                f"'{self._model.name}' has none. Name a layer that gives a feature map with "
                "`wrt`, or use `integrated_gradients`."
            )
        last = candidates[-1]
        if not self._is_tokens(last) and self._at(last.site.path).shows_derivative(
            self._analysis.x
        ):
            return Verdict(self._describe(last), "the graph shows that the output depends on it")
        influence: dict[str, np.ndarray | None] = {}
        for end, call in reversed(list(enumerate(candidates, 1))):
            if call.site.path not in influence:
                influence |= self._influence(candidates[max(0, end - _TRIED_AT_ONCE) : end])
            if (moved := influence[call.site.path]) is None:
                continue
            if self._is_tokens(call):
                grid = self._grid(call)
                moved = np.zeros(0) if grid is None else moved[grid]
            # If only the class token of a last block is used, at most one of its positions has
            # influence.
            if np.count_nonzero(moved) > self._is_tokens(call):
                return Verdict(self._describe(call), "the output depended on it in a probe")
        connected = [call for call in candidates if influence[call.site.path] is not None]
        features = self._describe((connected or candidates)[-1])
        return Verdict(features, "no probe moved the output", Until.NEXT_CALL)

    def _named(self) -> LayerCall:
        model, wrt = self._model, self._function.wrt
        sites = matching_sites(model, wrt) if isinstance(wrt, str) else []
        if len(sites) == 1 and isinstance(sites[0].repeated_by, layers.TimeDistributed):
            wrt = f"{wrt}:0"
        function = self._at(wrt or ())
        site, *others = function.sites(self._analysis.x)
        calls = [call for call in self._calls if site.layer and call.site.layer is site.layer]
        if site.layer:
            require_call(site, len(calls))
        if others or not calls or not 2 <= len(calls[site.call or 0].shape) <= 4:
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
            if call.site.layer.weights and not direct_sublayers(call.site.layer)
        ]
        if not weighted:
            return []
        first, last = (calls[at].site.layer for at in (weighted[0], weighted[-1]))
        # If the output is itself a map, its last layer with weights gives class scores, not
        # features.
        is_dense = (
            first is not last and len(calls[weighted[-1]].shape) > 1 and len(calls[-1].shape) > 1
        )
        calls = calls[weighted[0] : weighted[-1] if is_dense else None]
        counts = {call.shape[0] for call in calls if self._is_tokens(call)}

        def is_map(call: LayerCall) -> bool:
            shape, layer = call.shape, call.site.layer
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
        return any(self._is_tokens(each) and each.shape[0] in call.shape[:-1] for each in earlier)

    def _is_tokens(self, call: LayerCall) -> bool:
        return self._has_images and len(call.shape) == 2

    def _channels_first(self, call: LayerCall) -> bool:
        if self._is_tokens(call):
            return False
        own = vars(call.site.layer).get("data_format")
        return own == "channels_first" if own else self._channel_axis == 0

    def _influence(self, calls: list[LayerCall]) -> dict[str, np.ndarray | None]:
        """For each call, how strongly the output depends on each position along its first axis."""
        names = tuple(call.site.path for call in calls)
        function = self._at(names)

        def compute(x: Structure) -> Structure:
            point = {e.site.path: ops.zeros((count_rows(x), *e.shape), "float32") for e in calls}
            run = function.guarded(functools.partial(function.shifted, x))

            def forward(value: Structure) -> tuple[Tensor, None]:
                y, head = function.pick(run(value))
                return y if head.logits is None else head.logits, None

            linearized = Linearization(forward, point, half=uses_dtype(function.model, "float16"))
            sizes = [
                ops.sum(ops.abs(g), (0, *range(2, len(g.shape))))
                for g in linearized.pull([ramp(linearized.y)])
            ]
            return linearized.like_x(sizes, drop_unconnected=True)

        return self._analysis.probe(compute, 1 if self._analysis.is_read else 2).value

    def _patches(self, count: int) -> np.ndarray:
        """The positions of the tokens that differ from image to image when they first appear."""
        if not self._varying_tokens:
            function = self._at(tuple(call.site.path for call in self._first_tokens.values()))
            values = self._analysis.probe(lambda x: function.open(x)[0], 2).value
            for size, call in self._first_tokens.items():
                tokens = values[call.site.path]
                self._varying_tokens[size] = np.flatnonzero((tokens[0] != tokens[-1]).any(axis=-1))
        return self._varying_tokens[count]

    def _at(self, wrt: str | tuple[str, ...]) -> ModelFunction:
        """The same function, opened at other layers. Nothing of it is cached."""
        selection = dataclasses.replace(self._function.selection, wrt=wrt)
        return self._function._replace(selection=selection, cache=Cache())

    def _grid(self, call: LayerCall) -> np.ndarray | None:
        count = call.shape[0]
        earlier = [
            each
            for each in self._calls[: self._calls.index(call)]
            if len(each.shape) > 2 and not self._follows_tokens(each)
        ]
        outlines = [
            each.shape[1:] if self._channels_first(each) else each.shape[:-1]
            for each in earlier[-1:]
        ]
        images = [
            shape[1:] if self._channel_axis == 0 else shape[:-1]
            for shape in self._inputs
            if len(shape) > 2
        ]
        patches = self._patches(count)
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
                f"The {call.shape[0]} tokens of '{call.site.path}' do not form a grid over "
                "the image. Name a layer that gives a feature map, or the patches, with `wrt`."
            )
        by_frame = call.site.repeated_by is not None
        frames = tuple(each.site.path for each in self._calls if each.site.layer is call.site.layer)
        rank = (len(call.shape) - 1 if grid is None else grid.ndim) + by_frame
        first = self._channels_first(call)
        source = self._source(call, rank)
        shape = self._inputs[source]
        leading = first or (grid is not None and self._channel_axis == 0)
        spatial = [
            axis
            for axis in range(len(shape))
            if len(shape) == rank or axis != (int(by_frame) if leading else len(shape) - 1)
        ]
        axes = tuple(axis + 1 for axis in spatial[-rank:])
        features = FeatureMap(frames if by_frame else call.site.path, first, source, axes)
        probed = features
        if grid is not None:
            features = features._replace(patches=tuple(grid.ravel().tolist()), grid=grid.shape)
            earliest = self._first_tokens[call.shape[0]].site.path
            probed = features if by_frame else features._replace(wrt=earliest)
        function = self._at(probed.wrt)
        features = aligned(self._analysis, features, lambda x: probed.arrange(function.open(x)[0]))
        earlier = self._calls[: self._calls.index(call) + 1]
        if not may_crop_or_pad(self._function, earlier):
            return features
        maps = [each for each in earlier if len(each.shape) == rank + 1 and not by_frame]
        maps = [each for each in maps if not self._is_tokens(each) and not each.site.repeated_by]
        at_maps = self._at(tuple(each.site.path for each in maps))
        calls = [(each, self._channels_first(each)) for each in maps]
        return with_views(features, self._at(features.wrt), at_maps, calls)

    def _source(self, call: LayerCall, rank: int) -> int:
        """The input that feeds the layer. One with channels is preferred to one without."""
        fitting = [at for at, shape in enumerate(self._inputs) if len(shape) >= rank]
        if not fitting:
            raise ValueError(
                f"Grad-CAM resizes its map to an input with {rank} spatial axes, and there is "
                f"none. Reshape outside the model. Received: x={describe(self._analysis.x)}"
            )
        if len(fitting) > 1:
            fitting = self._feeding(call, fitting) or fitting
        return max(
            fitting, key=lambda at: (len(self._inputs[at]) == rank + 1, math.prod(self._inputs[at]))
        )

    def _feeding(self, call: LayerCall, positions: list[int]) -> list[int]:
        """The `positions` of the inputs on which the layer's output depends."""
        function = self._at(call.site.path)

        def compute(x: Structure) -> list[Tensor]:
            leaves, before = tree.flatten(x), function.open(x)[0]
            changed = [replace_leaves(x, [at], [ops.flip(leaves[at], (0, 1))]) for at in positions]
            return [ops.any(function.open(each)[0] != before, keepdims=True) for each in changed]

        flags = self._analysis.probe(compute, 2).value
        return [at for at, flag in zip(positions, flags) if flag.any()]
