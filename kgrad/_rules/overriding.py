"""Find the layers and activations that the keys of `Overridden` name."""

import itertools
import warnings
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import keras

from kgrad._core.passes import Tap
from kgrad._core.taps import call_tap
from kgrad._rules.hooks import Hook, LayerHook, Override
from kgrad._structure.activations import activation_uses, are_relatives, is_same_activation
from kgrad._structure.layer_tree import layer_sites
from kgrad._structure.sites import matching_sites


class ClassName(NamedTuple):
    """A class as a config holds it."""

    name: str


LayerKey: TypeAlias = str | type | ClassName


def taps_by_layer(
    model: keras.Layer, rules: Mapping[LayerKey, Override], linear: bool
) -> list[Tap]:
    """Names and paths win over classes, and otherwise a later key over an earlier one."""
    chosen: dict[int, Tap] = {}
    for key in sorted(rules, key=lambda key: isinstance(key, str)):
        found = (
            matching_sites(model, key)
            if isinstance(key, str)
            else [p for p in layer_sites(model) if _is_a(p.layer, key)]
        )
        if not found:
            there = {site.path: type(site.layer).__name__ for site in layer_sites(model)}
            raise ValueError(
                "A key of `by_layer` must be the name, path or class of a layer of "
                f"'{model.name}'. It has {dict(itertools.islice(there.items(), 40))}. Received: "
                f"{key!r}"
            )
        for site in found:
            hook = LayerHook(rules[key], linear, f"layer '{site.path}'", site.layer)
            chosen[id(site.layer)] = call_tap(site.layer, hook)._replace(
                around=True, overrides=True
            )
    return list(chosen.values())


def taps_by_activation(
    model: keras.Layer, rules: Mapping[str, Override], linear: bool
) -> list[Tap]:
    uses = list(activation_uses(model)) if rules else []
    if missing := [
        key for key in rules if not any(is_same_activation(key, use.name) for use in uses)
    ]:
        raise ValueError(
            f"A key of `by_activation` must name an activation of '{model.name}': a layer, a "
            "layer's argument or an op in a Functional graph. It has "
            f"{sorted({use.name for use in uses})}. Received: {missing[0]!r}"
        )
    left = {use.name for use in uses if not any(is_same_activation(k, use.name) for k in rules)}
    for key in rules:
        if near := sorted(name for name in left if are_relatives(key, name)):
            warnings.warn(
                f"The key {key!r} of `by_activation` does not cover {near}, which '{model.name}' "
                "also has. Those keep their own gradients, unless you add them as keys.",
                stacklevel=2,
            )
    return [
        Tap(
            use.owner,
            use.attribute,
            Hook(rule, linear, f"the {key} of '{use.path}'", use.name),
            around=True,
            overrides=True,
        )
        for key, rule in rules.items()
        for use in uses
        if is_same_activation(key, use.name)
    ]


def _is_a(layer: keras.Layer, kind: type | ClassName) -> bool:
    if isinstance(kind, type):
        return isinstance(layer, kind)
    return kind.name in map(keras.saving.get_registered_name, type(layer).__mro__)
