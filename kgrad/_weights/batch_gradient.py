"""The gradient in the weights that a step of `fit` would follow."""

import collections
import functools
from collections.abc import Iterable

import keras
import numpy as np
from keras import ops

from kgrad._analysis.integers import as_tensors
from kgrad._backend import Tensor, native
from kgrad._backend.interface import Tier
from kgrad._core.plain_layers import first_order
from kgrad._core.protocols import TakesSteps
from kgrad._core.state import isolated, run_program
from kgrad._core.types import Structure
from kgrad._data.arrays import narrowed
from kgrad._data.rows import count_rows
from kgrad._function.loss import total_loss
from kgrad._operators.weight_pass import WeightPass
from kgrad._structure.inputs import float_dtype
from kgrad._structure.layer_tree import uses_dtype


class BatchGradient:
    """Computes what a training step would, and throws its side effects away."""

    def __init__(self, model: keras.Model) -> None:
        self._program = native.program(Tier.of(model.jit_compile))
        #: The trainable weights in the order in which the forward pass first uses them.
        self.weights: list[keras.Variable] = list(model.trainable_weights)
        #: The ids of those that have no path to the loss.
        self.unreached: set[int] = set()

    @property
    def groups(self) -> list[list[keras.Variable]]:
        """The weights that were measured, in a list for each optimizer."""
        return [self.weights]

    def __call__(self, model: keras.Model, batches: Iterable[Structure]) -> dict[int, np.ndarray]:
        """The mean over `(x, y, sample_weight)` batches, by id of the weight."""
        weights, totals, rows = model.trainable_weights, [0.0] * len(model.trainable_weights), 0
        kernel, variables = (
            functools.partial(self._kernel, model),
            model.variables + model.metrics_variables,
        )
        for batch in batches:
            count = count_rows(batch)
            found = run_program(
                self._program, kernel, variables, narrowed(batch, float_dtype(model))
            )
            totals = [total + count * each.astype("float64") for total, each in zip(totals, found)]
            rows += count
        return {id(weight): np.asarray(total) / rows for weight, total in zip(weights, totals)}

    def _kernel(self, model: keras.Model, batch: Structure) -> list[Tensor]:
        weights = model.trainable_weights
        x = as_tensors(model, batch[0], differentiated=False)

        def loss() -> tuple[list[Tensor], None]:
            with isolated() as scope:
                value = total_loss(model, x, *batch[1:], training=True)
            order = {key: position for position, key in enumerate(scope.reads)}
            self.weights = sorted(weights, key=lambda weight: order.get(id(weight), len(order)))
            return [value], None

        with first_order():
            run = WeightPass(loss, weights, half=uses_dtype(model, "float16"), finds_detours=False)
        pairs = list(zip(weights, run.pull([ops.ones_like(run.y[0])], is_last=True)))
        self.unreached = {id(weight) for weight, gradient in pairs if gradient is None}
        return [
            ops.zeros(w.shape, w.dtype) if gradient is None else gradient for w, gradient in pairs
        ]


class StepGradient:
    """The same for a trainer with a step of its own, which is run eagerly for it."""

    def __init__(self) -> None:
        self.groups: list[list[keras.Variable]] = []
        self.unreached: set[int] = set()

    def __call__(self, model: TakesSteps, batches: Iterable[Structure]) -> dict[int, np.ndarray]:
        """For each weight, the mean over the batches in which its optimizer would step."""
        totals: dict[int, np.ndarray] = {}
        rows, reached, groups = collections.Counter[int](), set(), {}
        for batch in batches:
            count, data = count_rows(batch), keras.utils.pack_x_y_sample_weight(*batch)
            for pairs in model._handed_gradients(data):
                groups[tuple(id(weight) for weight, _ in pairs)] = [weight for weight, _ in pairs]
                for weight, gradient in pairs:
                    total = totals.setdefault(id(weight), np.zeros(weight.shape))
                    rows[id(weight)] += count
                    if gradient is not None:
                        total += count * gradient
                        reached.add(id(weight))
        self.groups, self.unreached = list(groups.values()), set(totals) - reached
        return {key: total / rows[key] for key, total in totals.items()}
