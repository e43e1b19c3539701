"""The ONNX format."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from kgrad._export.lowering.converters import to_onnx
from kgrad._export.lowering.measuring import UnsupportedOperator
from kgrad._export.lowering.rewriting import Lowered

RUNTIME, MODULES = "ONNX Runtime", ("onnx", "onnxruntime", "tf2onnx")


def serialize(lowered: Lowered, names: Mapping[str, str]) -> bytes:
    """The file's bytes. `names` has the name for each input and output of `lowered`."""
    import onnx

    model = to_onnx(lowered)
    graph = model.graph
    for node in _nodes(graph):
        if node.domain or not onnx.defs.has(node.op_type):
            raise UnsupportedOperator(node.op_type, node.name)
        # TensorFlow's op adds up the values of a repeated index, and `tf2onnx` keeps only one.
        if node.op_type == "ScatterND" and re.search(r"/ScatterNd(_\d+)?$", node.name):
            node.attribute.append(onnx.helper.make_attribute("reduction", "add"))
    for given in list(graph.input):
        if (weight := lowered.weights.get(given.name)) is not None:
            graph.initializer.append(onnx.numpy_helper.from_array(weight, given.name))
            graph.input.remove(given)
    for node in _nodes(graph):
        for edges in (node.input, node.output):
            edges[:] = [names.get(name, name) for name in edges]
    for end in (*graph.input, *graph.output):
        end.name = names[end.name]
        for size in end.type.tensor_type.shape.dim[:1]:
            if not size.HasField("dim_value"):
                size.dim_param = "batch"
    return model.SerializeToString()


def load(content: bytes) -> Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs)))


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            # An attribute may hold a graph, such as the body of a loop.
            if attribute.HasField("g"):
                yield from _nodes(attribute.g)
