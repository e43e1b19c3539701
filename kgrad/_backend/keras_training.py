"""The undocumented parts of `fit` that a step of one's own needs. `tests/trainers` pins them."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from kgrad._backend.shared_setting import Patches, replaced

_LOSSES = sys.modules[keras.Loss.__module__]
#: The functions by which, on TensorFlow, a loss is divided by the number of replicas and restored.
REPLICA_SCALING = [
    (_LOSSES, "scale_loss_for_distribution"),
    (_LOSSES, "unscale_loss_for_distribution"),
]
#: The method by which TensorFlow's optimizers add up the replicas' gradients.
REPLICA_SUM = "_all_reduce_sum_gradients"
#: By their number, the lists that `fit`, `evaluate` and `predict` carry on JAX.
_CARRIED = {
    4: ("trainable", "non_trainable", "optimizer", "metrics"),
    3: ("trainable", "non_trainable", "metrics"),
    2: ("trainable", "non_trainable"),
}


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


def batch_specs(epochs: Any) -> Any:
    """The specs of the batches that an iterator of TensorFlow's `fit` gives."""
    return epochs._distributed_dataset.element_spec


def clear_losses(layer: keras.Layer) -> None:
    layer._clear_losses()


def _noting_losses(original: Any, layer: keras.Layer) -> None:
    for notes in _noted.stack:
        notes.setdefault(id(layer), (layer, list(layer._losses), set(layer._loss_ids)))
    original(layer)


class _Noted(threading.local):
    def __init__(self) -> None:
        self.stack: list[dict[int, Any]] = []


_noted, _noting = _Noted(), Patches({(keras.Layer, "_clear_losses"): _noting_losses})


@contextlib.contextmanager
def restoring_losses() -> Iterator[None]:
    """Each call of a model clears its `losses`. After this context it has the earlier ones back."""
    _noted.stack.append({})
    try:
        with _noting.applied():
            yield
    finally:
        for layer, losses, ids in _noted.stack.pop().values():
            layer._losses[:] = losses
            layer._loss_ids.clear()
            layer._loss_ids.update(ids)


def carried(model: keras.Model, state: Sequence[Any]) -> list[list[keras.Variable]]:
    """The variables whose values are in `state`, as JAX's `train_step` or `test_step` gets it."""
    return [
        model.optimizer.variables if kind == "optimizer" else getattr(model, f"{kind}_variables")
        for kind in _CARRIED[len(state)]
    ]


def hand_back(model: keras.Model, state: Sequence[Any]) -> None:
    """Leave `state` where `jax_state_sync` finds it, which `fit` does only after a whole step."""
    names = (f"{kind}_variables" for kind in _CARRIED[len(state)])
    vars(model).update(_jax_state=dict(zip(names, state)), _jax_state_synced=False)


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
