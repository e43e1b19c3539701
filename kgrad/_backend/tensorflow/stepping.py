"""Steps on TensorFlow, in a graph and on the replicas of a strategy."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from kgrad._backend.interface import Tensor
from kgrad._backend.keras_scopes import patch_scopes
from kgrad._backend.keras_training import (
    REPLICA_SUM,
    batch_specs,
    innermost_optimizers,
    replica_scaling,
)
from kgrad._backend.patches import Patches
from kgrad._backend.shared_setting import replaced, shared
from kgrad._backend.stepping import Arguments, Stepping
from kgrad._backend.tensorflow import scopes
from kgrad._backend.tensorflow.internals import flagged, of_one_replica, outside_replica

# Keras divides a loss object's mean by the number of replicas, and `ops.mean` does not.
_plain_means = Patches(lambda: dict.fromkeys(replica_scaling(), lambda _, value: value))


class TensorFlowStepping(Stepping):
    watches_variables = True

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def traces_steps(self, model: keras.Model) -> bool:
        return not model.run_eagerly

    def first_batch(self, model: keras.Model, epochs: Any) -> Any:
        if model.run_eagerly:
            return super().first_batch(model, epochs)
        # To draw a batch would move a shuffle on, and use up what a generator has prefetched.
        return tf.nest.map_structure(of_one_replica, batch_specs(epochs))

    def next_spec(self, arguments: Arguments) -> Any:
        spec = getattr(arguments[0], "element_spec", None)
        return None if spec is None else tf.nest.map_structure(of_one_replica, spec)

    def lend(self, value: Tensor) -> Tensor:
        return tf.convert_to_tensor(value)

    def creating(self, model: keras.Model) -> contextlib.AbstractContextManager[Any]:
        strategy = model.distribute_strategy
        is_current = strategy is tf.distribute.get_strategy()
        return contextlib.nullcontext() if is_current else strategy.scope()

    def on_replicas(self, model: keras.Model, action: Callable[[], object]) -> None:
        model.distribute_strategy.run(action)

    def run(
        self,
        model: keras.Model,
        step: Callable[[Any], dict[str, Tensor]],
        arguments: Sequence[Any],
        outside: Sequence[keras.Variable],
    ) -> Any:
        is_plain = model.run_eagerly and not tf.distribute.has_strategy()
        alone = outside_replica() if is_plain else contextlib.nullcontext()
        with _plain_means.applied(), flagged("averages_replicas"), alone:
            return step(*arguments)

    def replicas(self) -> int:
        context = tf.distribute.get_replica_context()
        return context.num_replicas_in_sync if context else 1

    def sum_over_replicas(self, tensors: list[Tensor]) -> list[Tensor]:
        return tf.distribute.get_replica_context().all_reduce("SUM", tensors)

    def can_drift(self, variable: keras.Variable) -> bool:
        return variable.aggregation == "none"

    def apply(
        self, optimizer: keras.Optimizer, gradients: list[Tensor], weights: list[keras.Variable]
    ) -> None:
        # Keras would add the replicas' gradients up again. Loss scaling does so on other threads.
        with contextlib.ExitStack() as stack:
            for inner in innermost_optimizers(optimizer):
                skipping = functools.partial(replaced, inner, REPLICA_SUM, list)
                stack.enter_context(shared((id(inner), REPLICA_SUM), skipping))
            optimizer.apply(gradients, weights)


patch_scopes(scopes.table)
STEPPING = TensorFlowStepping()
