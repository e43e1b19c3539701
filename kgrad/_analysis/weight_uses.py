"""Which weights have a formula for each example's gradient.

A formula knows only the use of a weight in its own layer. So the layer must be exactly a stock one,
with settings that the formula covers, and nothing else may read the weight.
"""

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import keras
from keras import layers, tree

from kgrad._backend import Tensor, native
from kgrad._backend.keras_scopes import Scope
from kgrad._core.passes import Tap, tracing
from kgrad._core.plain_layers import without_remat
from kgrad._core.state import isolated
from kgrad._core.structures import distinct
from kgrad._core.taps import tapped
from kgrad._core.types import Shape
from kgrad._structure.chains import is_untouched
from kgrad._structure.layer_tree import all_layers, is_plain_dense, layer_sites

CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
NORMALIZATIONS = (layers.LayerNormalization, layers.BatchNormalization)
#: Called with a layer, its input, and what it computes before any activation. It returns the value
#: to go on with.
Visitor: TypeAlias = Callable[[keras.Layer, Tensor, Tensor], Tensor]


class WeightUses(NamedTuple):
    #: By the id of each weight that has a formula, its layer.
    owners: dict[int, keras.Layer]
    #: Each call of those layers in order, with the shape of what it computes before its activation.
    calls: list[tuple[keras.Layer, Shape]]


class _ReadCounter(Scope):
    """Notes for each variable which layers' own code read it. `None` stands for any other code."""

    def __init__(self) -> None:
        super().__init__()
        self.inside: list[keras.Layer | None] = [None]
        self.readers: dict[int, set[keras.Layer | None]] = collections.defaultdict(set)

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        self.readers[id(variable)].add(self.inside[-1])
        return super().get_current_value(variable)


def weight_uses(model: keras.Layer, forward: Callable[[], object], rows: int) -> WeightUses:
    """Count the reads of each weight in `forward()`, a pass over that many rows."""
    in_loops = {
        site.layer
        for site in layer_sites(model)
        if not isinstance(site.repeated_by, layers.TimeDistributed | None)
    }
    candidates = [e for e in distinct(all_layers(model)) if _has_formula(e) and e not in in_loops]
    calls, unfit, outside = [], set(), native.current_trace()

    def note(layer: keras.Layer, x: Tensor, z: Tensor) -> Tensor:
        calls.append((layer, tuple(z.shape)))
        if native.current_trace() is not outside or not _fits(layer, x, z, rows):
            unfit.add(layer)
        return z

    counter = _ReadCounter()
    with isolated(), counter, tracing() as trace, visiting(model, candidates, note, counter.inside):
        forward()
    # A model that takes derivatives uses its kernels backward too, without reading them again.
    fit = [] if trace.has_derivatives else [layer for layer in candidates if layer not in unfit]
    owners = {
        id(weight): layer
        for layer in fit
        for weight in _covered_weights(layer)
        if counter.readers[id(weight)] == {layer}
    }
    return WeightUses(owners, [call for call in calls if call[0] in owners.values()])


@contextlib.contextmanager
def visiting(
    model: keras.Layer,
    owners: Iterable[keras.Layer],
    visit: Visitor,
    inside: list[keras.Layer | None],
) -> Iterator[None]:
    """Show each call of the `owners` to `visit`. The last of `inside` is the one running."""
    inputs: list[Tensor] = []

    def within(layer: keras.Layer | None, call: Callable[..., Tensor], *args: Tensor) -> Tensor:
        inside.append(layer)
        inputs.append(args[0])
        result = call(*args)
        del inside[-1], inputs[-1]
        return result

    def around_call(layer: keras.Layer, call: Callable[..., Tensor], args: Any) -> Tensor:
        result = within(layer, call, *args)
        return result if hasattr(layer, "activation") else visit(layer, args[0], result)

    def around_activation(layer: keras.Layer, call: Callable[..., Tensor], args: Any) -> Tensor:
        # An activation may be the user's own code, and that code may also call it elsewhere.
        z = visit(layer, inputs[-1], args[0]) if inside[-1] is layer else args[0]
        return within(None, call, z)

    hooks = {"call": around_call, "activation": around_activation}
    taps = [
        Tap(layer, name, functools.partial(hook, layer), around=True)
        for layer in owners
        for name, hook in hooks.items()
        if hasattr(layer, name)
    ]
    with without_remat(all_layers(model)), tapped(taps):
        yield


def contracted_axes(equation: str) -> int:
    """How many of the kernel's first axes meet the input's last; 0 if it is no such product."""
    x, kernel, y = re.split(",|->", equation)
    count = len(set(x) & set(kernel))
    return count if count and x.endswith(kernel[:count]) and y == x[:-count] + kernel[count:] else 0


def _has_formula(layer: keras.Layer) -> bool:
    kind = type(layer)
    if not is_untouched(layer) or getattr(layer, "data_format", "channels_last") != "channels_last":
        return False
    if kind is layers.EinsumDense:
        return callable(layer.activation) and contracted_axes(layer.equation) > 0
    if is_plain_dense(layer) or kind in DEPTHWISE or (kind in CONVOLUTIONS and layer.groups == 1):
        return callable(layer.activation)
    return kind in (*NORMALIZATIONS, layers.Embedding)


def _covered_weights(layer: keras.Layer) -> list[keras.Variable]:
    names = ("kernel", "bias", "gamma", "beta", "embeddings")
    return [
        each for name in names if isinstance(each := getattr(layer, name, None), keras.Variable)
    ]


def _fits(layer: keras.Layer, x: Tensor, z: Tensor, rows: int) -> bool:
    """Whether this call has the rows first, and its bias or scale lies along the last axes."""
    rank = len(z.shape)
    if rank < 2 or z.shape[0] != rows or tuple(x.shape[:1]) != (rows,):
        return False
    if type(layer) in NORMALIZATIONS:
        axes = [axis % rank for axis in tree.flatten(layer.axis)]
        return 0 not in axes and axes == list(range(rank - len(axes), rank))
    bias = () if getattr(layer, "bias", None) is None else tuple(layer.bias.shape)
    return len(bias) < rank and tuple(z.shape[rank - len(bias) :]) == bias
