"""One function over many directions or rows on TensorFlow: vectorised, unrolled or in a loop."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from kgrad._backend.interface import Flat, Tensor
from kgrad._backend.shared_setting import shared
from kgrad._backend.tensorflow import internals

_CONTROL_FLOW = {
    *("While", "StatelessWhile", "If", "StatelessIf"),
    # These ops run an inner graph, which may hold any of the ops above.
    *("PartitionedCall", "StatefulPartitionedCall"),
}
_MAX_UNROLLED = 32


def map_range(fn: Callable[[Tensor], Tensor], count: int, chunk: int) -> Tensor:
    def unrolled() -> Tensor:
        return tf.stack([fn(tf.constant(index)) for index in range(count)])

    # Eagerly there is no graph to grow, and vectorising would trace one on every call.
    if tf.executing_eagerly() or count == 1:
        return unrolled()
    graph = tf.compat.v1.get_default_graph()
    if not any(op.type in _CONTROL_FLOW for op in graph.get_operations()):
        try:
            return _vectorized(fn, count, chunk)
        except (NotImplementedError, TypeError, ValueError):
            pass  # An error that is not about vectorising comes again below.
    if internals.under_xla() and count <= _MAX_UNROLLED:
        return unrolled()  # XLA cannot differentiate a loop around a recurrent layer's loop.
    return _loop(fn, count)


def map_rows(fn: Flat, tensors: list[Tensor]) -> list[Tensor]:
    def of_row(index: Tensor) -> list[Tensor]:
        return fn([tf.gather(tensor, index)[None] for tensor in tensors])

    def vectorized() -> list[Tensor]:
        with internals.flagged("mapping_rows"), shared("log", _without_loop_warnings):
            return internals.inline_vectorized_range(of_row, tensors[0].shape[0])

    if not tf.executing_eagerly():
        return vectorized()
    function = tf.function(vectorized, autograph=False).get_concrete_function()
    internals.release_rules(function.graph)
    return function()


@contextlib.contextmanager
def _without_loop_warnings() -> Iterator[None]:
    """Vectorising logs, for TensorFlow's own developers, each op that it has to loop over."""

    def wanted(record: logging.LogRecord) -> bool:
        return "while_loop" not in str(record.msg)

    tf.get_logger().addFilter(wanted)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(wanted)


def _loop(fn: Callable[[Tensor], Tensor], count: int, carried: str = "float32") -> Tensor:
    # The loop needs its dtype up front, so it is made again if that turns out to be too narrow.
    dtypes = []

    def body(index: Tensor) -> Tensor:
        result = fn(index)
        dtypes.append(result.dtype)
        return tf.cast(result, carried)

    stacked = tf.map_fn(body, tf.range(count), fn_output_signature=carried)
    if dtypes[0] == tf.float64 and carried != "float64":
        return _loop(fn, count, "float64")
    return tf.cast(stacked, dtypes[0])


def _vectorized(fn: Callable[[Tensor], Tensor], count: int, chunk: int) -> Tensor:
    def vectorize(start: Any, size: int) -> Tensor:
        with internals.flagged("vectorizing"):
            return internals.inline_vectorized_range(lambda index: fn(start + index), size)

    if count <= chunk:
        return vectorize(0, count)
    chunks = -(-count // chunk)
    size = -(-count // chunks)
    stacked = _loop(lambda index: vectorize(index * size, size), chunks)
    result = tf.reshape(stacked, tf.concat([[chunks * size], tf.shape(stacked)[2:]], axis=0))
    result.set_shape([chunks * size, *stacked.shape[2:]])
    return result[:count]
