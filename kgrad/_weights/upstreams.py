"""One backward pass that stops at every call of some layers."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence

import keras
from keras import layers, ops, tree

from kgrad._backend import Tensor, native
from kgrad._core.linearization import Linearization
from kgrad._core.passes import Tap
from kgrad._core.plain_layers import without_remat
from kgrad._core.state import isolated
from kgrad._core.taps import tapped
from kgrad._core.types import Shape, Structure
from kgrad._structure.layer_tree import all_layers, places
from kgrad._structure.sites import in_place_of
from kgrad._weights.formulas import Calls, point_of


def upstreams_at(
    model: keras.Layer, owners: Sequence[keras.Layer], values: Callable[[], Tensor], x: Structure
) -> dict[keras.Layer, Calls]:
    """The calls of those `owners` whose calls can all be reached, for the sum of `values()`."""
    rows = next(leaf.shape[0] for leaf in tree.flatten(x) if leaf is not None)
    looped = {
        p.layer
        for p in places(model)
        if not isinstance(p.repeated_by, layers.TimeDistributed | None)
    }
    owners = [layer for layer in owners if layer not in looped]
    order: list[tuple[keras.Layer, Shape]] = []
    inputs: dict[keras.Layer, list[Tensor]] = collections.defaultdict(list)
    lost: set[keras.Layer] = set()

    def run(offsets: Iterator[Tensor] | None) -> Tensor:
        outside = native.current_trace()

        def shifted(layer: keras.Layer, z: Tensor) -> Tensor:
            if offsets is None:
                order.append((layer, tuple(z.shape)))
                if native.current_trace() is not outside or z.shape[0] != rows:
                    lost.add(layer)
                return z
            return z if layer in lost else in_place_of(z, z + next(offsets))

        def around_call(
            layer: keras.Layer, call: Callable[..., Tensor], args: Sequence[Tensor]
        ) -> Tensor:
            if offsets is not None and layer not in lost:
                inputs[layer].append(args[0])
            return shifted(layer, call(*args)) if points[layer] == "call" else call(*args)

        def around_activation(
            layer: keras.Layer, call: Callable[..., Tensor], args: Sequence[Tensor]
        ) -> Tensor:
            return call(shifted(layer, args[0]))

        taps = [
            Tap(layer, "call", functools.partial(around_call, layer), around=True)
            for layer in owners
        ]
        taps += [
            Tap(layer, "activation", functools.partial(around_activation, layer), around=True)
            for layer in owners
            if points[layer] == "activation"
        ]
        with without_remat(all_layers(model)), tapped(taps):
            return values()

    points = {layer: point_of(layer) for layer in owners}
    with isolated():  # For the shapes. A compiler drops this pass.
        run(None)
    kept = [(layer, shape) for layer, shape in order if layer not in lost]
    if not kept:
        return {}
    reached = list(dict.fromkeys(layer for layer, _ in kept))
    linearized = Linearization(
        lambda offsets: (run(iter(offsets)), [inputs[layer] for layer in reached]),
        [ops.zeros(shape, "float32") for _, shape in kept],
    )
    upstreams = linearized.pull([ops.ones_like(linearized.y)])
    return {
        layer: list(zip(xs, (up for up, (owner, _) in zip(upstreams, kept) if owner is layer)))
        for layer, xs in zip(reached, linearized.aux)
    }
