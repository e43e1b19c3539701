"""Functions as TensorFlow's graphs."""

import collections
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from kgrad._backend.interface import Program, Tensor, Tier
from kgrad._backend.keras_scopes import Scope, scoped_values
from kgrad._backend.tensorflow import internals, products, xla
from kgrad._backend.tensorflow.hardware import has_accelerator


def without_effects(tier: Tier) -> Program:
    graphs: dict[Hashable, Any] = {}

    def run(fn: Callable[[list[Tensor]], Any], _: Any, arrays: list[Any]) -> Any:
        # A graph reads the variables by itself, but would keep a scope's values as constants.
        scoped = scoped_values()

        def stateless(*tensors: Tensor) -> Any:
            with Scope() as scope, products.flattened.applied():
                scope.state_mapping.update(zip(scoped, tensors[len(arrays) :]))
                return fn(list(tensors[: len(arrays)]))

        tensors = [*map(_as_tensor, arrays), *map(tf.convert_to_tensor, scoped.values())]
        specs = tuple((tuple(tensor.shape), tensor.dtype) for tensor in tensors)
        key = tuple(scoped), specs, internals.flags.mirror
        if key not in graphs:
            if tier is Tier.AUTO:
                graph, graphs[key] = xla.compile_as_suits(stateless, tensors)
            else:
                function = tf.function(stateless, autograph=False, jit_compile=tier is Tier.XLA)
                concrete = function.get_concrete_function(*tensors)
                graph, graphs[key] = concrete.graph, concrete
            internals.release_rules(graph)
        return graphs[key](*tensors)

    return run


def with_effects(tier: Tier) -> Program:
    """Such a program cannot run twice to compare two routes, so "auto" means what Keras means."""
    uses_xla = tier is Tier.XLA or (tier is Tier.AUTO and has_accelerator())
    graphs: dict[Hashable, Any] = {}

    def run(fn: Callable[[list[Tensor]], Any], _: Any, arrays: list[Any]) -> Any:
        key = tuple((tuple(array.shape), array.dtype) for array in arrays)
        if key not in graphs:
            graphs[key] = tf.function(lambda *x: fn(list(x)), autograph=False, jit_compile=uses_xla)
        return graphs[key](*arrays)

    return run


def fingerprint(graph: tf.Graph) -> Hashable:
    """The ops and numbers of a graph. Names are left out, since each trace makes new ones."""

    def of(node: Any) -> Hashable:
        is_number = node.op == "Const" and node.attr["dtype"].type != tf.string.as_datatype_enum
        return node.op, node.attr["value"].SerializeToString() if is_number else None

    definition = graph.as_graph_def()
    inner = (tuple(map(of, function.node_def)) for function in definition.library.function)
    return tuple(map(of, definition.node)), frozenset(collections.Counter(inner).items())


def _as_tensor(array: Any) -> Tensor:
    """`convert_to_tensor` would copy an array, where an op reads it in place."""
    is_array = isinstance(array, np.ndarray)
    return tf.raw_ops.Identity(input=array) if is_array else tf.convert_to_tensor(array)
