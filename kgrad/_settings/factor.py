"""Scalar settings that a callback can change during training, with no retrace."""

import math
from typing import Any

import keras

from kgrad._backend import native
from kgrad._backend.keras_scopes import stored_value
from kgrad._core.types import Config
from kgrad._settings.arguments import require_number

_SETTINGS = "_settings"


class FactorLayer(keras.Layer):
    """A layer with a `factor`, kept in a non-trainable weight."""

    _minimum_factor = -math.inf

    def __init__(self, factor: float, **kwargs: Any) -> None:
        initial = require_number("factor", factor, minimum=self._minimum_factor)
        super().__init__(**kwargs)
        self._initial_factor = initial
        self._factor = self.add_weight(
            name="factor",
            shape=(),
            initializer=keras.initializers.Constant(initial),
            trainable=False,
            autocast=False,
        )

    @property
    def factor(self) -> keras.Variable:
        """The factor. Set it with `layer.factor = value` or `layer.factor.assign(value)`."""
        return _unless_lent(self._factor, self)

    @factor.setter
    def factor(self, value: float) -> None:
        self.factor.assign(require_number("factor", value, minimum=self._minimum_factor))

    @property
    def variables(self) -> list[keras.Variable]:
        # As with seeds, `fit` carries the settings, but they are no weights.
        return [*super().variables, *(each for each, _ in vars(self).get(_SETTINGS, {}).values())]

    def get_config(self) -> Config:
        return {**super().get_config(), "factor": _present(self._factor, self._initial_factor)}


class Setting:
    """A further such attribute of a `FactorLayer`. It reads as a variable, and is at least 0."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: FactorLayer | None, _: type) -> Any:
        if layer is None:
            return self
        if self._name not in vars(layer).get(_SETTINGS, {}):
            raise AttributeError(self._name)
        return _unless_lent(vars(layer)[_SETTINGS][self._name][0], layer)

    def __set__(self, layer: FactorLayer, value: Any) -> None:
        number = require_number(self._name, value, minimum=0)
        settings = layer.__dict__.setdefault(_SETTINGS, {})
        if self._name in settings:
            self.__get__(layer, type(layer)).assign(number)
            return
        start = keras.initializers.Constant(number)
        variable = keras.Variable(start, (), layer.variable_dtype, False, False, name=self._name)
        settings[self._name] = variable, number

    def number(self, layer: FactorLayer) -> float:
        """Its value, for a config."""
        return _present(*vars(layer)[_SETTINGS][self._name])


def _unless_lent(variable: keras.Variable, layer: keras.Layer) -> keras.Variable:
    if native.is_lent(variable):
        raise RuntimeError(
            f"JAX's `fit` holds the {variable.name} of '{layer.name}' between batches, so a change "
            "now would be lost. In the callback, read `self.model` first, which makes `fit` "
            "give the variables back."
        )
    return variable


def _present(variable: keras.Variable, initial: float) -> float:
    if stored_value(variable) is None or native.is_lent(variable):
        return initial
    # Through `str`, 0.1 stays 0.1 rather than its float32 expansion.
    return float(str(variable.numpy()))
