"""A model with its forward pass as it is, and another backward pass."""

import types
from collections.abc import Mapping
from typing import Any, Self

import keras
from keras import tree

from kgrad._analysis.cache import cache_of
from kgrad._analysis.dry_runs import ensure_built
from kgrad._backend import native
from kgrad._backend.keras_internals import serialize_shared
from kgrad._core.calling import call_model, trains_in_fit
from kgrad._core.passes import Tap
from kgrad._core.plain_layers import unfused, without_remat
from kgrad._core.protocols import Adds, Readable
from kgrad._core.structures import floats_of
from kgrad._core.taps import tapped
from kgrad._core.types import Config, Structure
from kgrad._data.preprocessing import for_inputs
from kgrad._function.wrapper import Wrapper
from kgrad._rules.hooks import NAMED_RULES, Override
from kgrad._rules.overriding import (
    ClassName,
    LayerKey,
    taps_by_activation,
    taps_by_layer,
)
from kgrad._settings.configs import deserialize_settings, serialize_setting
from kgrad._structure.inputs import declared_inputs
from kgrad._structure.layer_tree import all_layers, unwrap
from kgrad._structure.tasks import preprocessor_of


@keras.saving.register_keras_serializable(package="kgrad")
class Overridden(Wrapper, Readable):
    """`model`, with the input gradients of some layers or activations replaced.

    Use it for guided backpropagation, or to train a stock layer with a surrogate gradient.

    It shares the weights of `model`, which keep their own gradients. `model` itself is unchanged.
    A rule is `rule(upstream, inputs, outputs)` and returns the gradient of `inputs`, which is the
    layer's positional argument, or a tuple of several. For a ReLU it may also be "guided" or
    "deconvnet".

    Args:
        model: The model, which stays at hand as `.model`.
        by_layer: Rules by a layer's name, path or class.
        by_activation: Rules by a name such as "relu", whether that is a layer, a layer's argument
            or an op in a Functional graph.
        linear: `False` if one of the functions is not linear in its upstream.

    Raises:
        ValueError: If a key matches nothing.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.ReLU()])
        >>> through = kgrad.Overridden(model, by_activation={"relu": lambda u, x, y: u})
        >>> kgrad.gradient(through, [[-1.0, 1.0]]).tolist()
        [[1.0, 1.0]]
    """

    _adds = Adds.RULES

    def __init__(
        self,
        model: keras.Model,
        *,
        by_layer: Mapping[LayerKey, Override] | None = None,
        by_activation: Mapping[str, Override] | None = None,
        linear: bool = True,
        **kwargs: Any,
    ) -> None:
        if not isinstance(model, keras.Layer) or unwrap(model) is not model:
            raise TypeError(
                "`model` must be a Keras model. To train with penalties, put `Regularized` around "
                f"`Overridden`. Received: model={model!r}"
            )
        rules = _Rules(
            by_layer=_checked("by_layer", by_layer, (str, type, ClassName)),
            by_activation=_checked("by_activation", by_activation, (str,)),
        )
        super().__init__(model, **kwargs)
        self._rules, self.linear = rules, linear
        self.built = model.built
        if model.built:
            self._taps()

    @property
    def preprocessor(self) -> keras.Layer | None:
        """The preprocessor of the inner model, if that is a keras-hub task."""
        return preprocessor_of(self.model)

    def preprocess_samples(self, *data: Structure) -> Structure:
        return self.model.preprocess_samples(*data)

    def build(self, input_shape: Structure) -> None:
        # Build the model now. In its first call it would keep the sizes that Keras invents to infer
        # shapes.
        if isinstance(self.model, keras.Sequential) and not self.model.built:
            self.model.build(input_shape)

    @native.untraced
    def call(self, inputs: Structure, training: bool | None = None) -> Structure:
        model = self.model if floats_of(inputs) else for_inputs(self.model, inputs, None)
        training = bool(training) and trains_in_fit(self.model)
        # Until it is built, it may have no sublayers.
        ensure_built(self.model, lambda: call_model(model, inputs, False))
        # A fused kernel has no activation to reach, and `remat` would run again without the rules.
        layers = all_layers(self.model)
        with unfused(layers), without_remat(layers), tapped(self._taps()):
            return call_model(model, inputs, training)

    def export(self, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.export`, with the rules, and for the inputs that `model` declares."""
        if (declared := declared_inputs(self)) is not None and len(args) < 4:
            specs = tree.map_structure(
                lambda x: keras.InputSpec(x.dtype, (None, *x.shape[1:]), name=x.name), declared
            )
            kwargs = {"input_signature": [specs], **kwargs}
        super().export(*args, **kwargs)

    def get_build_config(self) -> Config | None:
        return {"built": True, **(self.model.get_build_config() or {})} if self.built else None

    def get_config(self) -> Config:
        def key_of(key: LayerKey) -> Config:
            if isinstance(key, str):
                return {"name": key}
            return {
                "class": key.name
                if isinstance(key, ClassName)
                else keras.saving.get_registered_name(key)
            }

        return {
            **super().get_config(),
            "model": serialize_shared(self.model),
            "by_layer": [
                {**key_of(key), "rule": serialize_setting(rule)}
                for key, rule in self._rules.by_layer.items()
            ],
            "by_activation": {
                key: serialize_setting(rule) for key, rule in self._rules.by_activation.items()
            },
            "linear": self.linear,
        }

    @classmethod
    def from_config(cls, config: Config, custom_objects: Any = None) -> Self:
        with keras.saving.custom_object_scope(custom_objects or {}):
            entries = [deserialize_settings(entry, "rule") for entry in config["by_layer"]]
            by_layer = {
                entry.get("name") or ClassName(entry["class"]): entry["rule"] for entry in entries
            }
            by_activation = deserialize_settings(config["by_activation"], *config["by_activation"])
            return cls(
                **{
                    **deserialize_settings(config, "model"),
                    "by_layer": by_layer,
                    "by_activation": by_activation,
                }
            )

    def _keeps_rows(self) -> bool:
        return not any(
            map(callable, [*self._rules.by_layer.values(), *self._rules.by_activation.values()])
        )

    def _taps(self) -> list[Tap]:
        def find() -> list[Tap]:
            by_layer = taps_by_layer(self.model, self._rules.by_layer, self.linear)
            return by_layer + taps_by_activation(self.model, self._rules.by_activation, self.linear)

        return cache_of(self).conclusions.get(Overridden, find)


class _Rules(types.SimpleNamespace):
    """Keeps the dicts out of the frameworks' tracking, which cannot save a class as a key.

    The cache looks into a namespace, and so sees a change to what a rule closes over.
    """

    by_layer: dict[LayerKey, Override]
    by_activation: dict[str, Override]


def _checked(
    name: str, rules: Mapping[Any, Override] | None, keys: tuple[type, ...]
) -> dict[Any, Override]:
    def is_rule(rule: Override) -> bool:
        return rule in NAMED_RULES if isinstance(rule, str) else callable(rule)

    if rules is not None and not (
        isinstance(rules, Mapping)
        and all(isinstance(key, keys) and is_rule(rule) for key, rule in rules.items())
    ):
        raise ValueError(
            f"`{name}` must be a dict from names{' or classes' * (type in keys)} to rules: "
            f"functions `rule(upstream, inputs, outputs)`, or one of {list(NAMED_RULES)}. "
            f"Received: {name}={rules!r:.200}"
        )
    return dict(rules or {})
