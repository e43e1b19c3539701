"""Where a model applies an activation: as a layer, as a layer's argument, or as an op."""

import inspect
from collections.abc import Iterator
from typing import NamedTuple

import keras
from keras import layers

from kgrad._structure.layer_tree import layer_sites

_BY_CLASS = {layers.LeakyReLU: "leaky_relu", layers.ELU: "elu", layers.Softmax: "softmax"}
_ALIASES = {"swish": "silu", "hardswish": "hardsilu", "exp": "exponential"}

# Someone who names one of a family may well mean the others too.
_FAMILIES = [
    ("relu", "relu6", "leaky_relu", "clipped_relu"),
    ("sigmoid", "hard_sigmoid"),
    ("silu", "hard_silu"),
    ("tanh", "hard_tanh"),
]


class ActivationUse(NamedTuple):
    name: str
    path: str
    #: The activation is this method or attribute of `owner`.
    owner: object
    attribute: str


def activation_uses(model: keras.Layer) -> Iterator[ActivationUse]:
    """Every use of an activation in the model. A shared layer is listed once."""
    known = [
        name
        for name in dir(keras.activations)
        if name[0] != "_" and name not in ("get", "serialize", "deserialize")
    ]
    for layer, path in {
        model: model.name,
        **{site.layer: site.path for site in layer_sites(model)},
    }.items():
        if name := _name_of_layer(layer):
            yield ActivationUse(name, path, layer, "call")
        for attribute, value in list(vars(layer).items()):
            if inspect.isfunction(value) and (
                "activation" in attribute
                or value.__module__.startswith("keras.")
                and value.__name__ in known
            ):
                yield ActivationUse(value.__name__, path, layer, attribute)
        for op in layer.operations if isinstance(layer, keras.Function) else ():
            if not isinstance(op, keras.Layer):
                names = [name for name in known if is_same_activation(name, type(op).__name__)]
                for name in [
                    _name_of_relu(op) if names == ["relu"] else name for name in names[:1]
                ]:
                    yield ActivationUse(name, f"{path}/{op.name}", op, "call")


def is_same_activation(first: str, second: str) -> bool:
    plain = [name.lower().replace("_", "") for name in (first, second)]
    return len({_ALIASES.get(name, name) for name in plain}) == 1


def are_relatives(first: str, second: str) -> bool:
    return any(
        all(any(is_same_activation(name, member) for member in family) for name in (first, second))
        for family in _FAMILIES
    )


def _name_of_layer(layer: keras.Layer) -> str | None:
    return _name_of_relu(layer) if isinstance(layer, layers.ReLU) else _BY_CLASS.get(type(layer))


def _name_of_relu(relu: object) -> str:
    slope, top, threshold = (
        getattr(relu, name, None) for name in ("negative_slope", "max_value", "threshold")
    )
    if threshold or (top is not None and (slope or top != 6)):
        return "clipped_relu"
    return "leaky_relu" if slope else "relu6" if top else "relu"
