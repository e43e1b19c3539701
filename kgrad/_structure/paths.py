"""Whether a graph of stock layers and ops surely has a derivative from one place to an output."""

from collections.abc import Collection, Sequence
from typing import Any

import keras
from keras import tree

from kgrad._backend.keras_internals import GraphCall, graph_of, graph_steps
from kgrad._core.tensors import is_float
from kgrad._structure.layer_tree import all_layers, is_plain_dense
from kgrad._structure.stock import AXIS_OPS, ELEMENTWISE_OPS, LAYERS, hub_name, stock_name

#: These have no derivative in some or all of their float arguments.
_CUTTING = {
    *("Ceil", "Embedding", "Floor", "OnesLike", "Round", "Sign", "StopGradient", "Where"),
    "ZerosLike",
}
_PASSING = (LAYERS | ELEMENTWISE_OPS | AXIS_OPS | {"GetItem", "Matmul", "Transpose"}) - _CUTTING
_ENCODERS = ("TransformerEncoder", "ViTEncoder")


def outputs_reached(model: keras.Layer, source: Any) -> list[bool]:
    """For each output, whether the graph shows a derivative in `source`. `False` proves nothing.

    The source is one of the model's symbolic inputs, or a layer that the graph calls just once.
    """
    graph, calls = graph_of(model), list[GraphCall]()
    if graph is None:
        return []
    reached = _walk(graph, [tensor is source for tensor in graph.inputs], source, calls)
    is_clear = [len(call.outputs) for call in calls] == [1] * isinstance(source, keras.Layer)
    return [flag and is_clear for flag in reached]


def _walk(graph: Any, inputs: Sequence[bool], source: Any, calls: list[GraphCall]) -> list[bool]:
    """`calls` gains the calls of `source`."""
    live = {id(tensor) for tensor, flag in zip(graph.inputs, inputs) if flag and is_float(tensor)}
    for call in graph_steps(graph):
        inner = graph_of(call.operation)
        if call.operation is source or _is_inside(source, call.operation):
            calls.append(call)
            flags = [True] * len(call.outputs)
        elif inner is not None:
            # Several arguments may come in any order, so then only a source inside is followed.
            is_live = len(inner.inputs) == len(call.inputs) == 1 and id(call.inputs[0]) in live
            flags = _walk(inner, [is_live] * len(inner.inputs), source, calls)
        else:
            flags = [_passes(call, live)] * len(call.outputs)
        live.update(id(y) for y, flag in zip(call.outputs, flags) if flag and is_float(y))
    return [id(tensor) in live for tensor in graph.outputs]


def _is_inside(source: Any, operation: keras.Operation) -> bool:
    """In these layers of keras-hub, every inner layer that runs leads on to the output."""
    is_known = hub_name(operation) in (*_ENCODERS, "TokenAndPositionEmbedding")
    return is_known and any(source is layer for layer in all_layers(operation))


def _passes(call: GraphCall, live: Collection[int]) -> bool:
    operation = call.operation
    if not isinstance(operation, keras.Layer):
        return stock_name(operation) in _PASSING and any(id(x) in live for x in call.inputs)
    # A layer's further arguments may be masks, or states that it does not use.
    is_known = stock_name(operation) in _PASSING or is_plain_dense(operation)
    is_known |= hub_name(operation) in _ENCODERS
    has_ids = any(isinstance(each, keras.layers.Embedding) for each in all_layers(operation))
    return is_known and not has_ids and any(id(x) in live for x in tree.flatten(call.args[:1]))
