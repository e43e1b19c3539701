"""Run `tf2onnx` and LiteRT's converter on a lowered graph, whose weights stay inputs."""

import re
from typing import Any

import tensorflow as tf

from kgrad._backend.interface import Tensor
from kgrad._export.lowering.measuring import UnsupportedOperator
from kgrad._export.lowering.rewriting import Lowered

ONNX_OPSET = 18


def to_onnx(lowered: Lowered) -> Any:
    """A `ModelProto`, in which an operator that `tf2onnx` does not know keeps its old type."""
    from tf2onnx import convert

    def choose(_: object, node: Any, *__: object, **___: object) -> None:
        node.type = "Where"  # `tf2onnx` would multiply by the flags, and so let NaN through.

    function, specs = _as_function(lowered)
    handlers: dict[str, tuple[Any, list[str]]] = {"SelectV2": (choose, [])}
    return convert.from_function(function, specs, ONNX_OPSET, custom_op_handlers=handlers)[0]


def to_litert(lowered: Lowered) -> bytes:
    """Convert with built-in operators only, or raise `UnsupportedOperator`."""
    function, specs = _as_function(lowered)
    traced = function.get_concrete_function(*specs)
    try:
        return tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module()).convert()
    except Exception as error:  # The converter's class is private. Every error is raised again.
        if named := re.search(r"'tfl?\.(\w+)' op", str(error)):
            raise UnsupportedOperator(named[1], lowered.name_of_first(named[1])) from error
        raise


def _as_function(lowered: Lowered) -> tuple[Any, list[tf.TensorSpec]]:
    graph, names = lowered.graph.as_graph_def(), [tensor.name for tensor in lowered.outputs]
    specs = [tf.TensorSpec(each.shape, each.dtype, each.op.name) for each in lowered.inputs]

    def call(*inputs: Tensor) -> dict[str, Tensor]:
        given = {spec.name: tensor for spec, tensor in zip(specs, inputs)}
        outputs = tf.graph_util.import_graph_def(graph, given, names, name="")
        return {tensor.op.name: output for tensor, output in zip(lowered.outputs, outputs)}

    return tf.function(call, autograph=False), specs
