"""Undocumented Keras behaviour that kgrad relies on; `tests/backend` pins it."""

import collections
import concurrent.futures
import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

import keras

Tensor = Any
Result = TypeVar("Result")

#: The attributes by which layers choose fused kernels, and the values that avoid those.
UNFUSED = {"use_cudnn": False, "_flash_attention": False}
#: The method by which `Layer.losses` gets the terms of the weights' regularizers.
REGULARIZATION_LOSSES = "_get_regularization_losses"
#: Where, on TensorFlow, a sigmoid or softmax leaves its argument for a cross-entropy to find.
LOGITS = "_keras_logits"
#: Set by `keras.RematScope`.
REMAT_MODE = "_remat_mode"

#: Whether JAX's `fit` hands over the batches of one execution as one element.
STACKS_STEPS = tuple(map(int, re.findall(r"\d+", keras.__version__)[:2])) >= (3, 16)
#: What calling, compiling, training or saving writes on a layer, with no effect on its outputs.
BOOKKEEPING = {
    *("built", "build", "quantize", "_called", "_build_shapes_dict", "_path", "_parent_path"),
    *("_inbound_nodes", "_outbound_nodes", "_nodes", "_nodes_by_depth", "_operations_by_depth"),
    *("_losses", "_loss_ids", "_losses_override", "_metrics", "_tracker", "_lock"),
    *("compiled", "loss", "optimizer", "history", "steps_per_execution", "_steps_per_execution"),
    *("train_function", "test_function", "predict_function", "_jit_compile", "_run_eagerly"),
    *("stop_training", "stop_evaluating", "stop_predicting", "_initial_epoch", "_initial_step"),
    *("_loss_tracker", "_compile_loss", "_compile_metrics", "_compile_config"),
    *("_compiled_trainable_state", "_eval_epoch_iterator", "_distribute_strategy"),
    *("_jax_state", "_jax_state_synced", "_torch_params", "_kgrad_training", "ddp_model"),
    *("_trainable_variable_shardings", "_non_trainable_variable_shardings"),
    *("_optimizer_variable_shardings", "_metrics_variable_shardings"),
    *(["training"] if keras.config.backend() == "torch" else []),
    *("_tracked", "_saved_model_inputs_spec", "_saved_model_args_spec", "_saved_model_kwargs_spec"),
}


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


def call_without_node(layer: keras.Layer, call: Callable[[], Any]) -> Any:
    """Make a symbolic `call` of `layer` that leaves no node, as saved graphs count them."""
    count = len(layer._inbound_nodes)
    result = call()
    del layer._inbound_nodes[count:]
    return result


def is_seed_state(variable: keras.Variable) -> bool:
    """Whether it is the pair of seed and counter that a `SeedGenerator` assigns at each draw."""
    return variable.name == "seed_generator_state"


def stored_value(variable: keras.Variable) -> Tensor | None:
    """The variable's own storage: `None` before initialisation and while JAX's `fit` holds it."""
    return variable._value


@contextlib.contextmanager
def unlocked(layer: keras.Layer) -> Iterator[None]:
    """Lets a built layer add weights."""
    layer._tracker.unlock()
    try:
        yield
    finally:
        layer._tracker.lock()


def direct_sublayers(layer: keras.Layer) -> list[keras.Layer]:
    if isinstance(layer, keras.Model):
        return layer.layers
    return layer._flatten_layers(include_self=False, recursive=False)


def own_weights(layer: keras.Layer) -> tuple[list[keras.Variable], list[keras.Variable]]:
    """Two lists: the weights that were created trainable, frozen or not, and the others."""
    return list(layer._trainable_variables), list(layer._non_trainable_variables)


def own_metrics(model: keras.Model) -> list[keras.Metric]:
    """The metrics that the model holds as attributes, without those that `compile` made."""
    return list(model._metrics)


class LossTerm(NamedTuple):
    """One loss, and what it is applied to."""

    loss: keras.Loss
    weight: float | None
    y_true: Tensor
    y_pred: Tensor
    sample_weight: Tensor | None


def compiled_loss_terms(
    compiled: keras.Loss, y: Tensor, y_pred: Tensor, sample_weight: Tensor
) -> list[LossTerm]:
    """The terms of the compiled loss, as Keras itself pairs losses, weights and outputs."""
    terms: list[LossTerm] = []

    def record(entry: Any, *arguments: Tensor) -> Tensor:
        terms.append(LossTerm(entry.loss, entry.loss_weights, *arguments))
        return keras.ops.zeros(())

    def listen(entries: list[Any]) -> None:
        vars(stand_in).update(
            _flat_losses=[e._replace(loss=functools.partial(record, e)) for e in entries],
            _metrics=[None] * len(entries),
        )

    def build(*structures: Tensor) -> None:
        fresh = type(compiled)(
            compiled._user_loss, compiled._user_loss_weights, output_names=compiled.output_names
        )
        # Building the loss makes variables for its metrics, which are not needed here.
        outside_any_trace(lambda: fresh.build(*structures))
        vars(stand_in).update(vars(fresh))
        listen(fresh._flat_losses)

    stand_in = shallow_copy(compiled)
    if compiled.built:
        listen(compiled._flat_losses)
    else:
        vars(stand_in)["build"] = build
    type(compiled).call(stand_in, y, y_pred, sample_weight)
    return terms


