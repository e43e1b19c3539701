"""The LiteRT format."""

from collections.abc import Callable, Mapping

import numpy as np

from kgrad._export.lowering.converters import to_litert
from kgrad._export.lowering.rewriting import Lowered

RUNTIME, MODULES = "LiteRT", ("ai_edge_litert.interpreter",)


def serialize(lowered: Lowered, names: Mapping[str, str]) -> bytes:
    """The file's bytes. `names` has the name for each input and output of `lowered`."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(to_litert(lowered), 0)
    (signature,) = model.signatureDefs
    graph, stored = model.subgraphs[signature.subgraphIndex], set()
    for given in list(signature.inputs):
        if (weight := lowered.weights.get(given.name.decode())) is not None:
            model.buffers.append(buffer := schema.BufferT())
            buffer.data = weight.reshape(-1).view("uint8")
            graph.tensors[given.tensorIndex].buffer = len(model.buffers) - 1
            stored.add(given.tensorIndex)
            signature.inputs.remove(given)
    graph.inputs = [tensor for tensor in graph.inputs if tensor not in stored]
    # A reshaped weight is the same bytes. As a constant, the runtime packs it once.
    for op in list(graph.operators):
        code = model.operatorCodes[op.opcodeIndex].builtinCode
        if code == schema.BuiltinOperator.RESHAPE and op.inputs[0] in stored:
            graph.tensors[op.outputs[0]].buffer = graph.tensors[op.inputs[0]].buffer
            stored.add(op.outputs[0])
            graph.operators.remove(op)
    for end in (*signature.inputs, *signature.outputs):
        end.name = graph.tensors[end.tensorIndex].name = names[end.name.decode()]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def load(content: bytes) -> Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(model_content=content).get_signature_runner()
    return lambda inputs: runner(**inputs)
