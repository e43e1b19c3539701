"""Several optimizers, each for a part of the model, which travel through `fit` as one."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kgrad._backend import Tensor
from kgrad._backend.keras_internals import steps_taken
from kgrad._backend.keras_training import innermost_optimizers, moving_averages, weights_known_to
from kgrad._core.structures import describe, distinct
from kgrad._core.tensors import is_float
from kgrad._core.types import Config
from kgrad._structure.layer_tree import all_layers

Part = str | None


class OptimizerGroup(keras.Optimizer):
    """What Keras and its callbacks see as the `optimizer` of a trainer that has several."""

    def __init__(self, members: Mapping[str, keras.Optimizer]) -> None:
        super().__init__(learning_rate=0.0, name="optimizer_group")
        # A file lists the members by position, which must not follow the order of the dict.
        self.parts = tuple(sorted(members))
        self.members = tuple(members[part] for part in self.parts)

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
        """The trainer builds the members, each on its own weights."""
        self.built = True

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        raise TypeError(
            "This trainer has several optimizers. Step one with `self.apply_gradients(gradients, "
            f"part)`, where `part` is one of {list(self.parts)}."
        )

    def finalize_variable_values(self, var_list: Any) -> None:
        for optimizer in innermost_optimizers(self):
            if optimizer.built and steps_taken(optimizer):
                optimizer.finalize_variable_values(weights_known_to(optimizer))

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
    return OptimizerGroup(scaled_members)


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


def all_weights_of(model: keras.Model, part: Part) -> list[keras.Variable]:
    """The frozen ones too."""
    holders = holders_of(model, part)
    return distinct(w for h in holders for w in (h.weights if isinstance(h, keras.Layer) else [h]))


def state_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Its variables. Under loss scaling, Keras fails to list one of `Nadam`'s."""
    attributes = (x for inner in innermost_optimizers(optimizer) for x in vars(inner).values())
    return distinct(
        [*optimizer.variables, *(x for x in attributes if isinstance(x, keras.Variable))]
    )


def start_averages(optimizer: keras.Optimizer) -> None:
    """Until its first step, Keras's average of a weight is zero, and may be swapped in as such."""
    for inner in innermost_optimizers(optimizer):
        if (pairs := moving_averages(inner)) and not steps_taken(inner):
            for weight, average in pairs:
                average.assign(ops.copy(weight.value))


def require_trained(
    model: keras.Model, reads: Mapping[int, keras.Variable], assigned: Iterable[keras.Variable]
) -> None:
    """Raise if a loss reads a trainable variable that nothing would ever change.

    A network of the trainer's that has no optimizer, such as a teacher, is left out on purpose.
    """
    parts = (all_weights_of(model, part) for part in model.optimizers)
    networks = (layer.weights for layer in all_layers(model)[1:])
    known = {id(variable) for each in (*parts, *networks, assigned) for variable in each}
    strays = [
        v.path for key, v in reads.items() if key not in known and v.trainable and is_float(v)
    ]
    if strays:
        raise ValueError(
            f"The loss reads the trainable variable(s) {strays[:5]}, which no optimizer would "
            "train. Create them once, outside the step, and make each, or its layer, an attribute "
            f"of '{model.name}' that an optimizer has. If one is meant to stay as it is, give it "
            "`trainable=False`."
        )


def advice_on_attributes(model: keras.Model) -> str:
    """What to write in place of the optimizers that are kept as attributes, if there are any."""
    compiled = set(map(id, innermost_optimizers(model.optimizer) if model.compiled else ()))
    kept = [
        name
        for name, value in vars(model).items()
        if isinstance(value, keras.Optimizer) and name != "optimizer"
        if not compiled.issuperset(map(id, innermost_optimizers(value)))
    ]
    if not kept:
        return ""
    attributes = {**vars(model), **vars(model).get("_modules", {})}
    networks = [name for name, value in attributes.items() if isinstance(value, keras.Layer)]

    def part_of(name: str) -> str:
        """As "d_optimizer" stands for "discriminator"."""
        stem = re.sub("_?opt[a-z]*_?", "", name)
        fitting = [each for each in networks if each.startswith(stem)]
        return fitting[0] if len(fitting) == 1 else f"<the network of {name}>"

    pairs = ", ".join(f'"{part_of(name)}": {name}' for name in kept)
    return (
        f"\n'{model.name}' keeps the optimizer(s) {kept} as attributes, where Keras would not save "
        "them. Give them to `compile`, or to `super().compile` in your own, by the attribute that "
        "each one trains. Then name that attribute in the step:\n"
        f"    trainer.compile(optimizer={{{pairs}}})\n"
        f'    loss = self.update(loss_function, "{part_of(kept[0])}")'
    )
