"""A soft monotonicity constraint."""

import numbers
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops, tree

from kgrad._backend import Tensor
from kgrad._core.tensors import at_least_float32, example_size, sum_rows
from kgrad._core.types import Config, Data, Structure
from kgrad._data.frames import is_frame
from kgrad._operators.columns import numbered, require_feature_names
from kgrad.regularizers._context import Context, input_gradients
from kgrad.regularizers.gradient_regularizer import GradientRegularizer


@keras.saving.register_keras_serializable(package="kgrad")
class Monotonic(GradientRegularizer):
    """The squared slopes of the wrong sign, summed over the given features.

    Use it when the prediction should only rise, or only fall, with a feature.

    It acts at the training rows only, and so discourages violations without ruling them out.

    Args:
        factor: The penalty's weight.
        increasing, decreasing: Columns (on the input's last axis, by position or name) or inputs.
        feature_names: The names of the columns. By default those of the DataFrame that is fitted.
        **kwargs: As for `GradientRegularizer`. Several outputs need a `target`.

    Examples:
        >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: 3 * x)])
        >>> value = kgrad.Monotonic(1.0, decreasing=[0], target=0)(model, np.ones((4, 2)))
        >>> ops.convert_to_numpy(value).item()
        9.0
    """

    def __init__(
        self,
        factor: float,
        *,
        increasing: Sequence[int | str] = (),
        decreasing: Sequence[int | str] = (),
        feature_names: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(factor, **kwargs)
        self.feature_names = require_feature_names(feature_names)
        self.increasing = _features("increasing", increasing)
        self.decreasing = _features("decreasing", decreasing)
        if not self.increasing + self.decreasing:
            raise ValueError("`Monotonic` needs a feature in `increasing` or `decreasing`.")
        self._refuse_repeats([*self.increasing, *self.decreasing])

    def per_example(self, context: Context) -> Tensor:
        if self.target is None and example_size([context.outputs]) > 1:
            raise ValueError(
                "`Monotonic` needs `target` to say which output is monotone. "
                f"Received an output of shape {tuple(context.outputs.shape)}"
            )
        gradients = input_gradients(context)
        signed = [(-1, feature) for feature in self.increasing]
        signed += [(1, feature) for feature in self.decreasing]
        wrong = [ops.relu(sign * self._slopes(gradients, feature)) for sign, feature in signed]
        return sum(sum_rows(ops.square(slopes)) for slopes in wrong)

    def get_config(self) -> Config:
        features = {"increasing": list(self.increasing), "decreasing": list(self.decreasing)}
        named = {"feature_names": list(self.feature_names)} if self.feature_names else {}
        return {**super().get_config(), **features, **named}

    def _note_columns(self, x: Data) -> None:
        features = self.increasing + self.decreasing
        if not is_frame(x) or not any(isinstance(each, str) for each in features):
            return
        names = list(map(str, x.columns))
        known = list(self.feature_names or names)
        if known != names and len(known) == len(names) and set(known) == set(names):
            raise ValueError(
                "A model reads a DataFrame by position, so its columns must stay in the order "
                f"{known}. Reorder them. Received: {names}"
            )
        self.feature_names = self.feature_names or names

    def _slopes(self, gradients: dict[str, Tensor], feature: int | str) -> Tensor:
        if isinstance(feature, str) and feature in gradients:
            return at_least_float32(gradients[feature])
        if isinstance(feature, str) and self.feature_names and len(gradients) == 1:
            require_feature_names(self.feature_names, tree.flatten(gradients)[0].shape[-1])
            (feature,) = numbered([feature], self.feature_names)
        if isinstance(feature, str) or len(gradients) > 1:
            raise ValueError(
                f"A feature must name an input that has a derivative, one of {list(gradients)}, or "
                "be a column of the only one (choose it with `wrt`), by number or from "
                f"`feature_names`. Received: {feature!r}"
            )
        (gradient,) = tree.flatten(gradients)
        gradient = gradient[:, None] if len(gradient.shape) == 1 else gradient
        width = gradient.shape[-1]
        if not -width <= feature < width:
            raise ValueError(
                f"The input has {width} columns, so a column must be 0 to {width - 1}. "
                f"Received: {feature}"
            )
        listed = [each for each in (*self.increasing, *self.decreasing) if each not in gradients]
        columns = numbered(listed, self.feature_names)
        self._refuse_repeats([column % width for column in columns if -width <= column < width])
        return at_least_float32(gradient[..., feature])

    def _refuse_repeats(self, features: Sequence[int | str]) -> None:
        if len(set(features)) < len(features):
            raise ValueError(
                "Each feature may be listed once, as increasing or as decreasing. Received: "
                f"increasing={list(self.increasing)}, decreasing={list(self.decreasing)}"
            )


def _features(name: str, value: Structure) -> tuple[int | str, ...]:
    listed = list(value) if hasattr(value, "__iter__") and not isinstance(value, str) else [value]
    if not all(
        isinstance(item, numbers.Integral | str) and not isinstance(item, bool) for item in listed
    ):
        raise TypeError(
            f"`{name}` must list column numbers or input names. Received: {name}={value!r}"
        )
    return tuple(item if isinstance(item, str) else int(item) for item in listed)
