"""The meaning of `weights`."""

from typing import Any, TypeAlias

import keras

from kgrad._core.tensors import is_float
from kgrad._structure.layer_tree import weight_paths
from kgrad._structure.sites import matching_sites

#: Variables, layers, or the paths of either.
WeightsLike: TypeAlias = Any


def chosen_weights(model: keras.Layer, weights: WeightsLike) -> dict[str, keras.Variable]:
    """The weights by path, in the order of `trainable_weights`.

    A frozen weight is included only if it is named itself, and not through its layer.
    """
    paths = weight_paths(model)
    every = {paths[id(w)]: w for w in [*model.trainable_weights, *model.weights] if is_float(w)}
    asked = set()
    for item in (
        [model] if weights is None else weights if isinstance(weights, list | tuple) else [weights]
    ):
        if isinstance(item, str):
            found = (
                [every[item]]
                if item in every
                else [w for p in matching_sites(model, item) for w in p.layer.trainable_weights]
            )
        else:
            found = item.trainable_weights if isinstance(item, keras.Layer) else [item]
        if not found or not all(paths.get(id(weight)) in every for weight in found):
            raise ValueError(
                "`weights` must list float weights of the model, or layers that have trainable "
                f"ones, as objects or by path. It has {list(every)[:30]}. Received: {item!r:.200}"
            )
        asked |= set(map(id, found))
    if not asked:
        raise ValueError(f"`weights` must not be empty. Received: weights={weights!r}")
    return {path: weight for path, weight in every.items() if id(weight) in asked}
