"""Models that only apply known layers one after another.

Recognition is by exact type and is deliberately narrow: a subclass, a replaced `call`, LoRA,
quantisation, mixed precision or dropout that may be active leaves a layer to the general path.
"""

from collections.abc import Iterator

import keras
from keras import activations, layers, ops

from kgrad._backend.keras_internals import graph_steps
from kgrad._core.masks import get_mask
from kgrad._core.taps import is_overridden, is_replaced
from kgrad._core.tensors import dtype_of
from kgrad._core.types import Structure
from kgrad._structure.inputs import declared_inputs
from kgrad._structure.layer_tree import is_plain_dense

ELEMENTWISE = tuple(
    activations.get(name)
    for name in (
        *("linear", "relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "mish"),
        *("tanh", "sigmoid", "softplus", "softsign", "exponential"),
    )
)


ELEMENTWISE_LAYERS = (layers.ReLU, layers.LeakyReLU, layers.ELU)
# The result of these layers cannot depend on a call argument that a Functional graph hides.
_ARGUMENT_FREE = (
    *(layers.Activation, layers.Conv2D, layers.Flatten, *ELEMENTWISE_LAYERS),
    *(layers.MaxPooling2D, layers.AveragePooling2D, layers.GlobalAveragePooling2D),
)


def is_untouched(layer: keras.Layer) -> bool:
    return (
        layer.built
        and layer.dtype_policy.name == "float32"
        and layer.activity_regularizer is None
        and not is_overridden(layer)
        and not getattr(layer, "lora_enabled", False)
        and not any(is_replaced(layer, name) for name in ("call", "affine", "convolution_op"))
    )


def in_sequence(model: keras.Layer, x: Structure) -> list[keras.Layer]:
    """The layers of a model that only applies them one after another to `x`; else none."""
    return _unnest(model) if _takes_as_it_is(model, x) else []


def entrance(model: keras.Layer, x: Structure) -> Iterator[keras.Layer]:
    """The layers that `x` goes through first, for as long as nothing else reads what they get."""
    if not _takes_as_it_is(model, x) or not is_untouched(model):
        return
    for layer in model.layers if type(model) is keras.Sequential else _before_any_branch(model):
        if isinstance(layer, keras.Model):
            yield from entrance(layer, x)
            return
        yield layer


def _takes_as_it_is(model: keras.Layer, x: Structure) -> bool:
    declared = declared_inputs(model)
    if not ops.is_tensor(x) or not isinstance(declared, keras.KerasTensor):
        return False
    if dtype_of(x) != "float32" or declared.dtype != "float32" or get_mask(x) is not None:
        return False
    return tuple(x.shape)[-1:] == declared.shape[-1:] and len(x.shape) == len(declared.shape)


def _before_any_branch(model: keras.Layer) -> Iterator[keras.Layer]:
    methods = (type(model).call, type(model).__call__)
    if not isinstance(model, keras.Function) or not all(
        method.__module__.startswith("keras.") for method in methods
    ):
        return
    tensor, steps = model.input, graph_steps(model)
    while not any(tensor is output for output in model.outputs):
        readers = [step for step in steps if any(tensor is each for each in step.inputs)]
        if len(readers) != 1 or len(readers[0].inputs) != 1 or len(readers[0].outputs) != 1:
            return
        (tensor,) = readers[0].outputs
        yield readers[0].operation


def _unnest(model: keras.Layer) -> list[keras.Layer]:
    if not is_untouched(model):
        return []
    if type(model) is keras.Sequential:
        nested = [_unnest(part) if isinstance(part, keras.Model) else [] for part in model.layers]
        return [layer for part, inner in zip(model.layers, nested) for layer in inner or [part]]
    if type(model).__name__ != "Functional" or not type(model).__module__.startswith("keras."):
        return []
    tensor, chain = model.input, model.operations[1:]
    for layer in chain:
        if (
            not (is_plain_dense(layer) or type(layer) in _ARGUMENT_FREE)
            or layer.input is not tensor
        ):
            return []
        tensor = layer.output
    return chain if tensor is model.output else []
