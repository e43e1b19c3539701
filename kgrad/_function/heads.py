"""Find the softmax or sigmoid that an output came from, and what went into it."""

from collections.abc import Callable
from typing import Any

import keras
from keras import activations

from kgrad._analysis.verdicts import Head
from kgrad._backend import Tensor
from kgrad._core.passes import Tap
from kgrad._core.taps import call_tap, is_overridden, untapped
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import layer_sites

_PLAIN_ACTIVATIONS = (activations.linear, activations.relu, activations.tanh)


class HeadFinder:
    """Taps that watch one pass of `model`, and the heads that they saw."""

    def __init__(self, model: keras.Layer) -> None:
        self.taps: list[Tap] = []
        self._seen: list[tuple[Tensor, Head]] = []
        for layer in [
            model,
            *(site.layer for site in layer_sites(model) if site.repeated_by is None),
        ]:
            self._watch_layer(layer)
            for operation in layer.operations if isinstance(layer, keras.Function) else ():
                # `ops.softmax` and `ops.sigmoid` on symbolic tensors leave such nodes.
                kind = type(operation).__name__.lower()
                if kind in ("softmax", "sigmoid") and not isinstance(operation, keras.Layer):
                    hook = self._recorder(operation, kind, getattr(operation, "axis", -1))
                    self.taps.append(Tap(operation, "call", hook))

    def head_of(self, output: Tensor) -> Head:
        return next((head for tensor, head in self._seen if tensor is output), Head())

    def _watch_layer(self, layer: keras.Layer) -> None:
        activation = untapped(vars(layer).get("activation"))
        if isinstance(layer, keras.layers.Softmax):
            self.taps.append(call_tap(layer, self._recorder(layer, "softmax", layer.axis)))
        elif activation in (activations.softmax, activations.sigmoid):
            self.taps.append(Tap(layer, "activation", self._recorder(layer, activation.__name__)))
        elif (
            activation in _PLAIN_ACTIVATIONS
            and hasattr(layer, "kernel_initializer")
            and layer.trainable
        ):
            # A frozen kernel may merge the classes of a distribution, so it is left undecided.
            self.taps.append(call_tap(layer, self._recorder(layer, "plain")))

    def _recorder(self, owner: object, kind: str, axis: Any = -1) -> Callable[[Any, Any], Any]:
        seen, axis = self._seen, axis if isinstance(axis, int) else -1

        def record(argument: Structure, result: Structure) -> Structure:
            logits = None if kind == "plain" else argument
            seen.append((result, Head(kind, logits, axis, is_overridden=is_overridden(owner))))
            return result

        return record