def shallow_copy(loss: keras.Loss) -> keras.Loss:
    """Copy a loss. `copy.copy` would save and load it, which fails for some losses."""
    twin = object.__new__(type(loss))
    vars(twin).update(vars(loss))
    return twin


def from_logits(loss: keras.Loss) -> keras.Loss:
    """A copy of a stock cross-entropy that takes logits."""
    twin = shallow_copy(loss)
    vars(twin)["_fn_kwargs"] = {**loss._fn_kwargs, "from_logits": True}
    return twin


def schedule_of(optimizer: keras.Optimizer) -> Callable[[Tensor], Tensor] | None:
    """The optimizer's learning rate as a function of its `steps_taken`, if it is one."""
    rate = getattr(getattr(optimizer, "inner_optimizer", optimizer), "_learning_rate", None)
    return rate if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule) else None


def steps_taken(optimizer: keras.Optimizer) -> int:
    """Unlike `iterations`, this also counts the steps that only accumulate gradients."""
    return int(getattr(optimizer, "inner_optimizer", optimizer)._iterations.numpy())


def compiled_loss(model: keras.Layer) -> keras.Loss | None:
    """The object that `compile` made of `loss` and `loss_weights`."""
    return getattr(model, "_compile_loss", None)


def compiled_loss_arguments(compiled: keras.Loss) -> tuple[Any, Any]:
    """The `loss` and `loss_weights` that `compile` was given."""
    return compiled._user_loss, compiled._user_loss_weights


@contextlib.contextmanager
def resumed_epoch(model: keras.Model) -> Iterator[Callable[[], int]]:
    """Gives a function for the epoch that `BackupAndRestore` has restored within this context."""
    before, model._initial_epoch = model._initial_epoch, None
    try:
        yield lambda: model._initial_epoch or 0
    finally:
        model._initial_epoch = before


@contextlib.contextmanager
def undivided(model: keras.Model, batch: Any) -> Iterator[None]:
    """Lets `test_on_batch` take a number of rows that the devices cannot share evenly."""
    distribution = keras.distribution.distribution()
    if distribution is not None:
        # What is made here outlives the context, so it must still be laid out over the devices.
        model._symbolic_build(data_batch=batch)
        model.make_test_function()
    keras.distribution.set_distribution(None)
    try:
        yield
    finally:
        keras.distribution.set_distribution(distribution)


def outside_any_trace(action: Callable[[], Result]) -> Result:
    """Run `action` eagerly. Keras's scopes and the frameworks' traces all belong to a thread."""
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        return executor.submit(action).result()


def serialize_shared(model: keras.Layer) -> dict[str, Any]:
    """Serialise `model` so that its other uses in the same file load as the same object."""
    config = keras.saving.serialize_keras_object(model)
    # Keras marks the first use when it meets the second, by which time this dict has been copied.
    config["shared_object_id"] = id(model)
    return config


def float64_is_honoured() -> bool:
    """Whether Keras's ops keep float64. On JAX and torch they do so only when told to."""
    if keras.backend.result_type("float64", "float64") != "float64":
        return False
    return "float64" in str(keras.ops.add(*[keras.ops.ones((), "float64")] * 2).dtype)


def float64_advice() -> str:
    """How to get float64 on JAX and torch with this Keras. It ends a sentence."""
    setting = "`keras.config.set_x64_mode('explicit_x64')` before building the model"
    if hasattr(keras.config, "set_x64_mode"):
        return f"call {setting}"
    return f"use the TensorFlow back end, or upgrade to Keras 3.16 and call {setting}"


def backend_ops(name: str) -> Any:
    """The module, such as "numpy", in which Keras implements those ops for this back end."""
    backend = sys.modules[keras.ops.sin.__module__].backend
    return getattr(getattr(backend, "ops", backend), name)  # Keras 3.16 moved them.


class GraphCall(NamedTuple):
    """One call of a layer or an op in a Functional graph."""

    operation: keras.Operation
    #: The symbolic tensors among its arguments.
    inputs: list[Tensor]
    outputs: list[Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def graph_steps(graph: keras.Function) -> list[GraphCall]:
    """The calls of a Functional graph, in the order in which they run."""
    return [
        GraphCall(n.operation, n.input_tensors, n.outputs, n.arguments.args, n.arguments.kwargs)
        for depth in sorted(graph._nodes_by_depth, reverse=True)
        for n in graph._nodes_by_depth[depth]
        if n.input_tensors
    ]


def graph_of(model: keras.Layer) -> keras.Function | None:
    """The graph that Keras has recorded for a Functional or Sequential model."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    return graph if isinstance(graph, keras.Function) else None


_outermost = keras.layers.Identity(name="outermost", dtype="float32")


@contextlib.contextmanager
def keeping_losses() -> Iterator[None]:
    """Lets a model be called without clearing the `losses` that its last call left.

    The outermost layer of a call clears them, so another layer takes that place.
    """
    _outermost._get_call_context()
    try:
        yield
    finally:
        _outermost._maybe_reset_call_context()
