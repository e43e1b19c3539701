"""Saving a trainer so that it loads built, with every optimizer and seed."""

import inspect
from typing import Any, Self

import keras
from keras import tree

from kgrad._backend.keras_internals import direct_sublayers, serialize_shared
from kgrad._backend.keras_training import with_portable_optimizers
from kgrad._core.seeds import SEED_PREFIX, load_seeds, save_seeds
from kgrad._core.types import Config
from kgrad._structure.layer_tree import has_own_build
from kgrad.trainers._fitting import Fitted
from kgrad.trainers._optimizers import OptimizerGroup

_HAS_OPTIMIZER = "has_optimizer_state"


class Saved(Fitted):
    def get_config(self) -> Config:
        """Unless a subclass has its own, the arguments of the constructor, networks included."""
        config = keras.Layer.get_config(self) if _has_own_config(self) else self._arguments()
        return dict(config)

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        def revived(value: Any) -> Any:
            is_nested = isinstance(value, dict | list)
            return keras.saving.deserialize_keras_object(value) if is_nested else value

        with keras.saving.custom_object_scope(custom_objects or {}):
            return cls(**{name: revived(value) for name, value in config.items()})

    def get_build_config(self) -> Config | None:
        return _build_configs(self, super().get_build_config()) if self.built else None

    def build_from_config(self, config: Config) -> None:
        if has_own_build(self) and config["own"]:
            super().build_from_config(config["own"])
        _build_sublayers(self, config)
        self._mark_built()

    def get_compile_config(self) -> Config:
        config = super().get_compile_config()
        if config and isinstance(self.optimizer, OptimizerGroup):
            config["optimizer"] = self.optimizer.get_config()
        return with_portable_optimizers(config)

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        save_seeds(self, store)
        if self.compiled and self.optimizer.built:
            store[_HAS_OPTIMIZER] = True

    def load_own_variables(self, store: Any) -> None:
        keys = list(store.keys())
        is_ours = {key: key == _HAS_OPTIMIZER or key.startswith(SEED_PREFIX) for key in keys}
        super().load_own_variables({key: store[key] for key in keys if not is_ours[key]})
        load_seeds(self, store)
        # Keras loads the optimizers next, and would skip those that are not built.
        if self.compiled and _HAS_OPTIMIZER in keys:
            self._build_optimizer()

    def _arguments(self) -> Config:
        args, kwargs = self._trainer_state.arguments
        signature = inspect.signature(self.__init__)  # type: ignore[misc]
        config: Config = {}
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            kind = signature.parameters[name].kind
            if kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY):
                raise NotImplementedError(
                    f"{type(self).__name__} was given arguments that have no name, so it needs a "
                    "`get_config` of its own."
                )
            config |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
        if any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
            config |= {"name": self.name, "trainable": self.trainable, "dtype": self.dtype_policy}
        return {name: _serialized(value) for name, value in config.items()}


def _has_own_config(model: keras.Model) -> bool:
    return type(model).get_config is not Saved.get_config


def _serialized(value: Any) -> Any:
    if any(isinstance(leaf, keras.Layer) for leaf in tree.flatten(value)):
        return tree.map_structure(
            lambda leaf: serialize_shared(leaf) if isinstance(leaf, keras.Layer) else leaf, value
        )
    return keras.saving.serialize_keras_object(value)


def _build_configs(layer: keras.Layer, own: Config | None) -> Config:
    """How each layer was built. Keras would call the model again to find out."""
    inner = [] if isinstance(layer, keras.Function | keras.Sequential) else direct_sublayers(layer)
    return {
        "own": own,
        "layers": [
            _build_configs(each, each.get_build_config()) if each.built else None for each in inner
        ],
    }


def _build_sublayers(layer: keras.Layer, config: Config) -> None:
    for child, found in zip(direct_sublayers(layer), config["layers"]):
        if found is None:
            continue
        if not child.built and has_own_build(child) and found["own"]:
            child.build_from_config(found["own"])
        _build_sublayers(child, found)
        child.built = True
