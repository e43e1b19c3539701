"""The graph that is being written, and one operator of the old graph as a lowering sees it."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from kgrad._backend.interface import Tensor
from kgrad._export.lowering.measuring import Measured

# From this many numbers a constant is a weight, which is stored once however it is used.
MIN_WEIGHT_SIZE = 1024


class Builder:
    """Builds the new graph. Weights enter it as inputs, so no converter folds them into copies."""

    def __init__(self, first_input: Tensor) -> None:
        self._graph = first_input.graph
        #: By a digest of its bytes, each weight's placeholder and value.
        self.weights: dict[bytes, tuple[Tensor, np.ndarray]] = {}
        self.rows = tf.shape(first_input)[0]
        column = first_input[(slice(None), *[slice(1)] * (first_input.shape.rank - 1))]
        self._zeros = tf.zeros_like(tf.cast(tf.reshape(column, [-1, 1]), "float32"))

    def constant(self, value: np.ndarray) -> Tensor:
        if value.size < MIN_WEIGHT_SIZE or value.dtype != "float32":
            return tf.constant(value)
        value = np.ascontiguousarray(value)
        key = hashlib.sha1(value.data).digest()
        if key not in self.weights:
            with self._graph.as_default(), tf.name_scope(""):
                name = f"weight_{len(self.weights)}"
                self.weights[key] = tf.compat.v1.placeholder("float32", value.shape, name), value
        weight = self.weights[key][0]
        return weight if weight.shape == value.shape else tf.reshape(weight, value.shape)

    def for_each_row(self, tensor: Tensor, axis: int, rank: int) -> Tensor:
        """`tensor`, broadcast along `axis` to the size of the batch."""
        zeros = tf.reshape(self._zeros, [-1 if each == axis else 1 for each in range(rank)])
        return (
            tensor | (zeros > 0) if tensor.dtype.is_bool else tensor + tf.cast(zeros, tensor.dtype)
        )


@dataclasses.dataclass(frozen=True)
class Node:
    """An operator of the old graph. `node[i]` is its input `i` as a tensor of the new graph."""

    op: tf.Operation
    measured: Measured
    builder: Builder
    lowered: Callable[[Tensor], Tensor]

    def __getitem__(self, index: int) -> Tensor:
        return self.lowered(self.op.inputs[index])

    @property
    def inputs(self) -> list[Tensor]:
        return list(map(self.lowered, self.op.inputs))

    def constant(self, index: int) -> np.ndarray | None:
        return self.measured.constant(self.op.inputs[index])

    def shape(self, index: int | None = None) -> list[int]:
        """The shape of an input, or by default of the output, with -1 for the batch."""
        return self.measured.shape(self.op.outputs[0] if index is None else self.op.inputs[index])

    def setting(self, name: str) -> Any:
        return self.op.get_attr(name)

    def copy(self, inputs: list[Tensor] | None = None) -> list[Tensor]:
        """The outputs of the same operator in the new graph."""
        op, given = self.op, self.inputs if inputs is None else inputs
        settings = {name: value for name, value in op.node_def.attr.items() if name[0] != "_"}
        dtypes = [tensor.dtype for tensor in op.outputs]
        return (
            tf.compat.v1.get_default_graph()
            .create_op(op.type, given, dtypes, attrs=settings)
            .outputs
        )
