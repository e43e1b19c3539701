"""Saving a trainer so that it loads built, with every optimizer and seed."""

import functools
from typing import Any, Self

import keras

from kgrad._backend.keras_internals import direct_sublayers
from kgrad._backend.keras_training import with_portable_optimizers
from kgrad._core.seeds import PREFIXES, load_seeds, save_seeds
from kgrad._core.types import Config
from kgrad._structure.layer_tree import has_own_build
from kgrad.trainers._constructor import config_of, from_config, noting_attributes
from kgrad.trainers._fitting import Fitted
from kgrad.trainers._optimizers import OptimizerGroup
from kgrad.trainers._state_tree import Tree, own_part, restore, state_tree

_HAS_OPTIMIZER, _KNOWN = "has_optimizer_state", "weights_of_optimizer_"


class Saved(Fitted):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in {"__init__", "build"} & set(vars(cls)):
            setattr(cls, name, noting_attributes(vars(cls)[name]))

    def get_config(self) -> Config:
        """Unless a subclass has its own: the constructor's arguments, and what changed since."""
        return dict(keras.Layer.get_config(self) if _has_own_config(self) else config_of(self))

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        with keras.saving.custom_object_scope(custom_objects or {}):
            return from_config(cls, config)

    @functools.wraps(keras.Model.save)
    def save(self, *args: Any, **kwargs: Any) -> Any:
        self.get_config()  # If this refuses inside Keras's method, an earlier file is lost.
        return super().save(*args, **kwargs)

    def get_state_tree(self, value_format: str = "backend_tensor") -> Tree:
        """As `keras.Model.get_state_tree`, without the metrics, which each epoch resets."""
        return state_tree(self, value_format, self._known_weights())

    def set_state_tree(self, state_tree: Tree) -> None:
        """As `keras.Model.set_state_tree`. It builds the optimizers that the tree has."""
        own = own_part(state_tree)
        has_optimizers = state_tree.get("optimizer_variables") and (own.get("known") or not own)
        if self.compiled and self.built and has_optimizers:
            self._build_optimizer(own.get("known"))
        restore(self, state_tree) if own else super().set_state_tree(state_tree)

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
            for number, flags in self._known_weights().items():
                store[_KNOWN + number] = flags

    def load_own_variables(self, store: Any) -> None:
        keys = list(store.keys())
        is_ours = {
            key: key == _HAS_OPTIMIZER or key.startswith((*PREFIXES, _KNOWN)) for key in keys
        }
        super().load_own_variables({key: store[key] for key in keys if not is_ours[key]})
        load_seeds(self, store)
        # Keras loads the optimizers next, and would skip those that are not built.
        if self.compiled and _HAS_OPTIMIZER in keys:
            self._build_optimizer({k.removeprefix(_KNOWN): store[k] for k in keys if _KNOWN in k})


def _has_own_config(model: keras.Model) -> bool:
    return not type(model).get_config.__module__.startswith("kgrad.")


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
