"""Private TensorFlow names that kgrad relies on; `tests/backend` pins each.

Each is looked up when it is needed, so one that has moved breaks only what needs it.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from kgrad._backend.interface import Tensor
from kgrad._backend.private_names import private
from kgrad._backend.shared_setting import replaced


class _Flags(threading.local):
    #: Whether one of kgrad's pullbacks is running.
    pulling = False
    #: Whether the gradients that are built now are corrected.
    correcting = False
    #: Whether one of kgrad's forward passes is running.
    recording = False
    vectorizing = False
    #: Whether it vectorises over rows. Derivatives are then taken inside, where rules hold.
    mapping_rows = False
    unchecked = False
    #: Whether a `Trainer`'s step is running, which takes the mean over the replicas itself.
    averages_replicas = False
    #: Where passes run in turn, the gradients of the last pullback.
    pulled: list[Tensor | None] | None = None
    #: The number of the device at work, among those of a `MirroredStrategy`.
    mirror = 0


flags = _Flags()


def flagged(name: str) -> contextlib.AbstractContextManager[None]:
    return replaced(flags, name, True)


def under_xla() -> bool:
    name = "__internal__.get_enclosing_xla_context"
    return private("tensorflow", name, "compile loops and warnings")() is not None


def computed_once(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The same tensors, behind a barrier that XLA does not fuse across."""
    module = "tensorflow.compiler.tf2xla.python.xla"
    return list(private(module, "optimization_barrier", "settle ties under XLA")(*tensors))


def inline_vectorized_range(fn: Callable[[Tensor], Any], count: int) -> Any:
    """`tf.vectorized_map` over a range, in the current graph.

    Under XLA the public function wraps its work in a nested function. Differentiating that makes
    its inputs compile-time constants, so a training step recompiles for every new value.
    """
    pfor = private("tensorflow.python.ops.parallel_for.control_flow_ops", "_pfor_impl", "vectorise")
    return pfor(fn, count, fallback_to_while_loop=True, warn=False)


def in_vectorized_map() -> bool:
    depth = 0 if tf.executing_eagerly() else tf.get_current_name_scope().count("loop_body")
    return depth > flags.mapping_rows


@functools.cache
def vectorize_prevent_gradient() -> None:
    """Without a vectorised form, the op would make `tf.vectorized_map` fall back to a loop."""
    module, purpose = "tensorflow.python.ops.parallel_for.pfor", "use a rule in `vectorized_map`"
    register, wrap = (private(module, name, purpose) for name in ("RegisterPFor", "wrap"))

    def convert(op: Any) -> Any:
        return wrap(
            tf.raw_ops.PreventGradient(input=op.stacked_input(0), message=op.get_attr("message")),
            True,
        )

    # Registering fails if TensorFlow has gained a vectorised form of its own.
    with contextlib.suppress(AssertionError):
        register("PreventGradient")(convert)


def _wrap(module: str, name: str, purpose: str, wrapper: Callable[..., Any]) -> None:
    original = private(module, name, purpose)
    vars(sys.modules[module])[name] = functools.partial(wrapper, original)


def wrap_numpy_function(wrapper: Callable[..., Any]) -> None:
    """Route `tf.numpy_function` through `wrapper(original, function, inputs, ...)`."""
    _wrap("tensorflow.python.ops.script_ops", "py_func_common", "see a call of NumPy", wrapper)


def wrap_branch_outputs(wrapper: Callable[..., Any]) -> None:
    """Have `wrapper(original, graphs, kept)` lay out what branches keep for their gradient."""
    module = "tensorflow.python.ops.cond_v2"
    _wrap(module, "_make_intermediates_match", "differentiate a branch three times", wrapper)


def gradient_registry() -> dict[str, dict[str, Any]]:
    """By the type of an op, an entry whose "type" is its gradient function."""
    module = "tensorflow.python.framework.ops"
    return private(module, "_gradient_registry._registry", "correct TensorFlow's own gradients")


def release_rules(graph: tf.Graph) -> None:
    """Forget a finished graph's rules. TensorFlow would keep them, and their layers, for ever."""
    with contextlib.suppress(NotImplementedError):
        registry = gradient_registry()
        for op in graph.get_operations():
            if op.type == "IdentityN" and "_gradient_op_type" in op.node_def.attr:
                name = op.get_attr("_gradient_op_type").decode()
                if name.startswith("CustomGradient"):
                    registry.pop(name, None)


def is_recomputed(value: object) -> bool:
    """Whether `value` came from `tf.recompute_grad`."""
    inner = getattr(value, "__dict__", {}).get("_f")
    return inspect.isfunction(inner) and inner.__code__.co_qualname.startswith("recompute_grad.")


def is_tensorflows_own(function: Any) -> bool:
    """Whether a `tf.function` is part of TensorFlow, or was loaded from a SavedModel."""
    return str(getattr(function.python_function, "__module__", "")).startswith("tensorflow.")


def as_traced(function: Any) -> Callable[..., Any]:
    """The Python of a `tf.function`, with its `if` and `while` rewritten if it asked for that."""
    if not function._autograph:
        return function.python_function
    module, purpose = "tensorflow.python.autograph", "trace a `tf.function` inside a pass"
    convert = private(f"{module}.impl.api", "convert", purpose)
    status = private(f"{module}.core.ag_ctx", "ControlStatusCtx", purpose)
    enabled = status(private(f"{module}.core.ag_ctx", "Status.ENABLED", purpose))
    return convert(recursive=True, conversion_ctx=enabled)(function.python_function)


@contextlib.contextmanager
def outside_replica() -> Iterator[None]:
    """Leave the context in which `fit` runs a step on one device, where `predict` would fail."""
    module, purpose = "tensorflow.python.distribute.distribute_lib", "run a step eagerly"
    default = private(module, "_get_default_replica_mode", purpose)()
    private(module, "_push_per_thread_mode", purpose)(default)
    try:
        yield
    finally:
        private(module, "_pop_per_thread_mode", purpose)()


def of_one_replica(spec: tf.TypeSpec) -> tf.TypeSpec | None:
    """The spec of what a step gets, from that of a distributed data set. Optionals are `None`."""
    spec = getattr(spec, "_value_specs", [spec])[0]
    return None if isinstance(spec, tf.OptionalSpec) or spec.value_type is type(None) else spec


def inner_graph(op: tf.Operation, attribute: str) -> Any:
    """The graph of a function that `op` calls, such as the "body" of a loop."""
    module = "tensorflow.python.ops.control_flow_util_v2"
    find = private(module, "get_func_graph", "export a loop to ONNX or LiteRT")
    return find(op, [tensor.shape for tensor in op.inputs], op.get_attr(attribute).name)
