"""Whether a query is compiled with XLA."""

import keras
from keras import activations, layers

from kgrad._backend import NAME
from kgrad._core.taps import untapped
from kgrad._graph.chains import ELEMENTWISE, ELEMENTWISE_LAYERS, is_untouched, unnest
from kgrad._models.layer_tree import all_layers, is_plain_dense


def use_xla(model: keras.Layer, jit_compile: str | bool) -> bool:
    if jit_compile != "auto":
        return bool(jit_compile)
    if NAME == "tensorflow":
        return suits_xla(model)
    return all(layer.supports_jit for layer in all_layers(model))


def suits_xla(model: keras.Layer) -> bool:
    """Whether XLA beats TensorFlow's plain graph: on dense layers it does, on convolutions not."""
    stock = (
        layers.Activation,
        layers.Dropout,
        layers.Flatten,
        layers.Softmax,
        *ELEMENTWISE_LAYERS,
    )
    chain = unnest(model)
    return bool(chain) and all(
        is_untouched(layer)
        and (is_plain_dense(layer) or type(layer) in stock)
        and untapped(vars(layer).get("activation")) in (None, activations.softmax, *ELEMENTWISE)
        for layer in chain
    )
