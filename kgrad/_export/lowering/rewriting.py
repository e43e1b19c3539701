"""Rewrite a traced function, operator by operator."""

import dataclasses
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf

from kgrad._backend.interface import Tensor
from kgrad._backend.keras_scopes import Scope
from kgrad._backend.tensorflow import internals
from kgrad._export.lowering import elementwise, shaping, windows
from kgrad._export.lowering.building import MIN_WEIGHT_SIZE, Builder, Node
from kgrad._export.lowering.measuring import CALLS, ROWS, Measured, is_plain, needed

#: By the type of an operator: its outputs in simpler ones, or `None` to keep it.
LOWERINGS = elementwise.LOWERINGS | shaping.LOWERINGS | windows.LOWERINGS
_VIEWS = {"Identity", "Reshape", "Transpose", "ExpandDims", "Squeeze", "StopGradient"}


@dataclasses.dataclass(frozen=True)
class Lowered:
    """The rewritten graph. It maps `input_0`, ... and then the `weights` to `output_0`, ..."""

    graph: tf.Graph
    inputs: list[Tensor]
    outputs: list[Tensor]
    weights: dict[str, np.ndarray]

    def name_of_first(self, kind: str) -> str:
        """The name of the first operator of this type. It contains that of its original."""
        return next((op.name for op in self.graph.get_operations() if op.type == kind), "")


def trace(
    function: Callable[..., list[Tensor]],
    specs: Sequence[keras.InputSpec],
    variables: Sequence[keras.Variable],
) -> tf.types.experimental.ConcreteFunction:
    """Trace `function`, with the present values of the `variables` as constants."""
    values = [(variable, tf.convert_to_tensor(variable.value)) for variable in variables]

    def frozen(*tensors: Tensor) -> list[Tensor]:
        with Scope(values):
            return function(*tensors)

    signature = [tf.TensorSpec(spec.shape, spec.dtype) for spec in specs]
    return tf.function(frozen, autograph=False).get_concrete_function(*signature)


def lower(
    traced: tf.types.experimental.ConcreteFunction, examples: Sequence[np.ndarray]
) -> Lowered:
    """Rewrite the graph, or raise `UnsupportedOperator`. `examples` has rows for each argument."""
    captured = [each.numpy() if is_plain(each) else None for each in traced.captured_inputs]
    feeds = [[*(example[:rows] for example in examples), *captured] for rows in ROWS]
    fixed = range(len(examples), len(traced.inputs))
    measured = Measured(traced.inputs, traced.outputs, feeds, fixed)
    with tf.Graph().as_default() as graph:
        inputs = [
            tf.compat.v1.placeholder(old.dtype, [None, *example.shape[1:]], f"input_{at}")
            for at, (old, example) in enumerate(zip(traced.inputs, examples))
        ]
        builder = Builder(inputs[0])
        results = _Rewriter(measured, builder).run(*inputs)
        outputs = [tf.identity(result, f"output_{at}") for at, result in enumerate(results)]
    used = set(needed(outputs))
    weights = [pair for pair in builder.weights.values() if pair[0].op in used]
    values = {tensor.op.name: value for tensor, value in weights}
    return Lowered(graph, [*inputs, *(tensor for tensor, _ in weights)], outputs, values)


class _Rewriter:
    def __init__(self, measured: Measured, builder: Builder) -> None:
        self._measured, self._builder = measured, builder
        self._made: dict[str, Sequence[Tensor]] = {}
        self._without_data: dict[str, Tensor] = {}

    def run(self, *inputs: Tensor) -> list[Tensor]:
        measured = self._measured
        self._made = {old.op.name: [new] for old, new in zip(measured.inputs, inputs)}
        self._without_data = {}
        # Ops are written in running order, so that a long chain needs no deep recursion.
        for op in measured.operations:
            if any(map(measured.is_data, op.outputs)):
                self._outputs_of(op)
        return list(map(self._lowered, measured.outputs))

    def _lowered(self, tensor: Tensor) -> Tensor:
        tensor = self._measured.twins[tensor.op.name].outputs[tensor.value_index]
        if self._measured.is_data(tensor):
            return self._outputs_of(tensor.op)[tensor.value_index]
        if tensor.name not in self._without_data:
            self._without_data[tensor.name] = self._from_values(tensor)
        return self._without_data[tensor.name]

    def _from_values(self, tensor: Tensor) -> Tensor:
        (few, more), sizes = self._measured.values(tensor), self._measured.sizes(tensor)
        varying = [axis for axis, pair in enumerate(sizes) if pair[0] != pair[1]]
        if self._measured.constant(tensor) is not None:
            if few.size < MIN_WEIGHT_SIZE or tensor.op.type not in _VIEWS:
                return self._builder.constant(few)
        elif not varying and tensor.dtype.is_integer:
            # A value that follows the batch but not the data is a shape.
            step = more - few
            return tf.cast(self._builder.rows, tensor.dtype) * step + (few - ROWS[0] * step)
        elif len(varying) == 1 and sizes[varying[0]] == ROWS:
            row = few.take([0], varying[0])
            if (few == row).all() and (more == row).all():
                return self._builder.for_each_row(tf.constant(row), varying[0], row.ndim)
        return self._outputs_of(tensor.op)[tensor.value_index]

    def _outputs_of(self, op: tf.Operation) -> Sequence[Tensor]:
        op = self._measured.twins.get(op.name, op)
        if op.name not in self._made:
            node = Node(op, self._measured, self._builder, self._lowered)
            with tf.name_scope(f"old/{op.name}/"):
                lowering = self._call if op.type in CALLS else LOWERINGS.get(op.type)
                made = lowering and lowering(node)
                self._made[op.name] = tf.nest.flatten(node.copy() if made is None else made)
        return self._made[op.name]

    def _call(self, node: Node) -> list[Tensor]:
        graphs = [internals.inner_graph(node.op, name) for name in CALLS[node.op.type]]
        feeds = list(zip(*map(self._measured.values, node.op.inputs)))
        is_loop = len(graphs) > 1
        # Only what a loop hands on unchanged is a constant inside it.
        ends = node.op.outputs if is_loop else node.op.inputs
        fixed = [at for at, tensor in enumerate(ends) if not self._measured.is_data(tensor)]
        *test, step = (
            _Rewriter(Measured(graph.inputs, graph.outputs, feeds, fixed), self._builder).run
            for graph in graphs
        )
        inputs = node.inputs
        if not is_loop:
            return step(*inputs)
        moving = [at for at in range(len(inputs)) if at not in fixed]

        def with_fixed(function: Callable[..., list[Tensor]], *values: Tensor) -> list[Tensor]:
            given = dict(zip(moving, values))
            return function(*(given.get(at, tensor) for at, tensor in enumerate(inputs)))

        def advance(*values: Tensor) -> list[Tensor]:
            results = with_fixed(step, *values)
            return [tf.ensure_shape(results[at], shape) for at, shape in zip(moving, shapes)]

        shapes = [tf.TensorShape([None if n < 0 else n for n in node.shape(at)]) for at in moving]
        ends = tf.while_loop(
            lambda *values: with_fixed(test[0], *values)[0],
            advance,
            [tf.ensure_shape(inputs[at], shape) for at, shape in zip(moving, shapes)],
            shapes,
        )
        return with_fixed(lambda *values: list(values), *ends)
