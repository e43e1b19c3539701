"""The weights that a layer's rule answers for: their order and their names."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from kgrad._backend.keras_internals import direct_sublayers, own_weights
from kgrad._core.tensors import is_float


class Weight(NamedTuple):
    variable: keras.Variable
    #: Its attribute path from the layer, such as "proj.kernel".
    key: str
    #: Created with `trainable=False`, so a rule may leave it out.
    optional: bool


# By layer: how many attributes it had, the ids of its variables, and the weights that were found.
_found: weakref.WeakKeyDictionary[keras.Layer, tuple[list[int], list[Weight]]]
_found = weakref.WeakKeyDictionary()


def rule_weights(layer: keras.Layer, variables: list[keras.Variable]) -> list[Weight]:
    """The layer's own float weights in `add_weight` order, then each sublayer's; each once.

    `variables` is `layer.variables`, which Keras builds anew whenever it is read.
    """
    ids = [len(vars(layer)), *map(id, variables)]
    if layer not in _found or _found[layer][0] != ids:
        _found[layer] = ids, list({id(each.variable): each for each in _walk(layer, "")}.values())
    return _found[layer][1]


def resolve(layer: keras.Layer, key: Any) -> Any:
    """What the attribute path `key` leads to, or `None`."""
    found: Any = layer
    for step in str(key).split("."):
        if isinstance(found, dict):
            found = found.get(step)
        elif isinstance(found, list | tuple):
            found = found[int(step)] if step.isdigit() and int(step) < len(found) else None
        else:
            found = getattr(found, step, None)
    return found


def refuse_raw_variable(value: Any, where: str) -> None:
    """Raise if `value` is a framework's own trainable variable, which Keras 3 does not track."""
    kinds = {(kind.__module__.split(".")[0], kind.__name__) for kind in type(value).__mro__}
    if (("tensorflow", "Variable") in kinds and value.trainable) or (
        ("torch", "Parameter") in kinds and value.requires_grad
    ):
        raise TypeError(
            f"{where} is a raw {type(value).__name__}. Keras 3 does not track it, so it would be "
            "neither trained nor saved. Create it in a layer's `build` with `self.add_weight(...)`."
        )


def _walk(layer: keras.Layer, prefix: str) -> Iterator[Weight]:
    keys: dict[int, str] = {}
    for key, value in _attributes(layer):
        if isinstance(value, keras.Variable | keras.Layer):
            keys.setdefault(id(value), key)
        elif hasattr(value, "dtype"):
            refuse_raw_variable(value, f"`{key}` of layer '{layer.name}'")

    trainable, fixed = own_weights(layer)
    optional = set(map(id, fixed))
    rank = {identity: position for position, identity in enumerate(keys)}
    while trainable or fixed:
        # Keras keeps the two kinds apart; the order of the attributes interleaves them again.
        heads = [queue for queue in (trainable, fixed) if queue]
        variable = min(heads, key=lambda queue: rank.get(id(queue[0]), len(rank))).pop(0)
        if is_float(variable):
            key = prefix + keys.get(id(variable), variable.name)
            yield Weight(variable, key, id(variable) in optional)
    for position, child in enumerate(direct_sublayers(layer)):
        yield from _walk(child, f"{prefix}{keys.get(id(child), f'layers.{position}')}.")


# Where Keras and the frameworks keep their own lists of a layer's parts.
_BOOKKEEPING = {
    *("_trainable_variables", "_non_trainable_variables", "_layers", "_operations", "_modules"),
    *("_operations_by_depth", "_nodes_by_depth", "_compiled_trainable_state", "_losses"),
    *("_self_unconditional_dependency_names", "_self_unconditional_checkpoint_dependencies"),
}


def _attributes(layer: keras.Layer) -> Iterator[tuple[str, Any]]:
    attributes = dict(vars(layer))
    # torch moves sublayers and raw parameters out of the instance's dict.
    attributes.update(attributes.get("_modules", {}), **attributes.pop("_parameters", {}))
    for name, value in attributes.items():
        if name not in _BOOKKEEPING and not isinstance(value, str | int | float | None):
            # `Dense` stores `_kernel` behind the property `kernel`.
            public = name.lstrip("_")
            yield from _items(public if hasattr(type(layer), public) else name, value)


def _items(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _items(f"{key}.{step}", item)
    else:
        yield key, value
