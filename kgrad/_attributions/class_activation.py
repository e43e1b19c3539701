"""Grad-CAM (Selvaraju and others, 2017)."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

import keras
import numpy as np
from keras import ops

from kgrad._attributions.alignment import FeatureMap
from kgrad._attributions.attribution import Attribution
from kgrad._attributions.explaining import explanation_at
from kgrad._attributions.feature_maps import find_feature_map
from kgrad._attributions.text import TokenLog
from kgrad._backend import Tensor
from kgrad._core.linearization import Linearization
from kgrad._core.types import Data, Structure, TargetLike, Wrt
from kgrad._data.preprocessing import view_of
from kgrad._engine.loop import Kernel, Step, steps_of
from kgrad._engine.preparing import read_data
from kgrad._engine.query import Batch, Query
from kgrad._engine.question import Batching, Question
from kgrad._engine.results import collect
from kgrad._engine.scheduling import outcomes
from kgrad._function.model_function import ForwardPass, ModelFunction
from kgrad._function.selection import Selection
from kgrad._function.targets import Target, class_of
from kgrad._structure.layer_tree import uses_dtype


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
    query, features = prepare_grad_cam(Question(model, selection, batching), x)
    kernel, log = Kernel(_coarse_maps, (features,), is_one_pass=True), TokenLog(query)

    def over_input(step: Step, found: Structure) -> Structure:
        maps, classes = found
        for axis, matrix in enumerate(resizers(query.model, maps, features, step.batch.x), 1):
            maps = np.moveaxis(np.moveaxis(maps, axis, -1) @ matrix.astype(maps.dtype), -1, axis)
        return maps, classes

    batches = steps_of(query, kernel, query.capacity(), edit=log.note)
    maps = itertools.starmap(over_input, outcomes(batches, lambda step: step.start(kernel)))
    size = math.prod(features.size_in(query.source.first))
    values, classes = collect(query, "Grad-CAM map", maps, size)
    return Attribution(
        values, query, "Grad-CAM", is_map=True, classes=classes, source=features.source, log=log
    )


def prepare_grad_cam(question: Question, x: Data) -> tuple[Query, FeatureMap]:
    """The query whose `wrt` is a feature map, and how that map lies over the input."""
    source, analysis = read_data(question, x)
    selection = dataclasses.replace(question.selection, target=Target())
    features = find_feature_map(ModelFunction.of(question.model, analysis, selection)).value
    return explanation_at(question, source, analysis, features.wrt), features


def coarse_maps(
    function: ModelFunction,
    features: FeatureMap,
    opened: tuple[Structure, Callable[[Structure], ForwardPass]],
    indices: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The maps at the size of the feature map, and the class that each explains."""
    point, run = opened

    def score(value: Structure) -> tuple[Tensor, Structure]:
        forward = run(value)
        y, head = function.pick(forward)
        chosen = function.target.choose(y, head, indices)
        maps = features.arrange(point if forward.point is None else forward.point)
        return function.target.scalar(y, chosen), (maps, class_of(y, head, chosen))

    linearized = Linearization(score, point, half=uses_dtype(function.model, "float16"))
    gradient = features.arrange(linearized.like_x(linearized.pull([ops.ones_like(linearized.y)])))
    weights = ops.mean(gradient, tuple(range(1, len(gradient.shape) - 1)), keepdims=True)
    maps, classes = linearized.aux
    return ops.relu(ops.sum(weights * maps, -1)), classes


def resizers(
    model: keras.Layer, maps: Tensor, features: FeatureMap, x: Structure
) -> Iterator[np.ndarray]:
    """For each axis, the matrix that interpolates between cell centres, and is zero out of view."""
    size = features.size_in(x)
    if features.views and tuple(size) != features.viewed:
        raise ValueError(
            "Behind a crop or padding, Grad-CAM takes one size of input in each call. Received the "
            f"sizes {list(features.viewed)} and {size}."
        )
    views = features.views or view_of(model, size)
    for old, new, (start, extent) in zip(maps.shape[1:], size, views):
        centres = (np.arange(new) + 0.5 - start) / extent
        at = np.clip(centres * old - 0.5, 0, old - 1)
        shares = np.maximum(1 - np.abs(at - np.arange(old)[:, None]), 0)
        yield shares * (np.abs(centres - 0.5) < 0.5)


def _coarse_maps(query: Query, batch: Batch, features: FeatureMap) -> Structure:
    return coarse_maps(query.function, features, query.open(batch.x), batch.indices)
