"""A model's declared inputs, and how users' values line up with them."""

from typing import Any

import keras
from keras import tree

from kgrad._backend import native
from kgrad._core.protocols import Adds
from kgrad._core.structures import describe, leaf_names, leaves_of
from kgrad._core.tensors import shapes_agree
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import layer_sites, unwrap, uses_dtype


def declared_inputs(model: Any) -> Structure:
    """The `keras.Input`s of a Functional or Sequential model in their structure, else `None`."""
    model = unwrap(model, Adds.RULES | Adds.PROMPT)
    if isinstance(model, keras.Sequential):
        inputs = getattr(model, "inputs", None) if model.built else None
        return inputs[0] if inputs and len(inputs) == 1 else None
    return model.input if isinstance(model, keras.Function) and callable(model) else None


def declarations(model: Any, x: Structure) -> list[keras.KerasTensor | None]:
    """For each leaf of `x`, the `keras.Input` that it feeds, where the model declares any."""
    declared, leaves = declared_inputs(model), leaves_of(x)
    if declared is None:
        return [None] * len(leaves)
    if isinstance(x, dict):
        by_name = inputs_by_name(declared)
        if missing := [name for name in by_name if name not in x]:
            raise ValueError(
                f"`x` lacks the input(s) {missing} of model '{model.name}'. Pass a dict with the "
                f"keys {list(by_name)}. Received keys: {list(x)}"
            )
        declared = {name: by_name.get(name) for name in x}
    if len(leaves_of(declared)) != len(leaves):
        raise ValueError(
            f"Model '{model.name}' takes the input(s) {list(inputs_by_name(declared))}; pass one "
            f"array for each. Received: x={describe(x)}"
        )
    return leaves_of(declared)


def input_names(model: Any, x: Structure) -> list[str]:
    """For each leaf of `x`, its dict key, else its `keras.Input`'s name, else its position."""
    declared = declarations(model, x)
    if isinstance(x, dict):
        return ["/".join(map(str, path)) for path, _ in tree.flatten_with_path(x)]
    return [spec.name if spec is not None else n for spec, n in zip(declared, leaf_names(x, "x"))]


def float_dtype(model: Any) -> str:
    """The dtype in which float inputs are differentiated. Half types would lose the result."""
    precise = uses_dtype(model, "float64") or (declares_float64(model) and native.has_float64())
    return "float64" if precise else keras.config.floatx()


def declares_float64(model: Any) -> bool:
    return any(
        spec is not None and spec.dtype == "float64"
        for spec in tree.flatten(declared_inputs(model))
    )


def check_shapes(model: Any, x: Structure) -> None:
    for name, leaf, spec in zip(input_names(model, x), tree.flatten(x), declarations(model, x)):
        if spec is None or leaf is None:
            continue
        got, wanted = tuple(leaf.shape[1:]), tuple(spec.shape[1:])
        # Keras adds or drops a last axis of size one.
        if not any(
            shapes_agree(shape, wanted)
            for shape in (got, (*got, 1), got[:-1] if got[-1:] == (1,) else got)
        ):
            raise ValueError(
                f"Input '{name}' of `x` must have shape {(None, *wanted)}, rows first. Reshape it, "
                f"and pass one example as `x[None]`. Received shape: {tuple(leaf.shape)}"
            )


def no_derivative_error(model: Any, names: list[str]) -> ValueError:
    """The error for an output that does not depend differentiably on any of `names`."""
    embeddings = [
        site.path
        for site in (layer_sites(model) if isinstance(model, keras.Layer) else ())
        if isinstance(site.layer, keras.layers.Embedding) and site.path not in names
    ]
    remedy = (
        f"Token ids have none: differentiate with respect to their embedding ({embeddings}), as "
        f"in wrt={embeddings[0]!r}."
        if embeddings
        else "Look for `stop_gradient`, rounding, a cast to integers or a detour through NumPy "
        "on the way, or choose another `wrt` or `output`."
    )
    listed = ", ".join(f"'{name}'" for name in names)
    return ValueError(
        f"The output does not depend differentiably on {listed}, so there is no derivative to "
        f"return. {remedy}"
    )


def inputs_by_name(declared: Structure) -> dict[str, Any]:
    if isinstance(declared, dict):
        return dict(declared)
    return {spec.name: spec for spec in tree.flatten(declared)}
