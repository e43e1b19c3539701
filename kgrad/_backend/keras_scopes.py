"""Keras's scopes and the storage of its variables. Undocumented, and pinned in `tests/backend`."""

import collections
import sys
from collections.abc import Iterable
from typing import Any, Self

import keras

Tensor = Any


class Scope(keras.StatelessScope):
    """A stateless scope that nests, and records what happens in it.

    Variables read as in `values` (uncast), else as in the enclosing scope. Assignments and
    `add_loss` terms stay inside until `replay` is given them.
    """

    def __init__(self, values: Iterable[tuple[keras.Variable, Tensor]] = ()) -> None:
        super().__init__(collect_losses=True)
        self.state_mapping.update((id(variable), value) for variable, value in values)
        self.original_scope: Any = None
        #: Every variable that was read, by id, in the order of first reading.
        self.reads: dict[int, keras.Variable] = {}
        #: A scope, perhaps closed by now, that is asked for a weight before the enclosing one.
        self.earlier: keras.StatelessScope | None = None
        #: How often each variable was assigned, by id.
        self.assignments: collections.Counter[int] = collections.Counter()
        #: Whether a gradient passes by an assignment, as it does where variables are changed in
        #: place. Otherwise it goes into the assigned value. Inner scopes inherit this.
        self.is_in_place = False
        #: If not, it only notes assignments. A value from a traced branch cannot be used after it.
        self.keeps_values = True
        self._assigned: dict[int, keras.Variable] = {}
        self._loss_owners: dict[int, keras.Layer] = {}

    def __enter__(self) -> Self:
        super().__enter__()
        self.is_in_place |= getattr(self.original_scope, "is_in_place", False)
        return self

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        self.reads.setdefault(id(variable), variable)
        value = self.state_mapping.get(id(variable))
        if value is None and self.earlier is not None and not is_seed_state(variable):
            value = self.earlier.get_current_value(variable)
        if value is None and self.original_scope is not None:
            value = self.original_scope.get_current_value(variable)
        if value is None and variable.regularizer is not None:
            return _own_value(variable)  # Keras would hand the regularizer this `None`.
        return value

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        variable, value = update
        if self.is_in_place and "float" in str(value.dtype):
            value = keras.ops.stop_gradient(value)
            if variable.trainable:
                (before,) = current_values([variable])
                value += before - keras.ops.stop_gradient(before)
        self._assigned[id(variable)] = variable
        self.assignments[id(variable)] += 1
        if self.keeps_values:
            super().add_update((variable, value))

    def add_loss(self, loss: Tensor) -> None:
        # A loss counts only for the layer that added it, and `Layer.add_loss` does not say which.
        self._loss_owners[id(loss)] = sys._getframe(1).f_locals["self"]
        super().add_loss(loss)

    def effects(self) -> tuple[list[Tensor], list[Tensor]]:
        """The assigned values and the added losses."""
        return [self.state_mapping[key] for key in self._assigned], list(self.losses)

    @property
    def assigned(self) -> list[keras.Variable]:
        return list(self._assigned.values())

    @property
    def used(self) -> list[keras.Variable]:
        """The variables that were read or assigned."""
        return list((self.reads | self._assigned).values())

    def values_of(self, variables: Iterable[keras.Variable]) -> list[Tensor]:
        """The latest values of variables that this scope was given."""
        return [self.state_mapping[id(variable)] for variable in variables]

    def forget(self, variables: Iterable[keras.Variable]) -> None:
        """Leave what was assigned to these out of the effects."""
        for variable in variables:
            self._assigned.pop(id(variable), None)

    def replay(self, effects: tuple[list[Tensor], list[Tensor]] | None = None) -> None:
        """After leaving the scope, apply its effects, or the given stand-ins for them."""
        values, losses = effects or self.effects()
        for variable, value in zip(self._assigned.values(), values):
            variable.assign(value)
        for original, loss in zip(self.losses, losses):
            self._loss_owners[id(original)].add_loss(loss)
        if self.original_scope is not None and self.losses:
            # Layers know their losses by id, so no later tensor may reuse one of these.
            self.original_scope.__dict__.setdefault("retired_scopes", []).append(self)


def scoped_value(variable: keras.Variable) -> tuple[bool, Tensor | None]:
    """Whether a stateless scope is open, and the value that it gives `variable`."""
    with keras.StatelessScope(initialize_variables=False) as probe:
        scope = probe.original_scope
    return (False, None) if scope is None else (True, scope.get_current_value(variable))


def current_values(variables: Iterable[keras.Variable]) -> list[Tensor]:
    """What the variables read as, but not cast to the dtype of a layer that is running."""
    with keras.StatelessScope(initialize_variables=False) as probe:
        scope = probe.original_scope

    def value_of(variable: keras.Variable) -> Tensor:
        value = None if scope is None else scope.get_current_value(variable)
        return _own_value(variable) if value is None else value

    return list(map(value_of, variables))


def _own_value(variable: keras.Variable) -> Tensor | None:
    """A variable that was made in a scope has only its initializer until that scope ends."""
    if variable._value is None and variable._initializer is not None:
        return variable._initializer(variable._shape, dtype=variable._dtype)
    return variable._value


def in_stateless_scope() -> bool:
    with keras.StatelessScope(initialize_variables=False) as probe:
        return probe.original_scope is not None


def in_discovery() -> bool:
    """Whether a trace only finds out which variables it uses, and is then thrown away."""
    with keras.StatelessScope(initialize_variables=False) as scope:
        while scope is not None and getattr(scope, "keeps_values", True):
            scope = scope.original_scope
    return scope is not None


def in_symbolic_scope() -> bool:
    """Whether Keras is only working out shapes."""
    with keras.SymbolicScope() as probe:
        return probe.original_scope is not None


def is_seed_state(variable: keras.Variable) -> bool:
    """Whether it is the pair of seed and counter that a `SeedGenerator` assigns at each draw."""
    return variable.name == "seed_generator_state"


def stored_value(variable: keras.Variable) -> Tensor | None:
    """The variable's own storage: `None` before initialisation and while JAX's `fit` holds it."""
    return variable._value
