"""The primitives on TensorFlow."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from kgrad._backend.interface import (
    Backend,
    Flat,
    FlatFunction,
    FlatRule,
    Function,
    HostFunction,
    Program,
    Pullback,
    ScanStep,
    Tensor,
    Tensors,
    Tier,
    only_wanted,
)
from kgrad._backend.keras_scopes import current_values
from kgrad._backend.shared_setting import replaced, shared
from kgrad._backend.tensorflow import (
    corrections,
    dataflow,
    eager_reads,
    internals,
    mapping,
    products,
    programs,
)


class TensorFlowBackend(Backend):
    compiles_without_xla = True
    lacking_op = staticmethod(corrections.lacking_op)
    map_range = staticmethod(mapping.map_range)
    map_rows = staticmethod(mapping.map_rows)

    def vjp(
        self, fn: FlatFunction, primals: list[Tensor], variables: Sequence[keras.Variable] = ()
    ) -> tuple[list[Tensor], Pullback, Any]:
        corrections.install()
        # The tape watches copies, so a primal that `fn` also closes over is a constant there.
        pulled = internals.flags.pulled
        copies = (
            _once_computed(pulled, primals)
            if pulled and not tf.executing_eagerly()
            else list(map(tf.identity, primals))
        )
        sources = copies + list(map(_local, current_values(variables)))
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(sources)
            # The gradient of a loop, a branch or a function is built as soon as a tape meets it.
            correcting = internals.flagged("correcting")
            with internals.flagged("recording"), correcting, corrections.forward.applied():
                outputs, aux = fn(copies)
            # The tape overwrites the upstream of a tensor that is listed twice.
            targets = [tf.identity(output) for output in outputs]

        def pullback(upstreams: list[Tensor], wanted: Sequence[bool] | None) -> list[Tensor | None]:
            live = [index for index, upstream in enumerate(upstreams) if upstream is not None]
            with internals.flagged("pulling"), internals.flagged("correcting"):
                ys, given = [targets[i] for i in live], [upstreams[i] for i in live]
                gradients = only_wanted(lambda xs: tape.gradient(ys, xs, given), sources, wanted)
            gradients = list(map(_dense, gradients, sources))
            if pulled is not None and not tf.executing_eagerly():
                pulled[:] = gradients
            return gradients

        return outputs, pullback, aux

    def attach(
        self, primals: list[Tensor], outputs: list[Tensor], rule: FlatRule, kept_from: int = 0
    ) -> list[Tensor]:
        if internals.flags.vectorizing:
            raise NotImplementedError("Vectorising would drop this rule; `map_range` loops.")
        # A graph holds no values. Eagerly, the gradient must not close over more than it needs.
        earlier, count = [] if tf.executing_eagerly() else primals, len(outputs)
        kept: list[Tensor] = []
        specs: list[Any] = []

        @tf.custom_gradient
        def identity(*tensors: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
            @self.untraced
            def gradient(*upstreams: Tensor) -> list[Tensor | None]:
                dense = [
                    _zeros(spec) if upstream is None else _dense(upstream, spec)
                    for upstream, spec in zip(upstreams, specs)
                ]
                return rule(_once_computed(earlier, dense), kept) + [None] * count

            results = tensors[len(primals) :]
            if internals.in_vectorized_map():
                results = _lost_rule_refused(tensors[: len(primals)], results)
            return [tf.identity(tensor) for tensor in results], gradient

        attached = identity(*primals, *(tf.stop_gradient(y, dataflow.DETACH) for y in outputs))
        kept.extend(attached[kept_from:])
        specs.extend(
            map(tf.TensorSpec.from_tensor, attached) if tf.executing_eagerly() else attached
        )
        return list(attached)

    def finish_first(self, tensor: Tensor) -> Tensor:
        if tf.executing_eagerly():
            return tensor
        return self.attach([tensor], [tensor], lambda upstreams, _: list(upstreams))[0]

    def scan(self, step: ScanStep, carry: Tensors, stacked: Tensors) -> tuple[Tensors, Tensors]:
        def take(at: Tensor) -> Tensors:
            return {name: each[at] for name, each in stacked.items()}

        def body(at: Tensor, carry: Tensors, arrays: dict[str, tf.TensorArray]) -> Any:
            carry, found = step(carry, take(at))
            return at + 1, carry, {name: arrays[name].write(at, x) for name, x in found.items()}

        # The first step shows the dtypes of the results.
        count, (carry, first) = tf.shape(next(iter(stacked.values())))[0], step(carry, take(0))
        arrays = {
            name: tf.TensorArray(x.dtype, count, element_shape=x.shape).write(0, x)
            for name, x in first.items()
        }
        _, carry, arrays = tf.while_loop(
            lambda at, *_: at < count, body, (1, carry, arrays), parallel_iterations=1
        )
        return carry, {name: each.stack() for name, each in arrays.items()}

    def less_one_hot(self, matrix: Tensor, columns: Tensor) -> Tensor:
        places = tf.stack([tf.range(tf.shape(columns)[0]), columns[:, 0]], 1)
        return tf.tensor_scatter_nd_sub(matrix, places, tf.ones_like(matrix[:, 0]))

    def may_be_differentiated(self, tensor: Tensor) -> bool:
        return not tf.executing_eagerly() or eager_reads.is_recorded([tensor])

    def program(self, tier: Tier, keeps_effects: bool = False) -> Program:
        if tier is Tier.EAGER:
            return super().program(tier, keeps_effects)
        if tier is Tier.BRIEF:
            return products.flattened.applied()(super().program(tier, keeps_effects))
        return programs.with_effects(tier) if keeps_effects else programs.without_effects(tier)

    def trace(self, fn: Callable[[Any], Any], arrays: Any) -> Callable[[], Hashable]:
        def run(given: Any) -> None:
            fn(given)

        graph = tf.function(run, autograph=False).get_concrete_function(arrays).graph
        internals.release_rules(graph)
        return functools.partial(programs.fingerprint, graph)

    def is_traced(self, value: object) -> bool:
        return isinstance(value, tf.Tensor) and tf.is_symbolic_tensor(value)

    def outside_traces(self) -> contextlib.AbstractContextManager[Any]:
        return tf.init_scope()

    def watch_batches(
        self, model: keras.Model, arguments: tuple[Any, ...]
    ) -> tuple[list[Any], tuple[Any, ...]]:
        steps = list(itertools.islice(arguments[0], model.steps_per_execution))
        if not steps:
            return [], arguments  # Keras has its own way to end an epoch when the data runs out.
        local_results = model.distribute_strategy.experimental_local_results
        batches = [
            tf.nest.map_structure(_concatenate_replicas, *local_results(step)) for step in steps
        ]
        return batches, (iter(steps),)

    def in_turn(self) -> contextlib.AbstractContextManager[Any]:
        # A graph runs whatever is ready, so its forward passes would run far ahead.
        return replaced(internals.flags, "pulled", [])

    def read(self, variable: keras.Variable, is_constant: bool = False) -> Tensor:
        return tf.convert_to_tensor(variable.value)

    def full_precision(self) -> contextlib.AbstractContextManager[Any]:
        return shared("tf32", _without_tf32)

    def call_host(
        self, fn: HostFunction, tensors: list[Tensor], like: list[tuple[Sequence[Any], str]]
    ) -> list[Tensor]:
        if tf.executing_eagerly():
            with eager_reads.excused():
                given = [tensor.numpy() for tensor in tensors]
            arrays = fn(given, [tuple(map(int, shape)) for shape, _ in like])
            return list(map(tf.constant, arrays))
        if internals.under_xla():
            raise ValueError(
                "`numpy_function` calls Python, which TensorFlow's XLA cannot do. Pass "
                "`jit_compile=False`."
            )

        def run(*arrays: np.ndarray) -> list[np.ndarray]:
            return fn(
                list(arrays[len(like) :]), [tuple(shape.tolist()) for shape in arrays[: len(like)]]
            )

        shapes = [tf.cast(tf.stack(list(shape)), "int32") for shape, _ in like]
        inputs = [*shapes, *map(tf.stop_gradient, tensors)]
        results = tf.nest.flatten(tf.numpy_function(run, inputs, [dtype for _, dtype in like]))
        for result, (shape, _) in zip(results, like):
            result.set_shape([size if isinstance(size, int) else None for size in shape])
        return results

    def calls_host(self) -> bool:
        return any("PyFunc" in op.type for op in tf.compat.v1.get_default_graph().get_operations())

    def host_sources(self, fn: Flat, tensors: list[Tensor], past_stops: bool) -> set[int] | None:
        if tf.executing_eagerly() and not past_stops:
            return eager_reads.nudged_host_sources(fn, tensors)
        return dataflow.traced_host_sources(fn, tensors)

    def host_reads(self) -> contextlib.AbstractContextManager[list[Any]]:
        return eager_reads.host_reads() if tf.executing_eagerly() else super().host_reads()

    def excusing_host_reads(self) -> contextlib.AbstractContextManager[Any]:
        return eager_reads.excused()

    def loses_upstream(
        self, pull: Flat, upstreams: list[Tensor], pulled: list[Tensor]
    ) -> bool | None:
        if tf.executing_eagerly():
            return None
        return bool(dataflow.hidden_sources(upstreams, pulled, by_stops=True))

    def unchecked(self) -> contextlib.AbstractContextManager[Any]:
        return internals.flagged("unchecked")

    def without_remat(self) -> contextlib.AbstractContextManager[Any]:
        return shared("remat", lambda: replaced(tf, "recompute_grad", lambda f: f))

    def is_remat(self, value: object) -> bool:
        return internals.is_recomputed(value)

    def local(self, tensor: Tensor) -> Tensor:
        # The backward pass of a `cond` can reach only the tensors of its own branch.
        if tf.executing_eagerly() or not tf.is_symbolic_tensor(tensor):
            return tensor
        return tensor if tensor.graph is tf.compat.v1.get_default_graph() else tf.identity(tensor)

    def current_trace(self) -> object:
        return tf.compat.v1.get_default_graph()

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        shareable = isinstance(tensor, tf.Tensor) and tensor.dtype in (tf.float32, tf.float64)
        return np.asarray(memoryview(tensor) if shareable else tensor)  # `.numpy()` would copy.

    def untraced(self, function: Function) -> Function:
        hidden = tf.autograph.experimental.do_not_convert(function)
        return cast(Function, functools.wraps(function)(hidden))

    def require_shape(self, tensor: Tensor, like: Tensor, message: str) -> Tensor:
        expected = list(like.shape)
        # A lone unknown dimension in the same place is the batch. Checking it would keep
        # gradients that nothing needs from being pruned.
        if list(tensor.shape) == expected and expected.count(None) <= 1:
            return tensor
        shapes = ["Expected shape:", tf.shape(like), "Received shape:", tf.shape(tensor)]
        same = tf.reduce_all(tf.shape(tensor) == tf.shape(like))
        with tf.control_dependencies([tf.Assert(same, [message, *shapes], summarize=8)]):
            # XLA drops assertions, but not a reshape that cannot be done.
            return tf.reshape(tensor, tf.shape(like))

    def warn_if(self, condition: Tensor, message: str) -> None:
        if tf.executing_eagerly():
            super().warn_if(condition, message)
        elif not internals.under_xla():  # XLA has no way to reach the host.
            tf.cond(tf.reduce_any(condition), lambda: tf.raw_ops.PrintV2(input=message), tf.no_op)

    def replica_count(self) -> int:
        is_averaged = internals.flags.averages_replicas
        return 1 if is_averaged else tf.distribute.get_strategy().num_replicas_in_sync


def _once_computed(earlier: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    """Hold `tensors` back until `earlier` exist, so that no weight is updated before it is read.

    TensorFlow's graph optimiser drops the edge from a read to the update of the same variable if
    some other gradient needs that read. The two then race, and the read may see the new value.
    """
    if tf.executing_eagerly():
        return tensors
    graph = tf.compat.v1.get_default_graph()
    with tf.control_dependencies([t for t in earlier if getattr(t, "graph", None) is graph]):
        return [tf.identity(tensor) for tensor in tensors]


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def _lost_rule_refused(primals: Sequence[Tensor], outputs: Sequence[Tensor]) -> Any:
    """Add a zero whose gradient raises. Vectorising drops a rule, which would else go unseen."""
    message = (
        "`ops.vectorized_map` on TensorFlow drops custom gradient rules. Call the function on the "
        "whole batch, or use `ops.map`."
    )
    nothing = sum(tf.reduce_sum(tf.cast(tf.reshape(p, [-1])[:0], "float32")) for p in primals)
    internals.vectorize_prevent_gradient()
    wire = tf.raw_ops.PreventGradient(input=nothing, message=message)
    return [output + tf.cast(wire, output.dtype) for output in outputs]


def _zeros(like: Any) -> Tensor:
    is_spec = isinstance(like, tf.TensorSpec)
    return tf.zeros(like.shape, like.dtype) if is_spec else tf.zeros_like(like)


def _dense(gradient: Any, like: Tensor) -> Tensor | None:
    """Densify the `IndexedSlices` that a gather leaves, and restore the static shape."""
    if gradient is None:
        return None
    gradient = tf.convert_to_tensor(gradient)
    gradient.set_shape(like.shape)
    return gradient


def _local(value: Any) -> Any:
    """Between replicas, a mirrored variable is read from the copy on the device at work."""
    if (
        isinstance(value, tf.distribute.DistributedValues)
        and tf.distribute.in_cross_replica_context()
    ):
        return tf.distribute.get_strategy().experimental_local_results(value)[
            internals.flags.mirror
        ]
    return value


def _concatenate_replicas(*parts: Any) -> Any:
    return parts[0] if len(parts) == 1 or parts[0] is None else tf.concat(parts, axis=0)


BACKEND = TensorFlowBackend()
