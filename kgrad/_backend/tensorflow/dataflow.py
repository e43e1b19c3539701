"""TensorFlow's graphs, as `dataflow` reads them."""

import tensorflow as tf

from kgrad._backend.dataflow import Node, hidden_in
from kgrad._backend.interface import Flat, Tensor

#: The name of the `stop_gradient` by which a rule replaces a forward pass.
DETACH = "kgrad_detach"
_KINDS = {
    "StopGradient": "stop",
    "PyFunc": "host",
    "PyFuncStateless": "host",
    "EagerPyFunc": "host",
}


def hidden_sources(sources: list[Tensor], results: list[Tensor], *, by_stops: bool) -> set[int]:
    """`hidden_in` for tensors that belong to one TensorFlow graph."""
    operations = sources[0].graph.get_operations()
    start = min(operations.index(source.op) for source in sources)
    nodes = (
        Node(
            _KINDS.get(op.type, "op"),
            [tensor.ref() for tensor in op.inputs],
            [tensor.ref() for tensor in op.outputs if tensor.dtype.is_floating],
        )
        for op in operations[start:]
        if op.type not in ("ZerosLike", "OnesLike") and DETACH not in op.name
    )
    starts, ends = ([tensor.ref() for tensor in each] for each in (sources, results))
    return hidden_in(nodes, starts, ends, by_stops=by_stops)


def traced_host_sources(fn: Flat, tensors: list[Tensor]) -> set[int] | None:
    found: set[int] = set()

    def examine(*sources: Tensor) -> None:
        found.update(hidden_sources(list(sources), fn(list(sources)), by_stops=False))

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
    try:
        tf.function(examine, autograph=False).get_concrete_function(*specs)
    except (AttributeError, NotImplementedError, TypeError, ValueError):
        # Code that needs the values of its tensors cannot be traced.
        return None if tf.executing_eagerly() else set()
    return found


def needed_for(results: list[Tensor]) -> list[tf.Operation]:
    """The ops of the present graph that run for these results or for an effect, in order."""
    needed, found = {result.op.name for result in results if tf.is_symbolic_tensor(result)}, []
    for op in reversed(tf.compat.v1.get_default_graph().get_operations()):
        reads = op.type in ("ReadVariableOp", "ResourceGather", "VariableShape")
        if op.name in needed or (op.op_def.is_stateful and not reads):
            needed.update(each.name for each in (*(t.op for t in op.inputs), *op.control_inputs))
            found.append(op)
    return found[::-1]
