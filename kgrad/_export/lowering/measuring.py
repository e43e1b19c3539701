"""What a graph's tensors are at two batch sizes.

TensorFlow loses track of shapes in a backward pass, and computes them with operators that the
converters lack. Running the graph shows them all, and which of them follow the batch.
"""

import hashlib
import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from kgrad._backend.interface import Tensor
from kgrad._backend.tensorflow.internals import inner_graph

ROWS = (2, 3)
#: The operators that run another graph, and the attributes that name those.
CALLS = {
    **dict.fromkeys(("While", "StatelessWhile"), ("cond", "body")),
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), ("f",)),
}
_OF_SHAPES = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}


class UnsupportedOperator(Exception):
    """Its arguments are the type of the operator, and its name in the graph."""


class Measured:
    """The shapes and constants of a graph, from running it at each batch size in `ROWS`.

    `feeds` holds the values of `inputs` for each of those runs. The inputs at the positions `fixed`
    are constants, and not data.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        feeds: Sequence[Sequence[np.ndarray | None]],
        fixed: Collection[int] = (),
    ) -> None:
        self.inputs, self.outputs, graph = inputs, outputs, outputs[0].graph
        self.operations = needed(outputs)
        self._of_data = {each.op.name for at, each in enumerate(inputs) if at not in fixed}
        self._handed_on: set[str] = set()
        # Loops are checked first, because their names best show the user which layer is at fault.
        for op in sorted(self.operations, key=lambda op: "While" not in op.type):
            _require_plain(op)
        for op in self.operations:
            if op.type in CALLS:
                pairs = _handed_on(op)
                self._handed_on |= {new.name for old, new in pairs if not self.is_data(old)}
            reads = any(map(self.is_data, op.inputs)) and op.type not in _OF_SHAPES
            if reads or op.op_def.is_stateful or op.type in CALLS:
                self._of_data.add(op.name)
        self.twins = _twins(self.operations)

        tensors = [tensor for op in self.operations for tensor in op.outputs]
        passed = {t.name for op in self.operations if op.type in CALLS for t in op.inputs}
        valued = [t.name for t in tensors if not self.is_data(t) or t.name in passed]
        options = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        options.graph_options.rewrite_options.disable_meta_optimizer = True
        with tf.Graph().as_default() as copy, tf.compat.v1.Session(config=options) as session:
            tf.graph_util.import_graph_def(_runnable(graph), name="")
            shapes = {t.name: tf.shape(copy.get_tensor_by_name(t.name)) for t in tensors}
            wanted, names = (shapes, {name: name for name in valued}), [t.name for t in inputs]
            self._runs = [
                session.run(
                    wanted, {n: value for n, value in zip(names, feed) if value is not None}
                )
                for feed in feeds
            ]

    def is_data(self, tensor: Tensor) -> bool:
        """Whether it depends on the values of the inputs, and not only on their shapes."""
        return tensor.op.name in self._of_data and tensor.name not in self._handed_on

    def sizes(self, tensor: Tensor) -> list[tuple[int, int]]:
        """For each axis, its size at each of `ROWS`."""
        return list(zip(*(shapes[tensor.name].tolist() for shapes, _ in self._runs)))

    def shape(self, tensor: Tensor) -> list[int]:
        """The tensor's shape, with -1 for a size that follows the batch."""
        return [few if few == more else -1 for few, more in self.sizes(tensor)]

    def values(self, tensor: Tensor) -> list[np.ndarray]:
        return [np.asarray(values[tensor.name]) for _, values in self._runs]

    def constant(self, tensor: Tensor) -> np.ndarray | None:
        """Its value, if that follows neither the data nor the batch."""
        if self.is_data(tensor):
            return None
        few, more = self.values(tensor)
        return few if np.array_equal(few, more, equal_nan=few.dtype.kind == "f") else None


def needed(outputs: Sequence[Tensor]) -> list[tf.Operation]:
    """The ops that compute the outputs, in running order, without assertions and printing."""
    order: dict[str, tf.Operation] = {}
    stack = [tensor.op for tensor in outputs]
    while stack:
        if waiting := [each.op for each in stack[-1].inputs if each.op.name not in order]:
            stack += waiting
        else:
            order[stack[-1].name] = stack[-1]
            stack.pop()
    return list(order.values())


def is_plain(tensor: Tensor) -> bool:
    """Whether it holds numbers or flags, and not text, a list or a handle."""
    return tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool


def _require_plain(op: tf.Operation) -> None:
    if op.type not in CALLS and any(each.HasField("func") for each in op.node_def.attr.values()):
        raise UnsupportedOperator(op.type, op.name)
    for tensor in itertools.filterfalse(is_plain, op.inputs):
        culprit = op if tensor.op.type == "Placeholder" else tensor.op
        raise UnsupportedOperator(culprit.type, culprit.name)


def _handed_on(op: tf.Operation) -> Iterator[tuple[Tensor, Tensor]]:
    """The inputs of a call that come out unchanged, each with that output."""
    body, is_loop = inner_graph(op, CALLS[op.type][-1]), len(CALLS[op.type]) > 1
    positions = {tensor.name: at for at, tensor in enumerate(body.inputs)}
    for at, result in enumerate(body.outputs):
        while result.op.type == "Identity":
            result = result.op.inputs[0]
        if result.name in positions and (not is_loop or positions[result.name] == at):
            yield op.inputs[positions[result.name]], op.outputs[at]


def _runnable(graph: tf.Graph) -> tf.compat.v1.GraphDef:
    """A copy of the graph with zeros for a grouped convolution's gradient.

    On a CPU only XLA can compute that gradient, and only its shape is needed here.
    """
    definition = graph.as_graph_def()
    for node in list(definition.node):
        op = graph.get_operation_by_name(node.name)
        if op.type == "Conv2DBackpropInput" and op.outputs[0].shape[-1] != op.inputs[1].shape[2]:
            dtype = {"type": node.attr["T"].type}
            zero = {
                "dtype": dtype,
                "value": {"tensor": tf.make_tensor_proto(0, op.outputs[0].dtype)},
            }
            definition.node.add(name=f"{op.name}/zero", op="Const", attr=zero)
            inputs = [node.input[0], f"{op.name}/zero"]
            node.CopyFrom(type(node)(name=op.name, op="Fill", input=inputs, attr={"T": dtype}))
    return definition


def _twins(operations: list[tf.Operation]) -> dict[str, tf.Operation]:
    """For each op, the first one that computes the same value.

    Each derivative has made a forward pass of its own, and the file needs only one.
    """
    firsts: dict[Hashable, tf.Operation] = {}
    twins: dict[str, tf.Operation] = {}

    def origin(tensor: Tensor) -> Hashable:
        if tensor.op.type in ("Identity", "StopGradient", "IdentityN"):
            return origin(tensor.op.inputs[tensor.value_index])
        return twins[tensor.op.name].name, tensor.value_index

    for op in operations:
        settings = [
            (name, hashlib.sha1(value.SerializeToString(deterministic=True)).digest())
            for name, value in sorted(op.node_def.attr.items())
            if not name.startswith("_")
        ]
        alone = op.op_def.is_stateful or op.type == "Placeholder"
        key = op.name if alone else (op.type, *settings, *map(origin, op.inputs))
        twins[op.name] = firsts.setdefault(key, op)
    return twins
