"""A trainer's config: the arguments of its constructor, and the attributes that changed since."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
from keras import tree

from kgrad._backend.keras_internals import direct_sublayers, serialize_shared
from kgrad._core.types import Config
from kgrad.trainers._fitting import Fitted

_GRAPH, _CHANGED = "kgrad_graph", "kgrad_attributes"
_SCALARS = (bool, int, float, str, type(None))
# These are Keras's own, and set by `compile` and `fit`.
_OF_KERAS = {"compiled", "loss", "optimizer", "stop_training", "steps_per_execution", "history"}


def noting_attributes(method: Callable[..., None]) -> Callable[..., None]:
    """For `__init__` and `build`, which loading runs again: note the attributes that they set."""

    @functools.wraps(method)
    def run(self: Fitted, *args: Any, **kwargs: Any) -> None:
        before = _attributes(self)
        method(self, *args, **kwargs)
        for name, leaves in _attributes(self).items():
            if name not in before or not _are_same(leaves, before[name]):
                self._trainer_state.constructed[name] = leaves

    # Keras reads the signature in a way that does not follow `wraps`.
    vars(run)["__signature__"] = inspect.signature(method)
    return run


def make_functional(model: keras.Model, inputs: Any, outputs: Any) -> None:
    """Give `model` a class that is Functional too. Keras would make all trainers so."""
    model._trainer_state.graph = inputs, outputs
    bases: tuple[Any, Any] = type(model), type(keras.Model(inputs, outputs))
    if not issubclass(*bases):
        object.__setattr__(model, "__class__", _with_base(*bases))


@functools.cache
def _with_base(kind: type, base: type) -> type:
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    joined = type(kind)(kind.__name__, (kind, base), names)
    # It is saved under the name of the user's class, which is the one to load.
    package, _, name = (registered := keras.saving.get_registered_name(kind)).rpartition(">")
    if package:
        keras.saving.register_keras_serializable(package, name)(joined)
        keras.saving.get_custom_objects()[registered] = kind
    return joined


def config_of(model: Fitted) -> Config:
    state, config = model._trainer_state, _arguments(model)
    # A graph's tensors cannot be stored one by one.
    roles = {
        name: role
        for name, value in config.items()
        for role, tensors in zip(("input", "output"), state.graph or ())
        if value is tensors
    }
    config = {name: _serialized(value) for name, value in config.items() if name not in roles}
    if state.graph and roles:
        config[_GRAPH] = {"model": serialize_shared(keras.Model(*state.graph)), "roles": roles}
    if changed := _changed_attributes(model):
        config[_CHANGED] = [[name, _serialized(getattr(model, name))] for name in changed]
    return config


def from_config(kind: type, config: Config) -> Any:
    def revived(value: Any) -> Any:
        is_nested = isinstance(value, dict | list)
        return keras.saving.deserialize_keras_object(value) if is_nested else value

    arguments = {name: revived(value) for name, value in config.items() if name != _CHANGED}
    if graph := arguments.pop(_GRAPH, None):
        arguments |= {name: getattr(graph["model"], role) for name, role in graph["roles"].items()}
    model = kind(**arguments)
    for name, value in config.get(_CHANGED, ()):
        setattr(model, name, revived(value))
    return model


def _arguments(model: Fitted) -> Config:
    (args, kwargs), graph = model._trainer_state.arguments, model._trainer_state.graph
    signature = inspect.signature(model.__init__)  # type: ignore[misc]
    config: Config = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        kind = signature.parameters[name].kind
        if (
            kind is inspect.Parameter.VAR_POSITIONAL
            and graph
            and _are_same(value, graph[: len(value)])
        ):
            config |= dict(zip(("inputs", "outputs"), value))
        elif kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY):
            raise _needs_config(model, "was given arguments that have no name")
        else:
            config |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    if any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
        config |= {"name": model.name, "trainable": model.trainable}
        config |= {} if graph else {"dtype": model.dtype_policy}
    return config


def _attributes(model: keras.Model) -> dict[str, list[Any]]:
    """The leaves of each attribute that holds a scalar, layers or variables."""
    found = {}
    # On torch, a layer's sublayers are not among its `vars`.
    for name, value in [*vars(model).items(), *vars(model).get("_modules", {}).items()]:
        if name in _OF_KERAS or (name.startswith("_") and not isinstance(value, keras.Layer)):
            continue
        leaves = tree.flatten(value) if isinstance(value, list | tuple | dict) else [value]
        if isinstance(value, _SCALARS) or _parts(leaves):
            found[name] = leaves
    return found


def _changed_attributes(model: Fitted) -> list[str]:
    """The names to set after construction, in the order in which Keras has tracked their layers."""
    before, now = model._trainer_state.constructed, _attributes(model)
    old = {id(part) for leaves in before.values() for part in _parts(leaves)}
    changed = [
        name
        for name, leaves in now.items()
        if (not _are_same(leaves, before[name]) if name in before else _parts(leaves))
        and (_parts(leaves) or isinstance(getattr(model, name), _SCALARS))
    ]
    for name in changed:
        if any(id(part) in old or isinstance(part, keras.Variable) for part in _parts(now[name])):
            raise _needs_config(model, f"has an attribute `{name}` that was changed in place")
    order = {id(layer): at for at, layer in enumerate(direct_sublayers(model))}
    held = old | {id(part) for leaves in now.values() for part in _parts(leaves)}
    orphans = [layer.name for layer in direct_sublayers(model) if id(layer) not in held]
    if orphans and not model._trainer_state.graph and any(_parts(now[name]) for name in changed):
        raise _needs_config(model, f"still tracks the layer '{orphans[0]}', which was replaced")
    return sorted(changed, key=lambda name: order.get(id(now[name][0]), -1))


def _parts(leaves: list[Any]) -> list[Any]:
    return [leaf for leaf in leaves if isinstance(leaf, keras.Layer | keras.Variable)]


def _are_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(
        a is b or (isinstance(a, _SCALARS) and type(a) is type(b) and a == b)
        for a, b in zip(first, second)
    )


def _needs_config(model: keras.Model, problem: str) -> NotImplementedError:
    return NotImplementedError(
        f"{type(model).__name__} {problem}, so it needs a `get_config` of its own. Or store it "
        "with `save_weights`."
    )


def _serialized(value: Any) -> Any:
    if any(isinstance(leaf, keras.Layer) for leaf in tree.flatten(value)):
        return tree.map_structure(
            lambda leaf: serialize_shared(leaf) if isinstance(leaf, keras.Layer) else leaf, value
        )
    return keras.saving.serialize_keras_object(value)
