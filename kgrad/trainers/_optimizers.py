"""Several optimizers, each for a part of the model, which travel through `fit` as one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kgrad._backend import Tensor
from kgrad._core.structures import describe, distinct
from kgrad._core.types import Config

Part = str | None


class OptimizerGroup(keras.Optimizer):
    """What Keras and its callbacks see as the `optimizer` of a trainer that has several."""

    def __init__(
        self, members: Mapping[str, keras.Optimizer], weights_of: Callable[[str], list[Any]]
    ) -> None:
        super().__init__(learning_rate=0.0, name="optimizer_group")
        # A file lists the members by position, which must not follow the order of the dict.
        self.parts = tuple(sorted(members))
        self.members = tuple(members[part] for part in self.parts)
        self._weights_of = weights_of

    @property
    def optimizers(self) -> list[keras.Optimizer]:
        """From Keras 3.16 on, the stock callbacks act on each of these."""
        return [getattr(member, "inner_optimizer", member) for member in self.members]

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for member in self.members for variable in member.variables]

    @property
    def iterations(self) -> Tensor:
        """The steps of the member that has taken the most."""
        return functools.reduce(ops.maximum, [member.iterations for member in self.members], 0)

    @property
    def learning_rate(self) -> Any:
        rates = [member.learning_rate for member in self.members]
        numbers = [float(ops.convert_to_numpy(rate)) for rate in rates]
        if not np.allclose(numbers, numbers[0], rtol=1e-6, atol=0):
            shown = ", ".join(f"{part!r}: {rate:g}" for part, rate in zip(self.parts, numbers))
            raise ValueError(
                f"The optimizers have different learning rates ({shown}), so there is no one rate "
                "to read or to schedule. Give each a `LearningRateSchedule`, or write a callback "
                "that sets `self.model.optimizers[part].learning_rate`."
            )
        return rates[0]

    def __setattr__(self, name: str, value: Any) -> None:
        # TensorFlow would read the property before it calls a setter, and that may raise.
        if name != "learning_rate":
            return super().__setattr__(name, value)
        for member in self.members:
            member.learning_rate = value

    def build(self, variables: Any) -> None:
        for part, member in zip(self.parts, self.members):
            if not member.built:
                member.build(self._weights_of(part))
        self.built = True

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        raise TypeError(
            "This trainer has several optimizers. Step one with `self.apply_gradients(gradients, "
            f"part)`, where `part` is one of {list(self.parts)}."
        )

    def finalize_variable_values(self, var_list: Any) -> None:
        for part, member in zip(self.parts, self.members):
            member.finalize_variable_values(self._weights_of(part))

    def save_own_variables(self, store: Any) -> None:
        """Nothing to do: Keras saves each of the `members`."""

    def load_own_variables(self, store: Any) -> None:
        """Nothing to do: Keras loads each of the `members`."""

    def get_config(self) -> Config:
        return dict(zip(self.parts, map(keras.saving.serialize_keras_object, self.members)))


def optimizer_for(model: keras.Model, given: Any, auto_scale_loss: bool) -> keras.Optimizer:
    """What `compile` was given as one optimizer, with loss scaling where a network needs it."""
    is_half = any(layer.dtype_policy.name == "mixed_float16" for layer in [model, *model.layers])

    def scaled(optimizer: keras.Optimizer) -> keras.Optimizer:
        is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        if is_scaled or not (auto_scale_loss and is_half):
            return optimizer
        return keras.optimizers.LossScaleOptimizer(optimizer, name="loss_scale_optimizer")

    if given is not None and (not isinstance(given, Mapping) or "class_name" in given):
        return scaled(keras.optimizers.get(given))
    members = {part: keras.optimizers.get(each) for part, each in (given or {}).items()}
    if None in members.values() or len(distinct(members.values())) < len(members):
        raise ValueError(
            "Each key of `optimizer` needs an optimizer of its own. To train two networks with "
            f"one, keep them in a list, and name that attribute. Received: optimizer={given!r}"
        )
    for part in members:
        holders_of(model, part)
    scaled_members = {part: scaled(member) for part, member in members.items()}
    return OptimizerGroup(scaled_members, functools.partial(weights_of, model))


def holders_of(model: keras.Model, part: Part) -> list[keras.Layer | keras.Variable]:
    """The layers and variables that the attribute `part` holds."""
    if part is None:
        return [model]
    found = getattr(model, part, None) if isinstance(part, str) else None
    holders = tree.flatten(found)
    if not holders or not all(isinstance(each, keras.Layer | keras.Variable) for each in holders):
        raise ValueError(
            f"A key of `optimizer` must name an attribute of '{model.name}' that holds a layer, a "
            f"variable or a list of those. Received: {part!r}, which holds {describe(found)}"
        )
    return holders


def weights_of(model: keras.Model, part: Part) -> list[keras.Variable]:
    return distinct(
        weight
        for holder in holders_of(model, part)
        for weight in (holder.trainable_weights if isinstance(holder, keras.Layer) else [holder])
        if weight.trainable
    )
