"""Grad-CAM (Selvaraju and others, 2017)."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import keras
import numpy as np
from keras import ops, tree

from kgrad._attributions.attribution import Attribution
from kgrad._attributions.explaining import Explanation
from kgrad._attributions.feature_maps import find_feature_map
from kgrad._backend import Tensor
from kgrad._core.linearization import Linearization
from kgrad._core.types import Data, Structure, TargetLike, Wrt
from kgrad._data.preprocessing import view_of
from kgrad._engine.batching import Batching
from kgrad._engine.loop import Batch, Step
from kgrad._engine.query import Query
from kgrad._function.model_function import ForwardPass
from kgrad._function.selection import Selection
from kgrad._function.targets import class_of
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
    query = ClassActivation(model, x, selection, batching)

    def kernel(batch: Batch) -> Structure:
        return query.coarse_maps(*query.open(batch.x), batch.indices)

    def over_input(step: Step) -> Structure:
        maps, classes = step.run()
        for axis, matrix in enumerate(query.resizers(maps, step.batch.x), 1):
            maps = np.moveaxis(np.moveaxis(maps, axis, -1) @ matrix.astype(maps.dtype), -1, axis)
        return maps, classes

    maps = map(over_input, query.steps("grad_cam", kernel, query.capacity(), edit=query.noting))
    size = math.prod(query.size_of(query.source.first))
    values, classes = query.collect("Grad-CAM map", maps, size)
    return Attribution(
        values, query, "Grad-CAM", is_map=True, classes=classes, source=query.features.source
    )


class ClassActivation(Explanation):
    """Its `wrt` is a feature map."""

    def __init__(
        self, model: keras.Layer, x: Data, selection: Selection, batching: Batching
    ) -> None:
        def with_layer(query: Query, selection: Selection) -> Selection:
            self.features = found = find_feature_map(query, selection)
            wrt = found.names if found.by_frame else found.names[0]
            return dataclasses.replace(selection, wrt=wrt)

        super().__init__(model, x, selection, batching, complete=with_layer)

    def coarse_maps(
        self, point: Structure, run: Callable[[Structure], ForwardPass], indices: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """At the size of the feature map, and the class of each. The arguments are `open`'s."""
        function, features = self.function, self.features

        def arranged(value: Structure) -> Tensor:
            return features.arrange(value if features.by_frame else {features.names[0]: value})

        def score(value: Structure) -> tuple[Tensor, Structure]:
            forward = run(value)
            y, head = function.pick(forward)
            chosen = function.target.choose(y, head, indices)
            maps = arranged(point if forward.point is None else forward.point)
            return function.target.scalar(y, chosen), (maps, class_of(y, head, chosen))

        linearized = Linearization(score, point, half=uses_dtype(self.model, "float16"))
        gradient = arranged(linearized.like_x(linearized.pull([ops.ones_like(linearized.y)])))
        weights = ops.mean(gradient, tuple(range(1, len(gradient.shape) - 1)), keepdims=True)
        maps, classes = linearized.aux
        return ops.relu(ops.sum(weights * maps, -1)), classes

    def size_of(self, x: Structure) -> list[int]:
        return [tree.flatten(x)[self.features.source].shape[axis] for axis in self.features.axes]

    def resizers(self, maps: Tensor, x: Structure) -> Iterator[np.ndarray]:
        """For each axis, the matrix that interpolates between cell centres; zero out of view."""
        size = self.size_of(x)
        for old, new, (start, extent) in zip(maps.shape[1:], size, view_of(self.model, size)):
            centres = (np.arange(new) + 0.5 - start) / extent
            at = np.clip(centres * old - 0.5, 0, old - 1)
            shares = np.maximum(1 - np.abs(at - np.arange(old)[:, None]), 0)
            yield shares * (np.abs(centres - 0.5) < 0.5)
