"""Keep the `add_loss` terms of a network that a step calls more than once.

Keras forgets a network's terms whenever it is called from outside any layer. In stock `fit` all
calls are inside the model's own, so each one counts.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator
from typing import Any

import keras

from kgrad._backend import Tensor
from kgrad._backend.keras_scopes import Scope, innermost_scope, own_losses
from kgrad._backend.patches import LastingPatches
from kgrad._backend.shared_setting import replaced
from kgrad._structure.layer_tree import all_layers


@dataclasses.dataclass
class _Earlier:
    model: keras.Model
    #: The ids of the model's layers.
    layers: set[int]
    #: The terms that Keras has forgotten, each after the scope in which it was added.
    terms: list[tuple[Any, Tensor]] = dataclasses.field(default_factory=list)
    #: The ids of the layers whose present terms are part of a loss already.
    counted: set[int] = dataclasses.field(default_factory=set)


class _Running(threading.local):
    earlier: _Earlier | None = None


_running = _Running()


@contextlib.contextmanager
def keeping_terms(model: keras.Model, layers: list[keras.Layer]) -> Iterator[None]:
    """A context for the function of one gradient. `layers` are all those of the model."""
    _install()
    with replaced(_running, "earlier", _Earlier(model, set(map(id, layers)))):
        yield


def take_earlier_terms(model: keras.Model) -> list[Tensor]:
    """The terms of the calls since the last time that `model.losses` was read, but the latest."""
    if (earlier := _running.earlier) is None or earlier.model is not model:
        return []
    scope, terms = innermost_scope(), earlier.terms
    earlier.terms = [pair for pair in terms if pair[0] is not scope]
    earlier.counted = set(earlier.layers)
    return [term for home, term in terms if home is scope]


def _clear(original: Any, layer: keras.Layer) -> None:
    earlier, scope = _running.earlier, innermost_scope()
    assert earlier is not None
    for each in all_layers(layer):
        if id(each) in earlier.layers and id(each) not in earlier.counted:
            earlier.terms += [(scope, term) for term in own_losses(each, scope)]
        earlier.counted.discard(id(each))
    with replaced(_running, "earlier", None):
        original(layer)


_noting = LastingPatches({(keras.Layer, "_clear_losses"): _clear}, when=lambda: _running.earlier)


@functools.cache
def _install() -> None:
    with Scope():  # A scope's own patch does not call the original, so it must be the inner one.
        _noting.install()
