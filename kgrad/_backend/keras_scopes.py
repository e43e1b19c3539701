"""Keras's scopes and the storage of its variables. Undocumented, and pinned in `tests/backend`."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import keras

from kgrad._backend.patches import LastingPatches, Table
from kgrad._backend.private_names import private

Tensor = Any


class _Open(threading.local):
    #: The innermost of kgrad's scopes on this thread.
    scope: "Scope | None" = None

    def __init__(self) -> None:
        #: Entering it shows which scope is open. It is kept, since a step asks dozens of times.
        self.probe = keras.StatelessScope(initialize_variables=False)


_open = _Open()


class Scope(keras.StatelessScope):
    """A stateless scope that nests, and records what happens in it.

    Assignments and changes to the layers' `losses` stay inside until `replay` is called.

    Args:
        values: What variables read as, uncast. The others read as in the enclosing scope.
        in_place: Whether a gradient passes by an assignment, as it does where variables are changed
            in place. Otherwise it goes into the assigned value. Inner scopes inherit this.
        keeps_values: If not, the scope only notes which variables are assigned. A value from a
            traced branch could not be used after that branch.
    """

    def __init__(
        self,
        values: Iterable[tuple[keras.Variable, Tensor]] = (),
        *,
        in_place: bool = False,
        keeps_values: bool = True,
    ) -> None:
        super().__init__(collect_losses=True)
        self.state_mapping.update((id(variable), value) for variable, value in values)
        self.is_in_place, self.keeps_values = in_place, keeps_values
        self.original_scope: Any = None
        #: Every variable that was read, by id, in the order of first reading.
        self.reads: dict[int, keras.Variable] = {}
        #: A scope, perhaps closed by now, that is asked for a weight before the enclosing one.
        self.earlier: keras.StatelessScope | None = None
        #: How often each variable was assigned, by id.
        self.assignments: collections.Counter[int] = collections.Counter()
        #: Each loss that was added and not cleared since, after the layer that added it.
        self.added_losses: list[tuple[keras.Layer, Tensor]] = []
        self._assigned: dict[int, keras.Variable] = {}
        self._cleared: dict[int, keras.Layer] = {}

    def __enter__(self) -> Self:
        for patches in scope_patches:
            with contextlib.suppress(NotImplementedError):  # The feature that needs them raises it.
                patches.install()
        super().__enter__()
        self._outer, _open.scope = _open.scope, self
        self.is_in_place |= getattr(self.original_scope, "is_in_place", False)
        return self

    def __exit__(self, *error: Any) -> None:
        _open.scope = self._outer
        super().__exit__(*error)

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
        """Keras calls this only if the patches that tell the scope of the layer are missing."""
        _owned_losses.install()

    def clear_losses(self, layer: keras.Layer) -> None:
        self._cleared[id(layer)] = layer
        if self.added_losses:
            inside = set(map(id, layer._flatten_layers()))
            self.added_losses = [pair for pair in self.added_losses if id(pair[0]) not in inside]

    def effects(self) -> tuple[list[Tensor], list[Tensor]]:
        """The assigned values and the added losses."""
        values = [self.state_mapping[key] for key in self._assigned]
        return values, [loss for _, loss in self.added_losses]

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
        for layer in self._cleared.values():
            layer._clear_losses()
        for (layer, _), loss in zip(self.added_losses, losses):
            keras.Layer.add_loss(layer, loss)


def innermost_scope() -> Any:
    """The innermost stateless scope, which need not be kgrad's, or `None`."""
    with _open.probe as probe:
        pass
    return vars(probe).pop("original_scope")  # The probe must not keep that scope's values alive.


def _open_scopes() -> Iterator[Any]:
    scope = innermost_scope()
    while scope is not None:
        yield scope
        scope = scope.original_scope


@contextlib.contextmanager
def outside_scopes() -> Iterator[None]:
    """Step out of all stateless scopes for a while. Leaving a scope opens its `original_scope`."""
    with keras.StatelessScope(initialize_variables=False):
        with keras.StatelessScope(initialize_variables=False) as door:
            door.original_scope = None
        yield


def in_own_scope() -> bool:
    """Whether the innermost stateless scope is a `Scope`."""
    return _open.scope is not None and _open.scope is innermost_scope()


def _add_loss(original: Any, layer: keras.Layer, loss: Any) -> None:
    losses = keras.tree.flatten(loss)
    if not all(map(keras.ops.is_tensor, losses)):
        original(layer, loss)  # This raises Keras's own error.
    innermost_scope().added_losses += [(layer, each) for each in losses]


def own_losses(layer: keras.Layer, scope: Any) -> list[Tensor]:
    """The terms that the layer itself has added. `scope` is the innermost."""
    if isinstance(scope, Scope):
        return [loss for owner, loss in scope.added_losses if owner is layer]
    return layer._get_own_losses()


def _loss_patches() -> Table:
    """Keras keeps on each layer which of a scope's losses are its own, and a call wipes that."""
    for name in ("Layer._get_own_losses", "Layer._clear_losses"):
        private("keras", name, "differentiate a layer that calls `add_loss`")
    return {
        (keras.Layer, "add_loss"): _add_loss,
        (keras.Layer, "_clear_losses"): lambda _, layer: innermost_scope().clear_losses(layer),
        (keras.Layer, "_get_own_losses"): lambda _, layer: own_losses(layer, innermost_scope()),
    }


_owned_losses = LastingPatches(_loss_patches, when=in_own_scope)
#: What makes a scope whole. The first scope that is opened installs them.
scope_patches = [_owned_losses]


def patch_scopes(table: Table | Callable[[], Table]) -> None:
    """Have code that bypasses Keras's variables follow a `Scope`, by means of these patches."""
    scope_patches.append(LastingPatches(table, when=in_own_scope))


def scoped_value(variable: keras.Variable) -> tuple[bool, Tensor | None]:
    """Whether a stateless scope is open, and the value that it gives `variable`."""
    scope = innermost_scope()
    return (False, None) if scope is None else (True, scope.get_current_value(variable))


def current_values(variables: Iterable[keras.Variable]) -> list[Tensor]:
    """What the variables read as, but not cast to the dtype of a layer that is running."""
    scope = innermost_scope()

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
    return innermost_scope() is not None


def scoped_values() -> dict[int, Tensor]:
    """The values that the open scopes give variables, by the ids of those."""
    return dict(collections.ChainMap(*(scope.state_mapping for scope in _open_scopes())))


def has_other_values() -> bool:
    """Whether an open scope gives any variable a value of its own."""
    return any(scope.state_mapping or getattr(scope, "earlier", None) for scope in _open_scopes())


def in_user_scope() -> bool:
    """Whether other weights are in place for a result, and not just for a probe."""
    return getattr(innermost_scope(), "is_in_place", False)


def in_discovery() -> bool:
    """Whether a trace only finds out which variables it uses, and is then thrown away."""
    return not all(getattr(scope, "keeps_values", True) for scope in _open_scopes())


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


def store_values(variables: Iterable[keras.Variable], values: Iterable[Tensor]) -> None:
    """Fill the variables' storage on JAX, without the checks that make `assign` slow."""
    for variable, value in zip(variables, values):
        variable._value = value
