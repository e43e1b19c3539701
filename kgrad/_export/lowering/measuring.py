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
# What follows the batch is also computed for batches of these sizes, though without their data.
_FURTHER_ROWS = (7, 2**20 - 3)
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
            is_opaque = op.op_def.is_stateful or op.type in CALLS or _is_grouped_gradient(op)
            if is_opaque or self._reads_data(op):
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
            self._compute_what_is_irregular(session)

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

    def _reads_data(self, op: tf.Operation) -> bool:
        return any(map(self.is_data, op.inputs)) and op.type not in _OF_SHAPES

    def _has_fixed_shape(self, tensor: Tensor) -> bool:
        return -1 not in self.shape(tensor)

    def _compute_what_is_irregular(self, session: tf.compat.v1.Session) -> None:
        """Count as data whatever two batch sizes do not settle, so that the file computes it.

        They settle a value that is linear in the batch size, as a shape is. `max(rows, 8)` only
        looks so, as does anything made from `range(rows)` or by reducing over the batch.
        """
        sources, derived = [], []
        moving: set[str] = set()
        for op in self.operations:
            is_source = op.type in (*_OF_SHAPES, *CALLS, "Placeholder")
            is_whole = all(map(self._has_fixed_shape, op.outputs))
            reduces = is_whole and not all(map(self._has_fixed_shape, op.inputs))
            counts = op.type == "Range" and not is_whole
            if self._reads_data(op) or (not is_source and (reduces or counts)):
                self._of_data.add(op.name)
            for tensor in op.outputs:
                if self.is_data(tensor) or not self._has_fixed_shape(tensor):
                    continue
                if is_source:
                    sources.append(tensor)
                    moving |= {tensor.name} if self.constant(tensor) is None else set()
                elif any(each.name in moving for each in op.inputs):
                    derived.append(tensor)
                    moving.add(tensor.name)
        sizes = [tensor for tensor in sources + derived if tensor.dtype.is_integer]
        step = max([1, *(np.abs(np.subtract(*self.values(t))).max(initial=1) for t in sizes)])
        for rows in _FURTHER_ROWS if derived else ():
            rows = min(rows, 2**30 // int(step))  # Sizes must stay within 32 bits.
            feed = {tensor.name: self._on_the_line(tensor, rows) for tensor in sources}
            for tensor, value in zip(derived, session.run([t.name for t in derived], feed)):
                line = self._on_the_line(tensor, rows)
                slack = 1e-5 * tensor.dtype.is_floating
                if np.shape(value) != line.shape or not np.allclose(value, line, slack, 0, True):
                    self._of_data.add(tensor.op.name)
        for op in self.operations:
            if self._reads_data(op):
                self._of_data.add(op.name)

    def _on_the_line(self, tensor: Tensor, rows: int) -> np.ndarray:
        """The value for that many rows, if it is linear in their number."""
        few, more = self.values(tensor)
        if few.dtype.kind == "b" or self.constant(tensor) is not None:
            return few
        return np.asarray(few + (rows - ROWS[0]) * (more - few), few.dtype)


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
    has_graphs = any(each.HasField("func") or each.list.func for each in op.node_def.attr.values())
    if has_graphs and op.type not in CALLS:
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


def _is_grouped_gradient(op: tf.Operation) -> bool:
    return op.type == "Conv2DBackpropInput" and op.outputs[0].shape[-1] != op.inputs[1].shape[2]


def _runnable(graph: tf.Graph) -> tf.compat.v1.GraphDef:
    """A copy of the graph with zeros for a grouped convolution's gradient.

    On a CPU only XLA can compute that gradient. Since it counts as data, only its shape is needed.
    """
    definition = graph.as_graph_def()
    for node in list(definition.node):
        op = graph.get_operation_by_name(node.name)
        if _is_grouped_gradient(op):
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
