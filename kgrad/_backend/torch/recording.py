"""Record the ops of a pass once, and from then on run them without Keras's Python or autograd."""

import gc
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from kgrad._backend.interface import Program, Tensor
from kgrad._backend.keras_scopes import Scope
from kgrad._backend.torch.dataflow import READS

# While it traces, `make_fx` replaces methods of `torch.nn.Module` for the whole process.
_lock = threading.RLock()


def recorded(program: Program) -> Program:
    """A program that leaves to the eager `program` whatever cannot be recorded, and every error."""
    graphs: dict[Hashable, Callable[..., Any] | None] = {}

    def run(fn: Any, variables: Sequence[keras.Variable], arrays: list[Any]) -> Any:
        # A recorded view holds only for the strides that it was recorded with.
        tensors = [tensor.contiguous() for tensor in next_batch(arrays)]
        values, device = [variable.value for variable in variables], tensors[0].device
        if torch.is_autocast_enabled(device.type):
            return program(fn, variables, arrays)
        key = device, *((tensor.shape, tensor.dtype) for tensor in tensors)
        try:
            with torch.no_grad():
                if key not in graphs:
                    graphs[key] = _record(fn, variables, values, tensors)
                if (graph := graphs[key]) is not None:
                    return graph(*values, *tensors)
        except Exception:  # A fault of the model or the data is raised again by the eager run.
            graphs.setdefault(key, None)
        return program(fn, variables, arrays)

    return run


def next_batch(arrays: list[Any]) -> list[Tensor]:
    """The arrays as tensors, once the batches before them are freed."""
    gc.collect(1)  # Here `keras.tree` leaves reference cycles, which would keep those alive.
    convert = keras.ops.convert_to_tensor
    return [each if torch.is_tensor(each) else convert(each, each.dtype.name) for each in arrays]


def _record(
    fn: Any, variables: Sequence[keras.Variable], values: list[Tensor], tensors: list[Tensor]
) -> Callable[..., Any] | None:
    """`None`, or an error, if the values of this batch would be frozen into the graph."""
    layouts, reads = [], _Reads()

    def flat(*given: Tensor) -> list[Tensor | None]:
        with Scope(zip(variables, given)), reads:
            result = fn(list(given[len(variables) :]))
        layouts.append(keras.tree.map_structure(lambda _: None, result))
        return keras.tree.flatten(result)

    with _lock:
        module = make_fx(flat)(*(tensor.detach() for tensor in [*values, *tensors]))
    tags = {tag for node in module.graph.nodes for tag in getattr(node.target, "tags", ())}
    if reads.count or torch.Tag.dynamic_output_shape in tags:
        return None
    module.graph.eliminate_dead_code()
    module.recompile()
    forward, (layout,) = module.forward, layouts
    if layout is None:
        return lambda *given: forward(*given)[0]
    return lambda *given: keras.tree.pack_sequence_as(layout, forward(*given))


class _Reads(TorchFunctionMode):
    """Counts the reads of tensors into Python. `make_fx` refuses only those of single numbers."""

    count = 0

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += function in READS
        return function(*args, **(kwargs or {}))
