"""Another backward pass for a layer or an activation that already exists."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
from keras import ops, tree

from kgrad._backend import Tensor
from kgrad._core.masks import stopped
from kgrad._core.passes import Tap
from kgrad._core.structures import floats_of
from kgrad._core.taps import call_tap
from kgrad._core.types import Rule, Structure
from kgrad._rules.decorator import custom_gradient
from kgrad._structure.activations import activation_uses, is_same_activation
from kgrad._structure.layer_tree import layer_sites
from kgrad._structure.sites import matching_sites

#: `rule(upstream, inputs, outputs)`, or the name of one.
Override: TypeAlias = str | Callable[[Structure, Structure, Structure], Structure]
NAMED_RULES: dict[str, Callable[..., Tensor]] = {
    # Springenberg and others (2015), and Zeiler and Fergus (2014).
    "guided": lambda upstream, inputs, outputs: ops.where(inputs > 0, ops.relu(upstream), 0),
    "deconvnet": lambda upstream, inputs, outputs: ops.relu(upstream),
}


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
            hook = _hook(rules[key], linear, f"layer '{site.path}'", bool(site.layer.weights))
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
    return [
        Tap(
            use.owner,
            use.attribute,
            _hook(rule, linear, f"the {key} of '{use.path}'"),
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


def _hook(
    override: Override, linear: bool, owner: str, has_weights: bool = False
) -> Callable[[Callable[..., Any], Sequence[Any]], Structure]:
    if override == "guided" and not has_weights:  # The activation's own backward pass is fused.
        guide = custom_gradient(_named(lambda own: (own, ops.relu), owner), linear=False)
        return lambda call, args: guide(call(*args))
    rule = NAMED_RULES[override] if isinstance(override, str) else override

    def rerouted(inputs: Structure, own: Structure) -> tuple[Structure, Rule]:
        def grad(*upstreams: Structure, outputs: Structure) -> Structure:
            upstream = tree.pack_sequence_as(own, tree.flatten(upstreams))
            # The upstream goes on into the layer too, where only its weights are left to reach.
            return rule(upstream, inputs, outputs), upstream

        return own, grad

    rerouted.__module__ = getattr(rule, "__module__", "")  # A user's rule is checked as any other.
    reroute = custom_gradient(
        _named(rerouted, owner), linear=linear and not isinstance(override, str)
    )

    def hook(call: Callable[..., Structure], args: Sequence[Any]) -> Structure:
        inputs = args[0] if len(args) == 1 else tuple(args)
        if not floats_of(inputs):
            return call(*args)
        return reroute(inputs, call(*tree.map_structure(stopped, args)))

    return hook


def _named(function: Callable[..., Any], owner: str) -> Callable[..., Any]:
    """Errors about its rule will name `owner`."""
    vars(function)["_kgrad_owner"] = owner
    return function
