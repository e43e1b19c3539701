"""Grad-CAM (Selvaraju and others, 2017)."""

import dataclasses
import math
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops, tree

from kgrad._attributions.attribution import Attribution
from kgrad._attributions.explaining import Explanation
from kgrad._attributions.feature_maps import FeatureMap, find_feature_map
from kgrad._backend import Tensor
from kgrad._core.linearization import Linearization
from kgrad._core.types import Data, Structure, TargetLike, Wrt
from kgrad._engine.batching import Batching
from kgrad._engine.loop import Batch, Step
from kgrad._engine.query import Query
from kgrad._models.layer_tree import uses_dtype
from kgrad._models.preprocessing import view_of
from kgrad._models.selection import Selection
from kgrad._models.targets import class_of


def grad_cam(
    model: keras.Model,
    x: Data,
    *,
    target: TargetLike = None,
    output: str | int | None = None,
    wrt: Wrt = None,
    logits: bool = False,
    preprocess: bool | None = None,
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
        wrt: The layer with the feature map: that of a convolution, a transformer's patches or a
            video's frames. By default the last one that the output depends on.
        target, output, logits, preprocess: What is differentiated, as in `kgrad.gradient`.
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
    selection = Selection.of(target, output, wrt, logits, preprocess, per_row=True)
    batching = Batching.of(batch_size, verbose, steps, jit_compile)
    found: list[FeatureMap] = []

    def with_layer(query: Query, selection: Selection) -> Selection:
        found.append(find_feature_map(query, selection))
        names = found[0].names
        return dataclasses.replace(selection, wrt=names if found[0].by_frame else names[0])

    query = Explanation(model, x, selection, batching, complete=with_layer)
    function, (features,) = query.function, found

    def arranged(value: Structure) -> Tensor:
        return features.arrange(value if features.by_frame else {features.names[0]: value})

    def kernel(batch: Batch) -> Structure:
        point, run = query.open(batch.x)

        def score(value: Structure) -> tuple[Tensor, Structure]:
            forward = run(value)
            y, head = function.pick(forward)
            chosen = function.target.choose(y, head, batch.indices)
            maps = arranged(point if forward.point is None else forward.point)
            return function.target.scalar(y, chosen), (maps, class_of(y, head, chosen))

        linearized = Linearization(score, point, half=uses_dtype(query.model, "float16"))
        gradient = arranged(linearized.like_x(linearized.pull([ops.ones_like(linearized.y)])))
        weights = ops.mean(gradient, tuple(range(1, len(gradient.shape) - 1)), keepdims=True)
        maps, classes = linearized.aux
        return ops.relu(ops.sum(weights * maps, -1)), classes

    def size_of(x: Structure) -> list[int]:
        return [tree.flatten(x)[features.source].shape[axis] for axis in features.axes]

    def over_input(step: Step) -> Structure:
        (maps, classes), size = step.run(), size_of(step.batch.x)
        return _resize(maps, size, view_of(query.model, size)), classes

    maps = map(over_input, query.steps("grad_cam", kernel, query.capacity(), edit=query.noting))
    values, classes = query.collect("Grad-CAM map", maps, math.prod(size_of(query.source.first)))
    return Attribution(
        values, query, "Grad-CAM", is_map=True, classes=classes, source=features.source
    )


def _resize(maps: np.ndarray, size: Sequence[int], view: list[tuple[float, float]]) -> np.ndarray:
    """Linear interpolation between cell centres, and zero outside the `view`."""
    for axis, (length, (start, extent)) in enumerate(zip(size, view), 1):
        old, centres = maps.shape[axis], (np.arange(length) + 0.5 - start) / extent
        at = np.clip(centres * old - 0.5, 0, old - 1)
        shares = np.maximum(1 - np.abs(at - np.arange(old)[:, None]), 0) * (
            np.abs(centres - 0.5) < 0.5
        )
        maps = np.moveaxis(np.moveaxis(maps, axis, -1) @ shares.astype(maps.dtype), -1, axis)
    return maps
