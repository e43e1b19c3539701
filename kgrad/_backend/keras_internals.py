"""Undocumented Keras behaviour that kgrad relies on; `tests/backend` pins it."""

import concurrent.futures
import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import keras

from kgrad._backend.private_names import private

Tensor = Any
Result = TypeVar("Result")

CUDNN = "use_cudnn"
#: A layer avoids its fused kernels if these attributes are `False`.
UNFUSED = (CUDNN, "_flash_attention")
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
    *("_jax_state", "_jax_state_synced", "_torch_params", "_trainer_state", "ddp_model"),
    *("_trainable_variable_shardings", "_non_trainable_variable_shardings"),
    *("_optimizer_variable_shardings", "_metrics_variable_shardings"),
    *(["training"] if keras.config.backend() == "torch" else []),
    *("_tracked", "_saved_model_inputs_spec", "_saved_model_args_spec", "_saved_model_kwargs_spec"),
}


def call_without_node(layer: keras.Layer, call: Callable[[], Any]) -> Any:
    """Make a symbolic `call` of `layer` that leaves no node, as saved graphs count them."""
    count = len(layer._inbound_nodes)
    result = call()
    del layer._inbound_nodes[count:]
    return result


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


def made_trainable(layer: keras.Layer) -> list[keras.Variable]:
    """The weights of it and its sublayers that were created trainable, frozen or not."""
    return [weight for each in layer._flatten_layers() for weight in each._trainable_variables]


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

    def value(self) -> Tensor:
        """What it adds to the compiled loss."""
        loss = self.loss(self.y_true, self.y_pred, self.sample_weight)
        return loss if self.weight is None else loss * self.weight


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


def takes_logits(loss: keras.Loss) -> bool:
    return bool(loss._fn_kwargs.get("from_logits"))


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


def masked_head_parts(head: Any) -> tuple[keras.Layer, keras.Variable | None, keras.Variable]:
    """The last inner layer of keras-hub's `MaskedLMHead`, its own kernel if any, and its bias."""
    return head._intermediate_layer_norm, getattr(head, "_kernel", None), head._bias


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
    backend = private(keras.ops.sin.__module__, "backend", "correct the framework's gradients")
    return getattr(getattr(backend, "ops", backend), name)  # Keras 3.16 moved them.


def home_of_convert_to_numpy() -> Any:
    """The module in which `keras.ops.convert_to_numpy` looks up this back end's function."""
    backend = private(keras.ops.sin.__module__, "backend", "follow NumPy")
    return backend.ops.core if hasattr(backend, "ops") else backend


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
