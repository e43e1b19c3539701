"""Whether a query is compiled with XLA."""

import keras

from kgrad._structure.layer_tree import all_layers


def use_xla(model: keras.Layer, jit_compile: str | bool) -> bool | None:
    """`None` leaves it to the back end, which sees what the program is made of."""
    if jit_compile != "auto":
        return bool(jit_compile)
    return None if all(layer.supports_jit for layer in all_layers(model)) else False
