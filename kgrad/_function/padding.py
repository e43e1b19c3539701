"""Keep the steps that `Masking` leaves out at the data masked at all the points around it."""

import collections
import functools
from collections.abc import Callable, Sequence

import keras
from keras import ops

from kgrad._backend import Tensor, native
from kgrad._core.masks import get_mask, with_mask
from kgrad._core.passes import Tap
from kgrad._core.state import isolated
from kgrad._core.taps import call_tap, tapped
from kgrad._core.tensors import tile_rows
from kgrad._core.types import Structure
from kgrad._function.model_function import ModelFunction
from kgrad._structure.layer_tree import layer_sites


class Padding:
    """The masks that the model's `Masking` layers make of the batch `x`."""

    def __init__(self, function: ModelFunction, x: Structure) -> None:
        sites = [site for site in layer_sites(function.model) if site.repeated_by is None]
        layers = [site.layer for site in sites if type(site.layer) is keras.layers.Masking]
        #: By layer, the mask of each call, or `None` for one inside a loop or a branch.
        self._masks: dict[keras.Layer, list[Tensor | None]] = {layer: [] for layer in layers}
        outside = native.current_trace()

        def note(layer: keras.Layer, _: Tensor, result: Tensor) -> Tensor:
            is_reachable = native.current_trace() is outside
            self._masks[layer].append(get_mask(result) if is_reachable else None)
            return result

        if layers:
            taps = [call_tap(layer, functools.partial(note, layer)) for layer in layers]
            with isolated(), tapped(taps):
                function.run(x)

    def taps(self, copies: int) -> list[Tap]:
        """For one pass of that many copies of the batch."""
        calls: collections.Counter[keras.Layer] = collections.Counter()

        def apply(
            layer: keras.Layer, call: Callable[..., Tensor], args: Sequence[Tensor]
        ) -> Tensor:
            # The search for a detour through NumPy may run the pass again.
            mask = tile_rows(self._masks[layer][calls[layer] % len(self._masks[layer])], copies)
            calls[layer] += 1
            if mask is None:
                return call(*args)
            return with_mask(args[0] * ops.cast(mask[..., None], args[0].dtype), mask)

        hooks = ((layer, functools.partial(apply, layer)) for layer in self._masks)
        return [call_tap(layer, hook)._replace(around=True) for layer, hook in hooks]
