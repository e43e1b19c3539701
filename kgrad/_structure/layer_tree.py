"""The layers inside a model, their paths, and the paths of their weights."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from kgrad._backend.keras_internals import direct_sublayers, float64_advice, float64_is_honoured
from kgrad._core.protocols import Adds, Affine, Iterates, TakesSteps, Wraps


class Site(NamedTuple):
    """A place in a model at which a derivative can be taken: a layer's output, or an input."""

    #: The layer's path, or the name by which `wrt` asked for the site.
    path: str
    #: `None` for an input.
    layer: keras.Layer = None
    #: The enclosing layer that runs this one repeatedly, if there is one.
    repeated_by: keras.Layer | None = None
    #: Which call of the layer is meant, if it runs several times.
    call: int | None = None
    #: For an input, its position among the leaves of `x`.
    position: int | None = None


def unwrap(model: Any, through: Adds = Adds.TRAINING) -> Any:
    """The model inside the wrappers that add only these things, or else `model` itself."""
    while isinstance(model, Wraps) and model._adds in through:
        model = model.model
    return model


def require_layer(model: Any) -> keras.Layer:
    inner = unwrap(model)
    if not isinstance(inner, keras.Layer):
        raise TypeError(
            "`model` must be a Keras model or layer. For a plain function use `kgrad.ops`. "
            f"Received: model={model!r}"
        )
    if type(inner).call is keras.Model.call:
        raise ValueError(
            f"Model '{inner.name}' has no `call`, so it has no outputs to differentiate. Define "
            "one, or use one of the networks inside it."
        )
    return inner


def layer_sites(layer: keras.Layer, prefix: str = "", loop: Any = None) -> Iterator[Site]:
    """Every layer below `layer`, depth first. A shared layer appears once per parent."""
    if loop is None and isinstance(
        layer, (keras.layers.RNN, keras.layers.TimeDistributed, Iterates)
    ):
        loop = layer
    for child in direct_sublayers(layer):
        if not isinstance(child, keras.layers.InputLayer):
            yield Site(prefix + child.name, child, loop)
            yield from layer_sites(child, f"{prefix}{child.name}/", loop)


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer, and those of its `layer_sites`. Each step of a trainer asks, so it names none."""
    found = [layer]
    for child in direct_sublayers(layer):
        if not isinstance(child, keras.layers.InputLayer):
            found += all_layers(child)
    return found


def weight_paths(layer: keras.Layer) -> dict[int, str]:
    """A distinct path for each weight, by id: Keras's own unless two weights share it."""
    weights = layer.weights
    paths = {id(weight): weight.path for weight in weights}
    counts = collections.Counter(paths.values())
    # Deeper sites come later, so their paths win.
    for site in layer_sites(layer):
        for weight in site.layer.weights:
            if counts[weight.path] > 1:
                paths[id(weight)] = f"{site.path}/{weight.name}"
    seen: collections.Counter[str] = collections.Counter()
    for key, path in paths.items():
        paths[key] = f"{path}_{seen[path]}" if seen[path] else path
        seen[path] += 1
    return paths


def is_plain_dense(layer: Any) -> bool:
    """Whether `layer` is exactly Keras's `Dense` or kgrad's `Linear`, whose maths is known."""
    return type(layer) is keras.layers.Dense or (isinstance(layer, Affine) and is_kgrads(layer))


def is_kgrads(layer: Any) -> bool:
    """Whether the layer's class is one of kgrad's own, and not a user's subclass."""
    return type(layer).__module__.startswith("kgrad.")


def half_dtype(model: keras.Layer) -> str | None:
    """The coarsest 16-bit type in which a layer of the model computes, if there is one."""
    return next((dtype for dtype in ("bfloat16", "float16") if uses_dtype(model, dtype)), None)


def uses_dtype(model: Any, dtype: str) -> bool:
    return isinstance(model, keras.Layer) and any(
        layer.compute_dtype == dtype for layer in all_layers(model)
    )


def channel_axis(model: keras.Layer) -> int:
    """Where an example has its channels, 0 or -1, by the first layer that says."""
    formats = (vars(layer).get("data_format") for layer in all_layers(model))
    return 0 if next(filter(None, formats), None) == "channels_first" else -1


def row_coupling_layers(model: keras.Layer) -> list[keras.Layer]:
    """The layers that, in training, make one row's output depend on the other rows."""
    return [
        layer
        for layer in all_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    ]


def require_honest_precision(model: keras.Layer) -> None:
    layers = all_layers(model)
    if rounded := [each for each in layers if getattr(each, "quantization_mode", 0) == "float8"]:
        raise ValueError(
            f"Layer '{rounded[-1].name}' is quantised to float8. Its backward pass clips and "
            "rounds the gradient at a scale that suits only training, so the result is no "
            "derivative. Use the model as it was before `quantize`, or quantise it to 'int8'."
        )
    precise = [layer for layer in layers if layer.compute_dtype == "float64"]
    if precise and not float64_is_honoured():
        raise ValueError(
            f"Layer '{precise[-1].name}' asks for float64, but on {keras.config.backend()} Keras "
            f"would silently compute it in float32. Use float32, or {float64_advice()}."
        )


def has_own_build(layer: keras.Layer) -> bool:
    return type(layer).build not in (keras.Layer.build, keras.Model.build)


def lacks_weights(model: keras.Layer) -> bool:
    """Whether a first call of `model` would create some."""
    return not model.built and any(
        not layer.built and has_own_build(layer) for layer in all_layers(model)
    )


def require_built(model: keras.Layer) -> None:
    if lacks_weights(model):
        raise ValueError(
            f"`model` must be built, but '{model.name}' has no weights yet. Train it, load it, or "
            "call it once on a batch."
        )


def require_known_step(model: keras.Model, user: str) -> None:
    """Raise unless training the model minimises its compiled loss, which `user` assumes."""
    if isinstance(inner := unwrap(model), TakesSteps) and inner._has_own_step:
        raise ValueError(
            f"{user} works on the compiled loss, but '{model.name}' has its own `training_step`, "
            "which may minimise another. Log what you need from the step, with its "
            "`compute_gradients`."
        )
