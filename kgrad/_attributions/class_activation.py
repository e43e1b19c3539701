"""Grad-CAM (Selvaraju and others, 2017)."""

import keras
import numpy as np
from keras import layers, ops, tree

from kgrad._attributions.attribution import Attribution
from kgrad._core.structures import describe
from kgrad._core.tensors import at_least_float32
from kgrad._core.types import Data, Structure, TargetLike
from kgrad._engine.batching import Batching
from kgrad._engine.loop import Batch
from kgrad._engine.query import Query
from kgrad._models.layer_tree import Place, all_layers, places
from kgrad._models.selection import Selection
from kgrad._operators.table import derive

_CONVOLUTIONS = (
    *(layers.Conv1D, layers.Conv2D, layers.Conv3D),
    *(layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose),
    *(
        layers.SeparableConv1D,
        layers.SeparableConv2D,
        layers.DepthwiseConv1D,
        layers.DepthwiseConv2D,
    ),
)


def grad_cam(
    model: keras.Model,
    x: Data,
    *,
    target: TargetLike = None,
    output: str | int | None = None,
    wrt: str | None = None,
    logits: bool = False,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    jit_compile: str | bool = "auto",
) -> Attribution:
    """Where in each input the evidence for the target lies.

    The channels of a feature map are weighted by their mean gradient and summed. The positive part
    is resized linearly to the input, and not normalised.

    Args:
        model, x: A built model, and whatever `model.predict` takes.
        wrt: The layer with the feature map; by default the last convolution to run.
        target, output, logits: What is differentiated, as in `kgrad.gradient`.
        batch_size, verbose, steps, jit_compile: How the data is read, as in `kgrad.gradient`.

    Returns:
        An `Attribution` whose values are `(rows, *spatial)`.

    Raises:
        ValueError: If the model has no feature map, or `wrt` names something else.

    Examples:
        >>> convolution = keras.layers.Conv1D(1, 1, kernel_initializer="ones")
        >>> pool = keras.layers.GlobalAveragePooling1D()
        >>> model = keras.Sequential([keras.Input((2, 1)), convolution, pool])
        >>> kgrad.grad_cam(model, [[[4.0], [-4.0]]]).values.tolist()
        [[2.0, 0.0]]
    """
    selection = Selection.of(target, output, wrt, logits, per_row=True)
    batching = Batching.of(batch_size, verbose, steps, jit_compile)
    query = Query(model, x, selection, batching, default_wrt=_last_convolution)
    place, spec = query.function.inner_layer(query.source.first), query.survey.point
    if place is None or tree.is_nested(spec) or not 2 <= len(spec.shape) <= 4:
        raise ValueError(
            "`wrt` must name a layer whose output is one feature map, with channels and one to "
            f"three spatial axes. Received: wrt={wrt!r}, with {describe(spec)} for each example"
        )
    channels_first = _data_format(query, place) == "channels_first"
    rank = len(spec.shape) - 1
    spatial = tuple(range(1 + channels_first, 1 + channels_first + rank))
    size = _input_size(query.source.first, rank, channels_first)

    def kernel(batch: Batch) -> Structure:
        subject = query.at(batch)
        gradient = derive(subject, ["gradient"])["gradient"]
        weights = ops.mean(at_least_float32(gradient), spatial, keepdims=True)
        return ops.relu(ops.sum(weights * at_least_float32(subject.x), 1 if channels_first else -1))

    maps = (_resize(step.run(), size) for step in query.steps("grad_cam", kernel, query.capacity()))
    values = query.collect("Grad-CAM map", maps, int(np.prod(size)))
    return Attribution(values, query, "Grad-CAM", is_map=True)


def _last_convolution(model: keras.Layer, order: list[str]) -> str:
    convolutions = {
        place.path
        for place in places(model)
        if isinstance(place.layer, _CONVOLUTIONS) and place.repeated_by is None
    }
    for path in reversed(order):
        if path in convolutions:
            return path if "/" in path else f"{model.name}/{path}"
    raise ValueError(
        f"Grad-CAM needs a convolution, and model '{model.name}' runs none. Name a layer that "
        "gives a feature map with `wrt`, or use `integrated_gradients`."
    )


def _data_format(query: Query, place: Place) -> str:
    """That of the layer, else of any layer of the model that has one."""
    formats = (vars(layer).get("data_format") for layer in [place.layer, *all_layers(query.model)])
    return next(filter(None, formats), keras.config.image_data_format())


def _input_size(x: Data, rank: int, channels_first: bool) -> tuple[int, ...]:
    shapes = [leaf.shape[1:] for leaf in tree.flatten(x) if leaf is not None]
    # An input with channels, or else one without them, such as token ids.
    sizes = [s[1:] if channels_first else s[:-1] for s in shapes if len(s) == rank + 1]
    sizes = sizes or [shape for shape in shapes if len(shape) == rank]
    if not sizes:
        raise ValueError(
            f"Grad-CAM resizes its map to an input with {rank} spatial axes, and there is none. "
            f"Reshape outside the model. Received: x={describe(x)}"
        )
    return max(sizes, key=lambda size: np.prod(size))


def _resize(maps: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Linear interpolation between cell centres. Keras resizes in two dimensions only."""
    for axis, length in enumerate(size, 1):
        old = maps.shape[axis]
        at = np.clip((np.arange(length) + 0.5) * old / length - 0.5, 0, old - 1)
        below = at.astype(int)
        share = (at - below).astype(maps.dtype).reshape(-1, *[1] * (maps.ndim - axis - 1))
        lower, upper = maps.take(below, axis), maps.take(np.minimum(below + 1, old - 1), axis)
        maps = lower + share * (upper - lower)
    return maps
