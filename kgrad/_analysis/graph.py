"""What a Functional or Sequential model is known to do from its graph, without running it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import tree

from kgrad._analysis.verdicts import Head, Rows, Verdict, strictest
from kgrad._backend.keras_internals import GraphCall, direct_sublayers, graph_of, graph_steps
from kgrad._core.protocols import Adds, Readable, Wraps
from kgrad._core.structures import blank_like
from kgrad._core.taps import is_replaced, untapped
from kgrad._core.types import Structure
from kgrad._structure.layer_tree import is_kgrads, is_plain_dense, unwrap
from kgrad._structure.stock import (
    AXIS_OPS,
    NOISE_LAYERS,
    WEIGHTED_LAYERS,
    layer_keeps_rows,
    mixes_rows,
    op_keeps_rows,
    stock_name,
)

# A keras-hub task's `__call__` only refuses strings.
_STOCK_MODULES = ("keras.", "keras_hub.src.utils.pipeline_model")
# These can turn plain values into a distribution, so their head is left to a probe.
_MAY_NORMALIZE = AXIS_OPS | {"Attention", "AdditiveAttention", "Dot", "UnitNormalization"}


class Reading(NamedTuple):
    """What the graph shows of one tensor."""

    #: `UNKNOWN` if something on the way to it cannot be read.
    rows: Verdict[Rows]
    head: Head = Head()


_STOCK = Verdict(Rows.INDEPENDENT, "it is made of stock layers and ops that keep the rows apart")


def read_outputs(model: keras.Layer, inputs: Sequence[Reading] = ()) -> list[Reading] | None:
    """A reading of each of the model's outputs, or `None` if it has no graph to read."""
    if (graph := stock_graph(model)) is None:
        return _read_own_layer(model)
    start = inputs or [Reading(_STOCK, Head("plain"))] * len(graph.inputs)
    readings = dict(zip(map(id, graph.inputs), start))
    for call in graph_steps(graph):
        given = [readings[id(tensor)] for tensor in call.inputs]
        readings.update(zip(map(id, call.outputs), _read_call(call, given)))
    return [readings[id(tensor)] for tensor in graph.outputs]


def stock_graph(model: keras.Layer) -> Any:
    """The graph that calling the model runs, unless the user's own code takes part in the call."""
    if _is_known_own_layer(model) and (inner := unwrap(model, Adds.SAME_OUTPUTS)) is not model:
        return stock_graph(inner)
    methods = (type(model).call, type(model).__call__)
    is_stock = all(each.__module__.startswith(_STOCK_MODULES) for each in methods)
    return graph_of(model) if is_stock and not is_replaced(model, "call") else None


def graph_layout(model: keras.Layer) -> Structure:
    """The structure of the outputs of a model that has a `stock_graph`."""
    outputs: Any = getattr(stock_graph(model), "output", None)
    is_single = isinstance(outputs, list | tuple) and len(outputs) == 1
    return blank_like(outputs[0] if is_single else outputs)  # Keras unpacks a list of one.


def _read_own_layer(layer: keras.Layer) -> list[Reading] | None:
    """kgrad's own wrapper around one output of a model keeps the rows apart if that model does."""
    is_one_output = isinstance(layer, Wraps) and layer._adds is Adds.SELECTION
    return [Reading(_STOCK, Head("plain"))] if is_one_output and can_be_read(layer.model) else None


def _read_call(call: GraphCall, given: list[Reading]) -> list[Reading]:
    operation, rows = call.operation, strictest(each.rows for each in given)
    name = f"{'layer' if isinstance(operation, keras.Layer) else 'op'} '{operation.name}'"
    if _has_plain_arguments(call) and (graph := stock_graph(operation)) is not None:
        if len(graph.inputs) == len(given):
            return read_outputs(operation, given) or []
        if (inner := read_outputs(operation)) is not None:  # It was given masks too.
            return [Reading(strictest([rows, each.rows]), each.head) for each in inner]
    if rows.value is Rows.INDEPENDENT and mixes_rows(call):
        rows = Verdict(Rows.COUPLED, f"{name} acts along the first axis")
    elif rows.value is Rows.COUPLED and stock_name(operation) not in (None, "Lambda"):
        pass  # Stock code does not undo a coupling. The user's own might drop the tensor.
    elif not _keeps_rows(call):
        return [Reading(Verdict(Rows.UNKNOWN, f"{name} cannot be read"))] * len(call.outputs)
    return [Reading(rows, _head_of(call, given))] * len(call.outputs)


def _keeps_rows(call: GraphCall) -> bool:
    layer, ranks = call.operation, [len(tensor.shape) for tensor in call.inputs]
    if not isinstance(layer, keras.Layer):
        return op_keeps_rows(call)
    if not _has_plain_arguments(call):
        return False
    if not _is_known_own_layer(layer):
        return layer_keeps_rows(layer, ranks)
    return ranks[0] > 1 and all(map(can_be_read, direct_sublayers(layer)))


def can_be_read(model: keras.Layer) -> bool:
    """Whether the graph shows that the rows of all outputs are independent."""
    outputs = read_outputs(model)
    return outputs is not None and are_independent(outputs)


def are_independent(readings: Sequence[Reading]) -> bool:
    return all(each.rows.value is Rows.INDEPENDENT for each in readings)


def _is_known_own_layer(layer: keras.Layer) -> bool:
    """Whether it is exactly one of kgrad's layers, and holds no function of the user's."""
    is_declared = isinstance(layer, Readable) and is_kgrads(layer)
    return is_declared and not is_replaced(layer, "call") and layer._keeps_rows()


def _has_plain_arguments(call: GraphCall) -> bool:
    """Whether a layer gets no constant tensor, and is not held in training mode."""
    leaves = tree.flatten([call.args, call.kwargs])
    return call.kwargs.get("training") in (None, False) and all(
        isinstance(leaf, keras.KerasTensor | bool | None) for leaf in leaves
    )


def _head_of(call: GraphCall, given: list[Reading]) -> Head:
    operation, before = call.operation, given[0].head
    if stock_name(operation) == "TimeDistributed":
        operation = operation.layer
    name = "Dense" if is_plain_dense(operation) else stock_name(operation)
    activation = getattr(untapped(vars(operation).get("activation")), "__name__", None)
    axis = getattr(operation, "axis", -1) if name in ("Softmax", "LogSoftmax") else -1
    if name is None or not isinstance(axis, int) or len(call.outputs) > 1:
        return Head()
    if name == "Softmax" or activation in ("softmax", "sparsemax"):
        return Head("distribution", axis=axis)
    if name == "LogSoftmax" or activation == "log_softmax":
        return Head("logits") if axis == -1 else Head()
    if name in (*NOISE_LAYERS, "Identity", "Cast") or _only_scales(operation):
        return before if before.kind != "logits" or name != "Rescaling" else Head()
    # A frozen kernel may merge a distribution's classes, and so keep it one.
    if name in WEIGHTED_LAYERS and operation.trainable:
        return Head("plain")
    is_plain = name not in _MAY_NORMALIZE and all(each.head.kind == "plain" for each in given)
    return Head("plain") if is_plain else Head()


def _only_scales(operation: keras.Operation) -> bool:
    is_rescaling = stock_name(operation) == "Rescaling"
    return is_rescaling and np.ndim(operation.scale) == 0 and not np.any(operation.offset)
