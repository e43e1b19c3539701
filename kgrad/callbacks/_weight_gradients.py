"""The gradient of a model's compiled loss with respect to its weights."""

import contextlib
import inspect
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kgrad._analysis.data import count_rows
from kgrad._backend import Tensor, native
from kgrad._models.function import trains_in_fit
from kgrad._models.inputs import as_tensors
from kgrad._models.layer_tree import uses_dtype
from kgrad._models.state import isolated
from kgrad._models.tensors import replace_leaves
from kgrad.ops._linearization import Linearization


class WeightGradients:
    """Computes what a training step would, and throws its side effects away."""

    def __init__(self, model: keras.Model) -> None:
        self._program = native.program(jit=bool(model.jit_compile))
        #: The trainable weights in the order in which the forward pass first uses them.
        self.weights: list[keras.Variable] = list(model.trainable_weights)
        #: The ids of those that have no path to the loss.
        self.unreached: set[int] = set()

    def __call__(self, model: keras.Model, batches: Iterable[Any]) -> dict[int, np.ndarray]:
        """The mean over `(x, y, sample_weight)` batches, by id of the weight."""
        weights, totals, rows = model.trainable_weights, [0.0] * len(model.trainable_weights), 0
        for batch in batches:
            count = count_rows(batch[0])
            gradients = self._of_batch(model, batch)
            totals = [total + count * gradient for total, gradient in zip(totals, gradients)]
            rows += count
        return {id(weight): np.asarray(total) / rows for weight, total in zip(weights, totals)}

    def _of_batch(self, model: keras.Model, batch: Any) -> list[np.ndarray]:
        leaves = tree.flatten(batch)
        given = [position for position, leaf in enumerate(leaves) if leaf is not None]
        arrays = [leaves[position] for position in given]
        arrays = [a.astype(keras.config.floatx()) if a.dtype == "float64" else a for a in arrays]
        state = model.variables + model.metrics_variables
        results = self._program(
            lambda tensors: self._trace(model, *replace_leaves(batch, given, tensors)),
            state,
            arrays,
        )
        return [native.to_numpy(result).astype("float64") for result in results]

    def _trace(self, model: keras.Model, x: Any, y: Any, sample_weight: Any) -> list[Tensor]:
        weights = model.trainable_weights
        x = as_tensors(model, x, cast_integers=False)
        step = getattr(model, "_kgrad_step", contextlib.nullcontext)
        takes_mode = "training" in inspect.signature(model.compute_loss).parameters

        def loss(_: Any) -> tuple[Tensor, None]:
            # Weight regularizers read their weights from the innermost scope's own mapping.
            with isolated([(weight, weight.value) for weight in weights]) as scope, step():
                y_pred = model(x, training=trains_in_fit(model))
                order = {key: position for position, key in enumerate(scope.reads)}
                mode = {"training": True} if takes_mode else {}
                value = model.compute_loss(x, y, y_pred, sample_weight, **mode)
            self.weights = sorted(weights, key=lambda weight: order.get(id(weight), len(order)))
            return ops.sum(value) * native.replica_count(), None

        first = Linearization(loss, [], variables=weights, half=uses_dtype(model, "float16"))
        gradients = first.pull([ops.ones_like(first.y)])
        self.unreached = {id(w) for w, reached in zip(weights, first.connected) if not reached}
        return gradients
