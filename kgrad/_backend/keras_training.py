"""The undocumented parts of `fit` that a step of one's own needs. `tests/trainers` pins them."""

import contextlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from kgrad._backend.keras_scopes import in_own_scope, store_values
from kgrad._backend.patches import Patches
from kgrad._backend.private_names import private
from kgrad._backend.shared_setting import replaced

#: The method by which TensorFlow's optimizers add up the replicas' gradients.
REPLICA_SUM = "_all_reduce_sum_gradients"
#: By their number, the lists that `fit`, `evaluate` and `predict` carry on JAX.
_CARRIED = {
    4: ("trainable", "non_trainable", "optimizer", "metrics"),
    3: ("trainable", "non_trainable", "metrics"),
    2: ("trainable", "non_trainable"),
}


class KeepsOwnWeights:
    """A model whose steps are made by `Stepping.guarded`, so that it never lends its weights."""


class PreparedModel(keras.Model):
    """A model that builds itself from the data, where Keras would call it on symbolic tensors."""

    def _prepare_steps(self, epochs: Any, batch: Any) -> None:
        """Comes before any callback, with either the iterator of `fit` or one batch."""
        raise NotImplementedError

    def _mark_built(self) -> None:
        self.built = True
        self._post_build()  # This tells torch of the new parameters.

    def _symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        self._prepare_steps(iterator, data_batch)

    _maybe_symbolic_build = _symbolic_build


def _deferred(original: Any, variable: Any, initializer: Any, *args: Any, **kwargs: Any) -> None:
    if args or not isinstance(initializer, int | float | list | np.ndarray | np.generic):
        return original(variable, initializer, *args, **kwargs)
    like = keras.ops.convert_to_tensor(initializer, kwargs.get("dtype"))
    settings = {**kwargs, "shape": tuple(like.shape), "dtype": like.dtype}
    original(variable, lambda _, dtype: keras.ops.convert_to_tensor(initializer, dtype), **settings)


#: Lets `Variable(1.0)`, as in `Nadam`, be made in a stateless scope, which wants an initializer.
deferring_variables = Patches({(keras.Variable, "__init__"): _deferred})


def with_portable_optimizers(config: Any) -> Any:
    """On torch, Keras saves an optimizer as torch's own class, which fails on other back ends."""
    if not isinstance(config, dict):
        return config
    if ".backend.torch.optimizers." in str(config.get("module")):
        config = {**config, "module": "keras.optimizers", "registered_name": None}
    return {key: with_portable_optimizers(value) for key, value in config.items()}


def replica_scaling() -> list[tuple[Any, str]]:
    """The functions that divide a loss by TensorFlow's number of replicas, and undo that."""
    module, names = keras.Loss.__module__, ("scale", "unscale")
    places = [(sys.modules[module], f"{name}_loss_for_distribution") for name in names]
    for _, name in places:
        private(module, name, "run a step of one's own")
    return places


def batch_specs(epochs: Any) -> Any:
    """The specs of the batches that an iterator of TensorFlow's `fit` gives."""
    return epochs._distributed_dataset.element_spec


def weights_known_to(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The weights that it was built with."""
    return list(optimizer._trainable_variables)


def innermost_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Those that do the work: inside loss scaling, a `MultiOptimizer` or a trainer's group."""
    inner = getattr(optimizer, "inner_optimizer", None)
    parts = getattr(optimizer, "optimizers", None) if inner is None else [inner]
    return [optimizer] if parts is None else [o for p in parts for o in innermost_optimizers(p)]


def moving_averages(optimizer: keras.Optimizer) -> list[tuple[keras.Variable, keras.Variable]]:
    """Each weight with its average, if the optimizer has `use_ema`."""
    if not (optimizer.use_ema and optimizer.built):
        return []
    pairs = zip(optimizer._trainable_variables, optimizer._model_variables_moving_average)
    return [(weight, average) for weight, average in pairs if average is not None]


def clear_losses(layer: keras.Layer) -> None:
    layer._clear_losses()


def carried(model: keras.Model, state: Sequence[Any]) -> list[list[keras.Variable]]:
    """The variables whose values are in `state`, as JAX's `train_step` or `test_step` gets it."""
    return [
        model.optimizer.variables if kind == "optimizer" else getattr(model, f"{kind}_variables")
        for kind in _CARRIED[len(state)]
    ]


def take_back(model: keras.Model, state: Sequence[Any]) -> None:
    """Put `state` into the variables, which JAX's `fit` empties or leaves with used-up arrays."""
    if any(state) and not in_own_scope():  # In a scope, `state` holds only copies.
        for variables, values in zip(carried(model, state), state):
            store_values(variables, values)


def laid_out_with(
    model: keras.Model, variables: Sequence[keras.Variable]
) -> contextlib.AbstractContextManager[None]:
    """A context in which JAX's step is made for these `variables` after those of the metrics."""
    original = model._get_state_sharding_spec

    def layouts() -> Any:
        *others, of_metrics = original()
        return (*others, [*of_metrics, *(variable.value.sharding for variable in variables)])

    return replaced(model, "_get_state_sharding_spec", layouts)


def single_executions(state: Sequence[Any], batches: Iterator[Any]) -> list[Iterator[Any]]:
    """Split the next call of JAX's `train_function` into calls that each use `state` up once.

    The batches at the end of an epoch come as a list, which Keras runs one by one. It joins their
    outputs in `predict`, so there they stay together.
    """
    first = next(batches)
    if type(first).__name__ == "PartialBatchList" and len(state) > 2:
        return [iter([type(first)([batch])]) for batch in first]
    return [itertools.chain([first], batches)]
